"""Builds the `transports:` section, and checks how its entries refer to each other."""

from collections.abc import Callable, Mapping
from typing import Any

from bridge.config.loading import Settings
from bridge.config.schema import RateConfig, RetryConfig, TransportConfig
from bridge.config.services import Services
from bridge.errors import ConfigError, require_known
from bridge.routing.resolvers import RoutingKeyResolver
from bridge.routing.sender import Sender
from bridge.serializer import BusStampEnvelopeSerializer, Serializer
from bridge.serializer.formats import SYMFONY_FORMAT
from bridge.text import qualified_name
from bridge.transports.base import Transport, TransportContext
from bridge.transports.in_memory import SyncTransport
from bridge.transports.topology import Topology
from bridge.worker.rate_limit import Rate
from bridge.worker.retry import MultiplierRetryStrategy, RetryStrategy
from bridge.worker.source import Source

#: Options that may also stand beside `dsn`, as they say what may become of messages.
_ALSO_OPTIONS = {"unrouted", "unrouted_limit", "durable"}


class TransportBuilder:
    def __init__(
        self,
        settings: Settings,
        services: Services,
        resolver: RoutingKeyResolver,
        create_transport: Callable[[str, Mapping[str, Any], TransportContext], Transport],
    ) -> None:
        self._create_transport = create_transport
        self._settings = settings
        self._services = services
        self._resolver = resolver
        self._shared: dict[object, object] = {}
        self._sources: dict[str, Source] = {}

    def build(self) -> dict[str, Source]:
        settings = self._settings
        for name, config in settings.messenger.transports.items():
            with settings.at("transports", name):
                self._sources[name] = self._source(name, config)
        if default := settings.messenger.failure_transport:
            with settings.at("failure_transport"):
                self._queue_holder(default).holds_failures = True
        for name, config in settings.messenger.transports.items():
            source = self._sources[name]
            with settings.at("transports", name, "failure_transport"):
                self._link_failures(source, config.failure_transport or default)
            with settings.at("transports", name, "outbox"):
                self._link_outbox(source, config.outbox)
        return self._sources

    def _source(self, name: str, config: TransportConfig) -> Source:
        settings = self._settings
        context = TransportContext(
            name,
            settings.root,
            settings.messenger.connections,
            self._shared,
            peer_is_symfony=config.peer == "symfony",
        )
        options = config.options | config.model_dump(include=_ALSO_OPTIONS, exclude_none=True)
        sender = Sender(
            name,
            self._create_transport(config.dsn, options, context),
            self._serializer(name, config),
            self._resolver,
            peer_is_symfony=config.peer == "symfony",
            requires_transaction=config.require_transaction,
        )
        _require_use_of_binding_keys(sender.transport.topology, config)
        with settings.at("transports", name, "retry_strategy"):
            retry_strategy = self._retry_strategy(config.retry_strategy)
        with settings.at("transports", name, "rate_limiter"):
            rate = self._rate(config.rate_limiter)
            if rate and not sender.transport.topology.queues:
                raise ConfigError(
                    f"A rate_limiter slows workers, and '{name}' only sends. Move it to the "
                    "transport that consumes these messages."
                )
        ignores_unknown = config.unknown_messages == "ignore"
        return Source(sender, retry_strategy, ignores_unknown=ignores_unknown, rate=rate)

    def _serializer(self, name: str, config: TransportConfig) -> Serializer:
        settings = self._settings
        entry = config.serializer or settings.messenger.serializer.default_serializer
        place = ("transports", name, "serializer") if config.serializer else ("serializer",)
        with settings.at(*place):
            if entry == "messenger.transport.native_php_serializer":
                raise ConfigError(
                    f"Only PHP reads that format. Use {SYMFONY_FORMAT} on both sides."
                )
            serializer: Serializer = self._services.find(entry)
            _require_methods(serializer, "encode", "decode")
        if config.bus:
            serializer = BusStampEnvelopeSerializer(serializer, config.bus)
        if isinstance(serializer, BusStampEnvelopeSerializer):
            with settings.at("transports", name, "bus" if config.bus else "serializer"):
                require_known("bus", serializer.bus_name, settings.buses)
        return serializer

    def _retry_strategy(self, config: RetryConfig) -> RetryStrategy:
        if config.service is None:
            return MultiplierRetryStrategy(**config.model_dump(exclude={"service"}))
        if others := sorted(config.model_fields_set - {"service"}):
            raise ConfigError(f"A service decides by itself, so remove {', '.join(others)}.")
        strategy: RetryStrategy = self._services.find(config.service)
        _require_methods(strategy, "is_retryable", "get_waiting_time")
        return strategy

    def _rate(self, entry: object) -> Rate | None:
        if entry is None:
            return None
        named = self._settings.rate_limiters
        if isinstance(entry, str):
            config = named[require_known("rate limiter", entry, named)]
        else:
            config = RateConfig.parse(entry)
        return Rate(config.limit, config.interval)

    def _link_failures(self, source: Source, name: str | None) -> None:
        if name is None or name == source.name:
            return
        failures = self._queue_holder(name)
        ours, theirs = source.transport.topology, failures.transport.topology
        shares_fanout = ours.exchange and ours.exchange == theirs.exchange
        shares_fanout = shares_fanout and ours.exchange_type == "fanout"
        if source.transport.address == failures.transport.address and (
            shares_fanout or set(ours.queues) & set(theirs.queues)
        ):
            raise ConfigError(
                f"The failure transport '{name}' shares a queue or exchange with '{source.name}', "
                "so failures and new messages would mix. Give it `options: {queue_name: failed}`."
            )
        source.failure_sender, failures.holds_failures = failures.sender, True

    def _link_outbox(self, source: Source, name: str | None) -> None:
        if name is None:
            return
        outbox = self._queue_holder(name)
        if not outbox.transport.is_sql:
            raise ConfigError(f"The outbox '{name}' must be an SQL transport.")
        if self._settings.messenger.transports[name].outbox:
            raise ConfigError(f"The outbox '{name}' cannot have an outbox itself. Remove that.")
        if source.transport.address == outbox.transport.address and (
            set(source.queues) & set(outbox.queues)
        ):
            raise ConfigError(
                f"The outbox '{name}' shares its queue with '{source.name}'. "
                "Give it `options: {queue_name: outbox}`."
            )
        source.sender.outbox, outbox.is_outbox = outbox.sender, True

    def _queue_holder(self, name: str) -> Source:
        source = self._sources[require_known("transport", name, self._sources)]
        if not source.queues or isinstance(source.transport, SyncTransport):
            raise ConfigError(f"The transport '{name}' has no queue to keep messages in.")
        return source


def narrowly_bound_queues(topology: Topology) -> list[str]:
    """Those whose binding keys ask for only some of the messages."""
    queues = topology.queues.items()
    return [
        name for name, queue in queues if any(queue.binding_keys) and "#" not in queue.binding_keys
    ]


def _require_use_of_binding_keys(topology: Topology, config: TransportConfig) -> None:
    if topology.exchange and "type" in topology.exchange_options.model_fields_set:
        return  # Whoever writes `type: fanout` has chosen an exchange that ignores keys.
    if config.peer or (topology.exchange and "queues" not in config.options):
        return  # PHP reads the same options or DSN, and accepts them. `lint` warns.
    if queues := narrowly_bound_queues(topology):
        raise ConfigError(
            f"The queue '{queues[0]}' would get every message, since binding_keys need a topic or "
            f"direct exchange. Add `exchange: {{name: {topology.exchange or 'events'}, type: "
            "topic}` under `options:`, or remove the keys.",
            path=("options", "queues", queues[0], "binding_keys"),
        )


def _require_methods(service: object, *methods: str) -> None:
    for method in methods:
        if not callable(getattr(service, method, None)):
            raise ConfigError(f"{qualified_name(service)} has no method {method}(). Add it.")
