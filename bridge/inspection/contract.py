"""What one service sends and receives, in plain data that can leave its process."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from pydantic_core import to_json

from bridge.envelope import Envelope
from bridge.errors import BridgeError, UnknownMessage, UnsupportedMessage
from bridge.headers import Headers
from bridge.inspection.discovery import known_classes, meeting_place, only_sends_to
from bridge.messages import NamedMessage
from bridge.messenger import Messenger
from bridge.middleware import RoutingKeyMiddleware
from bridge.routing.topics import Bindings
from bridge.serializer.codec import Codec
from bridge.serializer.formats import SYMFONY_FORMAT
from bridge.serializer.samples import has_unmet_pattern, samples_of
from bridge.text import qualified_name
from bridge.transports.in_memory import SyncTransport
from bridge.worker.source import Source

#: A body and its headers.
Sample = tuple[bytes, Headers]


@dataclass
class Endpoint:
    transport: str
    place: str
    exchange: str | None
    exchange_type: str
    #: A PHP service is on the other side, and we cannot see it.
    has_php_peer: bool


@dataclass
class Outlet(Endpoint):
    """A message on its way through one transport."""

    message: str
    class_name: str
    routing_keys: list[str]
    #: Where it goes if there is no exchange.
    queues: list[str]
    fields: list[str]
    #: What the real serializer wrote, for values that cover the class's types.
    samples: list[Sample]
    has_untried_types: bool


@dataclass
class Inlet(Endpoint):
    """A queue that the service consumes."""

    queue: str
    binding_keys: list[str]
    ignores_unknown: bool
    is_only_sent_to: bool

    def takes(self, outlet: Outlet, binding_keys: Sequence[str] | None = None) -> bool:
        if self.place != outlet.place:
            return False
        if not self.exchange or self.exchange != outlet.exchange:
            # A sender reaches its own queues, whichever exchange their consumer adds.
            return outlet.exchange_type == "fanout" and self.queue in outlet.queues
        if self.exchange_type == "headers":
            return True  # It routes by what callers add, which cannot be seen here.
        pairs = frozenset((self.queue, key) for key in binding_keys or self.binding_keys or [""])
        return any(map(Bindings(self.exchange_type, pairs).queues_for, outlet.routing_keys))

    def idle_keys(self, outlets: Sequence[Outlet]) -> list[str]:
        """Its binding keys that match nothing from these outlets."""
        return [
            key for key in self.binding_keys if not any(self.takes(it, [key]) for it in outlets)
        ]


class Reading(NamedTuple):
    """What became of an outlet's samples in a consumer."""

    #: Empty if the consumer has no class for it.
    class_name: str = ""
    is_handled: bool = False
    problems: Sequence[str] = ()
    #: Empty if the class upgrades payloads, and so reads fields that it does not declare.
    fields: Sequence[str] = ()


class Contract:
    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger

    def codec(self, message_class: type[NamedMessage]) -> Codec:
        codec: Codec = self._messenger.services.get(SYMFONY_FORMAT).codec(message_class)
        return codec

    def sent(self) -> Iterator[tuple[type[NamedMessage], Source]]:
        messenger = self._messenger
        for message_class in dict.fromkeys(known_classes(messenger).values()):
            is_handled = self.is_handled(message_class)
            for name in messenger.router.senders_of(message_class, is_handled=is_handled):
                source = messenger.sources[name]
                # A broad route also matches the events that the service only listens to.
                is_anothers = is_handled and not self._is_routed_by_name(message_class)
                is_shared = source.transport.topology.is_selective
                is_sync = isinstance(source.transport, SyncTransport)
                if not is_sync and not (is_anothers and is_shared):
                    yield message_class, source
        if messenger.settings.messenger.publish:
            from bridge.publish.events import Sync

            pipelines = messenger.publishing.pipelines.values()
            for name in dict.fromkeys(it.config.queue_group for it in pipelines):
                yield Sync, messenger.sources[name]

    def is_handled(self, message_class: type, transport: str | None = None) -> bool:
        registries = self._messenger.handlers.values()
        return any(registry.matching(message_class, transport) for registry in registries)

    def outlets(self) -> list[Outlet]:
        return [self.outlet(*pair) for pair in self.sent()]

    def outlet(self, message_class: type[NamedMessage], source: Source) -> Outlet:
        schema = self._schema(message_class)
        messages, samples = self._messages(message_class, schema), {}
        for message in messages:
            with suppress(UnsupportedMessage):
                body, headers = source.sender.serializer.encode(Envelope(message))
                samples[body] = headers
        return Outlet(
            *self._endpoint(source),
            message_class.message_name,
            qualified_name(message_class),
            self._routing_keys(source, messages or [object.__new__(message_class)]),
            source.queues,
            _field_names(schema),
            list(samples.items()),
            not samples or has_unmet_pattern(schema),
        )

    def inlets(self) -> list[Inlet]:
        sources = map(self._messenger.source, self._messenger.consumable)
        return [
            Inlet(
                *self._endpoint(source),
                queue,
                options.binding_keys,
                source.ignores_unknown,
                only_sends_to(self._messenger, source),
            )
            for source in sources
            if not source.is_outbox
            for queue, options in source.transport.topology.queues.items()
        ]

    def read(self, transport: str, samples: Sequence[Sample]) -> Reading:
        """Decode them as a worker would."""
        serializer = self._messenger.source(transport).sender.serializer
        message_class = None
        problems: dict[str, str] = {}
        for body, headers in samples:
            try:
                message_class = type(serializer.decode(body, headers).message)
            except UnknownMessage:
                return Reading()
            except BridgeError as error:
                # One for each place and kind of problem, whatever the value.
                for problem in str(error).rpartition("cannot be read: ")[2].split("; "):
                    problems.setdefault(problem.partition(", not ")[0], problem)
        if message_class is None:
            return Reading(problems=[*problems.values()])
        fields = (
            [] if hasattr(message_class, "upgrade") else _field_names(self._schema(message_class))
        )
        is_handled = self.is_handled(message_class, transport)
        return Reading(qualified_name(message_class), is_handled, [*problems.values()], fields)

    def _is_routed_by_name(self, message_class: type[NamedMessage]) -> bool:
        """As against by `*`, or by the path of its module."""
        name = message_class.message_name
        return any(
            issubclass(message_class, key) if isinstance(key, type) else fnmatchcase(name, key)
            for key in self._messenger.router.routes
            if key != "*"
        )

    def _endpoint(self, source: Source) -> tuple[str, str, str | None, str, bool]:
        settings, topology = self._messenger.settings, source.transport.topology
        place = meeting_place(source.transport, settings.root)
        has_php_peer = settings.messenger.transports[source.name].peer == "symfony"
        return source.name, place, topology.exchange, topology.exchange_type, has_php_peer

    def _messages(self, message_class: type[NamedMessage], schema: Any) -> list[Any]:
        """Only those that the class itself accepts, so its own validators count."""
        messages = []
        with suppress(UnsupportedMessage):
            codec = self.codec(message_class)
            for sample in samples_of(schema):
                with suppress(BridgeError):
                    messages.append(codec.load(to_json(sample)))
        return messages

    def _schema(self, message_class: type[NamedMessage]) -> Any:
        with suppress(UnsupportedMessage):
            return self.codec(message_class).json_schema("validation")
        return {}

    def _routing_keys(self, source: Source, messages: Sequence[Any]) -> list[str]:
        if not source.transport.topology.is_selective:
            return [""]
        chains = (bus.middleware for bus in self._messenger.buses.values())
        routing = [it for chain in chains for it in chain if isinstance(it, RoutingKeyMiddleware)]
        keys: dict[str, None] = {}
        for resolve in [it.resolver.resolve for it in routing] or [source.sender.default_key]:
            for message in messages:
                with suppress(Exception):  # A resolver may need a request, or a field.
                    keys[resolve(message)] = None
        return list(keys) or [messages[0].message_name]


def _field_names(schema: Any) -> list[str]:
    """Those of nested objects too."""
    objects = [schema, *schema.get("$defs", {}).values()]
    return list(dict.fromkeys(name for it in objects for name in it.get("properties", ())))
