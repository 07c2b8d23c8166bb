"""Builds the middleware of each bus, and supplies the extra parameters of its handlers."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any

from bridge.bus import MessageBus
from bridge.config.loading import Settings
from bridge.config.services import Services
from bridge.envelope import Envelope
from bridge.errors import ConfigError
from bridge.extras import needing_extras
from bridge.handlers.discovery import Handler, is_session_class
from bridge.handlers.registry import HandlerRegistry
from bridge.middleware.base import Middleware
from bridge.middleware.bus_name import BusNameMiddleware
from bridge.middleware.dispatch_after_current_bus import DispatchAfterCurrentBusMiddleware
from bridge.middleware.handle import HandleMiddleware
from bridge.middleware.logging import LoggingMiddleware
from bridge.middleware.send import SendMiddleware
from bridge.middleware.stamp_checks import MissingMiddlewareCheck
from bridge.routing.router import Router
from bridge.routing.sender import Sender
from bridge.stamps import DispatchAfterCurrentBusStamp, TransactionStamp, TransportNamesStamp
from bridge.text import qualified_name, suggest
from bridge.transports.in_memory import SyncTransport

if TYPE_CHECKING:
    from bridge.outbox.inbox import Inbox
    from bridge.outbox.sessions import Sessions
    from bridge.transports.sql.database import Database

ROUTING_KEY_MIDDLEWARE = "messenger.bridge.middleware.routing_key"

_FIRST = ("add_bus_name_stamp_middleware", "dispatch_after_current_bus")
_LAST = ("send_message", "handle_message")
_TRANSACTION = ("transaction", "doctrine_transaction")
_NEVER_OPENS_SESSION = ("bridge.middleware.", "bridge.contrib.django.")


class BusBuilder:
    def __init__(
        self, settings: Settings, services: Services, router: Router, senders: Mapping[str, Sender]
    ) -> None:
        self._settings = settings
        self._services = services
        self._router = router
        self._senders = senders
        self._retention = {
            name: config.inbox.keep
            for name, config in settings.messenger.transports.items()
            if config.inbox.enabled
        }
        #: For each connection that a transaction middleware uses.
        self.databases: dict[str, tuple[Database, Sessions, Inbox]] = {}
        self._transactional: set[str] = set()
        self._buses: dict[str, MessageBus] = {}

    def install(self, bus: MessageBus, handlers: HandlerRegistry) -> None:
        config = self._settings.buses[bus.name]
        defaults = config.default_middleware
        suppliers: dict[Any, Callable[[Envelope], Any]] = {}
        send = SendMiddleware(self._router, self._senders, handlers, defaults.allow_no_senders)
        transaction = partial(self._transaction, bus, handlers, send)
        built_in: dict[str, Callable[..., Middleware]] = {
            "add_bus_name_stamp_middleware": lambda: BusNameMiddleware(bus.name),
            "dispatch_after_current_bus": lambda: DispatchAfterCurrentBusMiddleware(
                send.is_only_sent, send.require_sendable
            ),
            "send_message": lambda: send,
            "handle_message": lambda: HandleMiddleware(
                bus.name, handlers, suppliers, defaults.allow_no_handlers
            ),
            "logging": LoggingMiddleware,
            "routing_key": lambda: self._services.get(ROUTING_KEY_MIDDLEWARE),
            **dict.fromkeys(_TRANSACTION, transaction),
        }
        chosen = []
        for index, entry in enumerate(config.middleware):
            with self._settings.at("buses", bus.name, "middleware", index):
                chosen.append(self._middleware(entry, built_in))
        if defaults.enabled:
            chosen = [*(built_in[n]() for n in _FIRST), *chosen, *(built_in[n]() for n in _LAST)]
        if missing := _stamps_without_middleware(chosen):
            chosen.insert(0, MissingMiddlewareCheck(bus.name, missing))
        if self._settings.messenger.tracing:
            with self._settings.at("tracing"), needing_extras("Tracing"):
                from bridge.middleware.tracing import TracingMiddleware
            chosen.insert(0, TracingMiddleware(self._senders, send.transport_names))
        bus.use(chosen)
        self._buses[bus.name] = bus
        with self._settings.at("buses", bus.name):
            for handler in handlers.all:
                for name, kind in handler.needs.items():
                    suppliers[kind] = self._supplier(bus, handler, name, kind)

    def require_transactions_for_inboxes(self, handlers: Mapping[str, HandlerRegistry]) -> None:
        """A message that reached a bus without the middleware would bypass the inbox."""
        for name in self._retention:
            fixed_bus = getattr(self._senders[name].serializer, "bus_name", None)
            for bus_name in [fixed_bus] if fixed_bus else handlers:
                listens = [h.options.from_transport in (None, name) for h in handlers[bus_name].all]
                if any(listens) and bus_name not in self._transactional:
                    with self._settings.at("transports", name, "inbox"):
                        raise ConfigError(
                            f"The inbox needs `middleware: [transaction]` on the bus '{bus_name}'. "
                            "Add it, or tie the transport to a bus that has it with `bus:`."
                        )

    def require_transactions_for_sessions(self, handlers: Mapping[str, HandlerRegistry]) -> None:
        """A worker has no session to give a handler, unless some middleware opens one."""
        for bus_name, registry in handlers.items():
            for handler in registry.all:
                if not handler.takes_session or not self._is_for_a_worker(handler):
                    continue
                its_buses = [name for name in handlers if handler in handlers[name].all]
                if not any(may_open_session(self._buses[name]) for name in its_buses):
                    with self._settings.at("buses", bus_name):
                        raise ConfigError(session_advice(handler, bus_name))

    def _is_for_a_worker(self, handler: Handler) -> bool:
        names = self._router.senders_of(handler.message_class, is_handled=True)
        if handler.options.from_transport:
            names = [handler.options.from_transport]
        return any(not isinstance(self._senders[name].transport, SyncTransport) for name in names)

    def _middleware(self, entry: Any, built_in: Mapping[str, Callable[..., Middleware]]) -> Any:
        arguments = None
        if isinstance(entry, Mapping) and "id" in entry:
            entry, arguments = entry["id"], entry.get("arguments")
        elif isinstance(entry, Mapping) and len(entry) == 1:
            [(entry, arguments)] = entry.items()
        if isinstance(entry, str) and entry not in self._services:
            name = entry.removeprefix("messenger.middleware.")
            if name in built_in:
                try:
                    return built_in[name](*_listed(arguments))
                except TypeError:
                    raise ConfigError(f"'{name}' does not take those arguments.") from None
            if "." not in name and not name.startswith("@"):
                known = [*built_in, *self._services.names]
                raise ConfigError(f"There is no middleware '{name}'. {suggest(name, known)}")
        middleware = self._services.find(entry, arguments)
        if not callable(middleware) or _is_async(middleware):
            raise ConfigError(
                f"{qualified_name(middleware)} is no middleware. It must be a plain callable "
                "(envelope, call_next), which serves async handlers too."
            )
        return middleware

    def _transaction(
        self,
        bus: MessageBus,
        handlers: HandlerRegistry,
        send: SendMiddleware,
        connection: str = "default",
    ) -> Middleware:
        from bridge.outbox.inbox import Inbox
        from bridge.outbox.sessions import Sessions
        from bridge.outbox.transaction import TransactionMiddleware

        if connection not in self.databases:
            database = self._settings.open_database(connection)
            inbox = Inbox(database, self._retention, self._senders)
            self.databases[connection] = database, Sessions(database), inbox
        self._transactional.add(bus.name)
        return TransactionMiddleware(
            *self.databases[connection], handlers, send.is_only_sent, self._senders
        )

    def _supplier(
        self, bus: MessageBus, handler: Handler, name: str, kind: Any
    ) -> Callable[[Envelope], Any]:
        wanted_by = f"The parameter '{name}' of {handler.name}"
        if kind is Envelope:
            return lambda envelope: envelope
        if kind is MessageBus:
            return lambda _: bus
        if is_session_class(kind):
            return partial(_session_of, kind)
        if kind is None:
            raise ConfigError(
                f"{wanted_by} needs a default, or an annotation that says what it is."
            )
        provider = self._services.by_type(kind, wanted_by)
        return lambda _: provider()


def may_open_session(bus: MessageBus) -> bool:
    """Whether it has the transaction middleware, or one of the user's, which may do the same."""
    paths = map(qualified_name, bus.middleware)
    return not all(path.startswith(_NEVER_OPENS_SESSION) for path in paths)


def session_advice(handler: Handler, bus_name: str) -> str:
    return (
        f"The handler {handler.name} takes a session, and nothing on the bus '{bus_name}' opens "
        "one. Give the bus `middleware: [transaction]`, or tie the handler to a bus that has it. "
        "For a session of its own, let the handler take a service that makes one, such as a "
        "sessionmaker."
    )


def _stamps_without_middleware(chain: list[Middleware]) -> dict[type, str]:
    """Each stamp that nothing in the chain acts on, with the name of the middleware that would."""
    present = set(map(type, chain))
    missing: dict[type, str] = {}
    if DispatchAfterCurrentBusMiddleware not in present:
        missing[DispatchAfterCurrentBusStamp] = "dispatch_after_current_bus"
    if SendMiddleware not in present:
        missing[TransportNamesStamp] = "send_message"
    return missing


def _session_of(kind: type, envelope: Envelope) -> Any:
    stamp = envelope.last(TransactionStamp)
    if stamp is None:
        raise ConfigError(
            f"A handler takes a {kind.__name__}, so its bus needs `middleware: [transaction]`."
        )
    if not isinstance(stamp.session, kind):
        raise ConfigError(
            f"A handler takes a {kind.__name__}, and runs in the transaction of a "
            f"{type(stamp.session).__name__}. Use one kind for both."
        )
    return stamp.session


def _listed(arguments: Any) -> list[Any]:
    if isinstance(arguments, Mapping):
        return list(arguments.values())
    return arguments if isinstance(arguments, list) else [arguments] * (arguments is not None)


def _is_async(function: Any) -> bool:
    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)
