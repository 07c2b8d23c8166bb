"""The composition root: builds every part from the configuration, and connects them."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from bridge.bus import MessageBus
from bridge.config.buses import ROUTING_KEY_MIDDLEWARE, BusBuilder
from bridge.config.loading import Settings
from bridge.config.routes import build_router, map_events
from bridge.config.services import Services
from bridge.config.subscribers import Subscribers
from bridge.config.transports import TransportBuilder
from bridge.config.tree import ConfigTree
from bridge.envelope import Envelope
from bridge.errors import ConfigError, require_known
from bridge.handlers.discovery import Handler
from bridge.handlers.registry import HandlerRegistry
from bridge.messages import NamedMessage
from bridge.middleware.routing_key import RoutingKeyMiddleware
from bridge.routing.resolvers import AppIdRoutingKeyResolver
from bridge.serializer import BridgeSerializer, MessageCatalog, SymfonySerializer
from bridge.serializer.formats import BRIDGE_FORMAT, SYMFONY_FORMAT
from bridge.transports.base import Transport, TransportContext
from bridge.transports.dsn import Dsn
from bridge.transports.factory import create_transport
from bridge.transports.in_memory import SyncTransport, UnknownTransport
from bridge.worker.events import Listener, subscriptions_of
from bridge.worker.failures import Failures
from bridge.worker.intake import Application
from bridge.worker.settings import WorkerSettings
from bridge.worker.source import Source
from bridge.worker.worker import Worker

if TYPE_CHECKING:
    from bridge.config.publishing import PublishBuilder
    from bridge.importer.importer import Importer
    from bridge.publish.publishing import Publishing

_RESOLVER = "messenger.bridge.routing.app_id_routing_key_resolver"


class Messenger:
    """An application's buses and transports. Building one connects to nothing."""

    def __init__(self, tree: ConfigTree, container: Any = None) -> None:
        self.settings = settings = Settings(tree)
        self.catalog = MessageCatalog()
        self.buses = {name: MessageBus(name) for name in settings.buses}
        self.services = Services(settings.services, container, tree)
        self._offer_built_in_services()
        self.services.check()

        map_events(settings, self.catalog)
        publish = self._publish_builder()
        self.importers, import_handlers = self._build_importers()
        handlers = self._find_handlers() + import_handlers
        self.router = build_router(settings, self.catalog)
        if publish:
            handlers = publish.subscribe(handlers, self.router)
        self.handlers = {
            name: HandlerRegistry(it for it in handlers if it.options.bus in (None, name))
            for name in self.buses
        }
        resolver = getattr(self.services.get(ROUTING_KEY_MIDDLEWARE), "resolver", None)
        self.sources = TransportBuilder(
            settings,
            self.services,
            resolver or self.services.get(_RESOLVER),
            self._create_transport,
        ).build()
        self.failures = Failures(self.sources, self.catalog)
        self._publishing = publish.build(self.sources) if publish else None

        senders = {name: source.sender for name, source in self.sources.items()}
        builder = BusBuilder(settings, self.services, self.router, senders)
        for name, bus in self.buses.items():
            builder.install(bus, self.handlers[name])
        builder.require_transactions_for_inboxes(self.handlers)
        builder.require_transactions_for_sessions(self.handlers)
        self._databases = builder.databases.values()

        self._listeners: list[tuple[type, Listener]] = []
        for index, entry in enumerate(settings.messenger.listeners):
            with settings.at("listeners", index):
                self.listen(self.services.find(entry))
        for name, consumer in settings.messenger.consumers.items():
            with settings.at("consumers", name, "transports"):
                self.queues_of(consumer.transports, consumer.queues)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], *, container: Any = None) -> Self:
        """The providers of a dependency-injector `container` become `@services`."""
        return cls(ConfigTree.from_file(Path(path)), container)

    @classmethod
    def from_dict(
        cls, config: Mapping[str, Any], *, root: str | os.PathLike[str] = ".", container: Any = None
    ) -> Self:
        """Takes what the YAML file would hold. Objects may stand in for their dotted paths."""
        return cls(ConfigTree.from_dict(config, Path(root)), container)

    def bus(self, name: str | None = None) -> MessageBus:
        return self.buses[require_known("bus", name or self.settings.default_bus, self.buses)]

    def source(self, name: str) -> Source:
        return self.sources[require_known("transport", name, self.sources)]

    def transport(self, name: str) -> Transport:
        return self.source(name).transport

    def dispatch(self, message: NamedMessage | Envelope, *stamps: object) -> Envelope:
        """Send the message if it has a route, and otherwise handle it. It uses the default bus."""
        return self.bus().dispatch(message, *stamps)

    def dispatch_many(self, messages: Iterable[NamedMessage | Envelope], *stamps: object) -> int:
        """Dispatch each message on the default bus, in chunks. Returns how many."""
        return self.bus().dispatch_many(messages, *stamps)

    def query(self, message: NamedMessage, *stamps: object) -> Any:
        """The result of the message's one local handler on the default bus."""
        return self.bus().query(message, *stamps)

    async def dispatch_async(self, message: NamedMessage | Envelope, *stamps: object) -> Envelope:
        """`dispatch` without blocking the loop."""
        return await self.bus().dispatch_async(message, *stamps)

    async def dispatch_many_async(
        self, messages: Iterable[NamedMessage | Envelope], *stamps: object
    ) -> int:
        """`dispatch_many` without blocking the loop."""
        return await self.bus().dispatch_many_async(messages, *stamps)

    async def query_async(self, message: NamedMessage, *stamps: object) -> Any:
        """`query` without blocking the loop."""
        return await self.bus().query_async(message, *stamps)

    def listen(self, listener: Listener) -> Listener:
        """Call the listener for the worker events that its parameter is annotated with."""
        self._listeners += subscriptions_of(listener)
        return listener

    def consume(self, *transports: str | Iterable[str], **settings: Any) -> int:
        """Run a worker in this thread until it stops. Returns how many messages it handled.

        Earlier transports come first, and none means all. See `WorkerSettings` for the keywords.
        """
        return self.worker(*transports, **settings).run()

    def worker(
        self, *transports: str | Iterable[str], listeners: Iterable[Listener] = (), **settings: Any
    ) -> Worker:
        """A worker to `run()` once. Another thread can `stop()` it. `listeners` are its alone."""
        subscribed = self._listeners + [pair for it in listeners for pair in subscriptions_of(it)]
        parsed = WorkerSettings.parse(settings)
        names = [name for it in transports for name in ([it] if isinstance(it, str) else it)]
        queues = self.queues_of(names or self.consumable, parsed.queues)
        self.bus(parsed.bus)
        for registry in self.handlers.values():
            for handler in registry.all:
                # A subscriber that cannot be built should stop the worker, not fail each message.
                _ = handler.function
        application = Application(
            self.buses, self.settings.default_bus, self.handlers, self.sources
        )
        beside: AbstractContextManager[None] = nullcontext()
        if self._publishing and any(it.name in self._publishing.transports for it, _ in queues):
            beside = self._publishing.beside_a_worker()
        return Worker(application, queues, parsed, subscribed, self.runtime_dir, beside)

    @property
    def consumable(self) -> list[str]:
        """Every transport with queues, except failure transports."""
        sources = self.sources.items()
        return [name for name, it in sources if _has_queues(it) and not it.holds_failures]

    @property
    def publishing(self) -> "Publishing":
        if self._publishing is None:
            raise ConfigError("Nothing is published. Add `publish:` under `messenger:`.")
        return self._publishing

    @property
    def runtime_dir(self) -> Path:
        return self.settings.root / self.settings.messenger.runtime_dir

    def queues_of(
        self, transports: Iterable[str], only: Iterable[str] = ()
    ) -> list[tuple[Source, str]]:
        sources = [self.source(name) for name in dict.fromkeys(transports)]
        if not sources:
            raise ConfigError("No transport has a queue to consume. Add one under `transports:`.")
        for source in sources:
            if not _has_queues(source):
                raise ConfigError(
                    f"The transport '{source.name}' only sends, and has no queue to consume. "
                    "Give it `queues:` under its options, or consume another."
                )
        queues = [(source, queue) for source in sources for queue in source.queues]
        known = [queue for _, queue in queues]
        wanted = [require_known("queue", name, known) for name in only]
        return [pair for pair in queues if not wanted or pair[1] in wanted]

    def setup_transports(self, *names: str) -> None:
        """Create the exchanges, queues, bindings and tables of these transports, or of all."""
        for name in names or self.sources:
            self.transport(name).setup()
            if self.settings.messenger.transports[name].inbox.enabled:
                for _, _, inbox in self._databases:
                    inbox.setup()

    def close(self) -> None:
        """Close the services that a factory opened, which may still dispatch, and disconnect."""
        try:
            self.services.close()
        finally:
            self._disconnect()

    def _disconnect(self) -> None:
        for source in self.sources.values():
            source.sender.close()
        for database, _, _ in self._databases:
            database.close()
        for importer in self.importers.values():
            importer.database.close()
        if self._publishing:
            self._publishing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _create_transport(
        self, dsn: str, options: Mapping[str, Any], context: TransportContext
    ) -> Transport:
        if context.transport_name in self.settings.tree.transports_without_dsn:
            return UnknownTransport(Dsn.parse(dsn), options, context)
        return create_transport(dsn, options, context)

    def _offer_built_in_services(self) -> None:
        config, services = self.settings.messenger, self.services
        field_names = config.serializer.symfony_serializer.context.field_names
        services.offer(SYMFONY_FORMAT, lambda: SymfonySerializer(self.catalog, field_names))
        services.offer(BRIDGE_FORMAT, lambda: BridgeSerializer(self.catalog, field_names))
        services.offer(_RESOLVER, lambda: AppIdRoutingKeyResolver(config.routing_key_prefix))
        services.offer(
            ROUTING_KEY_MIDDLEWARE, lambda: RoutingKeyMiddleware(services.get(_RESOLVER))
        )
        for name in self.buses:
            services.offer(name, partial(self.bus, name))
        services.offer("messenger.default_bus", self.bus)
        for instance in (self, self.bus(), self.catalog):
            services.offer_by_type(instance)

    def _publish_builder(self) -> "PublishBuilder | None":
        if self.settings.messenger.publish is None:
            return None
        from bridge.config.publishing import PublishBuilder

        return PublishBuilder(self.settings, self.services, self.catalog)

    def _build_importers(self) -> "tuple[dict[str, Importer], list[Handler]]":
        if not self.settings.messenger.importers:
            return {}, []
        from bridge.config.importers import build_importers

        return build_importers(self.settings, self.services, self.catalog)

    def _find_handlers(self) -> list[Handler]:
        settings = self.settings
        found = Subscribers(self.services, self.catalog, self.buses, settings.messenger.transports)
        for name in self.services.names:
            with settings.tree.at("services", name):
                found.add_service(name)
        for index, entry in enumerate(settings.messenger.subscribers):
            with settings.at("subscribers", index):
                found.add(entry)
        with settings.at("subscribers"):
            found.resolve_names()
        return found.handlers


def _has_queues(source: Source) -> bool:
    return bool(source.queues) and not isinstance(source.transport, SyncTransport)
