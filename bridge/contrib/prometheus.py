"""Prometheus metrics: what workers count as they go, and what brokers are asked at each scrape."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import islice
from pathlib import Path

from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Histogram,
    multiprocess,
    start_http_server,
    values,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bridge import headers as names
from bridge.errors import ConfigError, TransportError
from bridge.inspection.counting import depths_of
from bridge.messenger import Messenger
from bridge.publish.settings import OUTBOX
from bridge.transports.base import Transport
from bridge.worker.events import MessageFailed, MessageHandled
from bridge.worker.source import Source

_LABELS = ("transport", "message")
_STATES = ("ready", "delayed", "in_progress", "failed")
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300)
_RETRIES_LOOKED_AT = 20


class WorkerMetrics:
    """A listener. Only names of known classes become labels, so senders cannot add series."""

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        self._handled, self._retried, self._failed = (
            Counter(f"messenger_{name}", text, _LABELS, registry=registry)
            for name, text in [
                ("handled", "Messages that were handled."),
                ("retried", "Failures that will be retried."),
                ("failed", "Messages that were parked."),
            ]
        )
        self._duration = Histogram(
            *("messenger_handler_duration_seconds", "Time in a message's handlers.", _LABELS),
            registry=registry,
            buckets=_SECONDS,
        )

    def __call__(self, event: MessageHandled | MessageFailed) -> None:
        labels = event.transport_name, event.envelope.message.message_name if event.envelope else ""
        if isinstance(event, MessageHandled):
            self._handled.labels(*labels).inc()
        else:
            (self._retried if event.will_retry else self._failed).labels(*labels).inc()
        if event.envelope:
            self._duration.labels(*labels).observe(event.seconds)


class QueueCollector(Collector):
    """Asks the brokers. What one cannot tell is left out."""

    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger

    def describe(self) -> list[Metric]:
        return []  # Or registering would connect.

    def collect(self) -> Iterator[Metric]:
        messenger = self._messenger
        up = _gauge("transport_up", "Whether its broker answered.", "transport")
        depth = _gauge("queue_messages", "Messages in a queue.", "transport", "queue", "state")
        age = _gauge("oldest_message_age_seconds", "Since it fell due.", "transport", "queue")
        for name, source in messenger.sources.items():
            try:
                _measure(source, depth, age)
            except TransportError:
                up.add_metric([name], 0)
            else:
                up.add_metric([name], 1)
        yield from (up, depth, age)
        if messenger.settings.messenger.publish:
            lag = _gauge("sync_lag_seconds", "The age of the oldest change yet to reach a target.")
            with suppress(TransportError):
                lag.add_metric([], max(self._publishing_lags(), default=0))
            yield lag

    def _publishing_lags(self) -> Iterator[float]:
        messenger = self._messenger
        resources = messenger.publishing.config.resources.values()
        wanted = {OUTBOX, *messenger.publishing.transports, *(it.queue_group for it in resources)}
        for name, source in messenger.sources.items():
            for queue in source.queues if name in wanted else ():
                yield source.transport.age_of_oldest(queue) or 0
                yield from _times_since_first_failure(source.transport, queue)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"messenger_{name}", text, labels=labels)


def _measure(source: Source, depth: GaugeMetricFamily, age: GaugeMetricFamily) -> None:
    for it in depths_of(source):
        states = {state: getattr(it, state) for state in _STATES}
        for state, count in ({"unrouted": it.ready} if it.is_unrouted else states).items():
            if count is not None:
                depth.add_metric([source.name, it.queue, state], count)
        if it.oldest is not None:
            age.add_metric([source.name, it.queue], it.oldest)


def _times_since_first_failure(transport: Transport, queue: str) -> Iterator[float]:
    """While a target is down, each retry is a new message, and would hide the wait so far."""
    if transport.count(queue).delayed:
        with transport.browse(queue) as listing:
            for delivery in islice(listing.messages, _RETRIES_LOOKED_AT):
                with suppress(LookupError, TypeError, ValueError):
                    first = names.read_list(delivery.headers, names.REDELIVERY_STAMP)[0]
                    yield time.time() - datetime.fromisoformat(first["redeliveredAt"]).timestamp()


def write_to_slot(slot: str) -> None:
    """Keep this process's metrics in files that its successor goes on with.

    The library names them by process id, and would add a set at every restart.
    """
    owner = os.getpid()
    by_slot = values.MultiProcessValue  # A forked child must not write to ours.
    values.ValueClass = by_slot(lambda: slot if os.getpid() == owner else os.getpid())  # type: ignore[no-untyped-call]


@contextmanager
def serving(messenger: Messenger, host: str, port: int, folder: Path | None) -> Iterator[None]:
    """With a folder, it serves the sum of what worker processes write there."""
    registry = CollectorRegistry() if folder else REGISTRY
    if folder:
        multiprocess.MultiProcessCollector(registry, str(folder))  # type: ignore[no-untyped-call]
    registry.register(QueueCollector(messenger))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise ConfigError(f"Cannot serve metrics on {host}:{port}: {error.strerror}.") from None
    try:
        yield
    finally:
        server.shutdown()
