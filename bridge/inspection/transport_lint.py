"""What is suspect about a service's transports and consumers, though they load."""

from collections.abc import Iterator
from itertools import combinations

from bridge.config.schema import TransportConfig
from bridge.config.transports import narrowly_bound_queues
from bridge.inspection.findings import Finding
from bridge.messenger import Messenger
from bridge.transports.in_memory import SyncTransport, UnknownTransport
from bridge.worker.source import Source

_FOR_WORKERS = {"retry_strategy", "failure_transport", "rate_limiter", "unknown_messages", "inbox"}
_NAMING_A_QUEUE = {"queues", "queue_name", "stream", "tube_name"}
#: Where Symfony sends on RabbitMQ if nothing is named.
_SYMFONYS_EXCHANGE = "messages"


def transport_findings(messenger: Messenger) -> Iterator[Finding]:
    configs = messenger.settings.messenger.transports
    sources = messenger.sources.values()
    with_brokers = [source for source in sources if not isinstance(source.transport, SyncTransport)]
    for source in with_brokers:
        yield from _idle_bindings(source)
        yield from _idle_settings(source, configs[source.name])
    for first, second in combinations(with_brokers, 2):
        if first.transport.address == second.transport.address:
            yield from _overlaps(first, second, configs)
    yield from _unrelayed_outboxes(messenger)


def _idle_bindings(source: Source) -> Iterator[Finding]:
    topology = source.transport.topology
    kind, narrow = topology.exchange_type, narrowly_bound_queues(topology)
    for name, queue in topology.queues.items():
        subject = f"The queue '{name}' of '{source.name}'"
        words = {word for key in queue.binding_keys for word in key.split(".")}
        if kind == "topic" and not queue.binding_keys:
            problem = f"{subject} has no binding_keys, so the topic exchange sends it nothing."
            yield Finding("warning", problem)
        elif kind == "direct" and words & {"*", "#"}:
            problem = f"{subject} binds a wildcard, which a direct exchange takes literally."
            yield Finding("warning", f"{problem} Set the exchange's type to topic.")
        elif kind in ("fanout", "headers") and name in narrow:
            problem = f"{subject} has binding_keys, which only topic and direct exchanges read."
            yield Finding("warning", f"{problem} Change the exchange's type, or remove them.")


def _idle_settings(source: Source, config: TransportConfig) -> Iterator[Finding]:
    given = sorted(_FOR_WORKERS & config.model_dump(exclude_defaults=True).keys())
    if given and not source.queues:
        yield Finding(
            "warning",
            f"'{source.name}' only sends, so nothing uses its {' and '.join(given)}. Move that to "
            "the transport that consumes these messages.",
        )


def _overlaps(
    first: Source, second: Source, configs: dict[str, TransportConfig]
) -> Iterator[Finding]:
    """For two transports on one broker."""
    both = f"The transports '{first.name}' and '{second.name}'"
    shared = [queue for queue in first.queues if queue in second.queues]
    if shared and _consumer_group(first) == _consumer_group(second):
        problem = f"{both} are one queue, '{shared[0]}', so each takes the other's messages."
        pair = (configs[first.name], configs[second.name])
        if all(_NAMING_A_QUEUE & config.options.keys() for config in pair):
            yield Finding("note", problem)
        else:
            yield Finding("warning", f"{problem} Give each a queue_name under `options:`.")
    elif not shared:
        exchange = _implied_exchange(first, configs[first.name])
        if exchange and exchange == _implied_exchange(second, configs[second.name]):
            yield Finding(
                "warning",
                f"{both} share the fanout exchange '{exchange}' on RabbitMQ, so each gets a copy "
                "of the other's messages. Give each an `exchange: {name: ...}` under `options:`.",
            )


def _consumer_group(source: Source) -> str | None:
    """On Redis, each group of a stream gets every message."""
    return getattr(source.transport.topology.options, "group", None)


def _implied_exchange(source: Source, config: TransportConfig) -> str | None:
    """A fanout exchange that the DSN's path or Symfony's default brings in, unseen in the file."""
    topology = source.transport.topology
    if topology.is_selective or topology.exchange_options.name:
        return None
    if isinstance(source.transport, UnknownTransport) and config.peer == "symfony":
        return topology.options.queue_name or _SYMFONYS_EXCHANGE
    return topology.exchange


def _unrelayed_outboxes(messenger: Messenger) -> Iterator[Finding]:
    consumers = messenger.settings.messenger.consumers.values()
    if not consumers:
        return  # Workers are started by hand, and which ones cannot be seen here.
    consumed = set()
    for consumer in consumers:
        for source, queue in messenger.queues_of(consumer.transports, consumer.queues):
            consumed.add((source.name, queue))
    for name, source in messenger.sources.items():
        if source.is_outbox and (name, source.queues[0]) not in consumed:
            yield Finding(
                "warning",
                f"No consumer relays the outbox '{name}', so its messages would never leave. Add "
                f"`relay: {{transports: [{name}]}}` under `consumers:`.",
            )
