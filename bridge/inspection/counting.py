"""The figures behind `messenger stats`, the metrics and the dashboard."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from bridge.transports.topology import error_queue
from bridge.worker.source import Source

COLUMNS = {
    "count": "Ready",
    "delayed": "Delayed",
    "in_progress": "In progress",
    "failed": "Failed",
    "unrouted": "Unrouted",
}


class QueueDepth(NamedTuple):
    """None stands for what the broker cannot tell."""

    queue: str
    ready: int
    delayed: int | None = None
    in_progress: int | None = None
    failed: int | None = None
    #: Seconds.
    oldest: float | None = None
    is_unrouted: bool = False


def depths_of(source: Source) -> list[QueueDepth]:
    """Its own queues, and then that of its exchange's unrouted messages."""
    transport, topology = source.transport, source.transport.topology
    depths = []
    for queue in source.queues:
        counts, failed = transport.count(queue), transport.count(error_queue(queue)).ready
        failed += counts.ready if source.holds_failures else 0
        depths.append(QueueDepth(queue, *counts, failed, transport.age_of_oldest(queue)))
    if topology.exchange:
        queue = topology.unrouted_queue
        depths.append(QueueDepth(queue, transport.count(queue).ready, is_unrouted=True))
    return depths


def count_messages(source: Source) -> dict[str, Any]:
    depths = depths_of(source)
    own = [depth for depth in depths if not depth.is_unrouted]
    counts: dict[str, Any] = {
        "count": _total(depth.ready for depth in own),
        "delayed": _total(depth.delayed for depth in own),
        "in_progress": _total(depth.in_progress for depth in own),
        "failed": _total(depth.failed for depth in own),
        "unrouted": _total(depth.ready for depth in depths if depth.is_unrouted),
        "queues": {depth.queue: depth.ready for depth in own},
    }
    queue = source.transport.stranded_queue
    if queue and (stranded := source.transport.count(queue).ready):
        counts["stranded"] = {queue: stranded}
    return counts


def _total(counts: Iterable[int | None]) -> int | None:
    known = list(counts)
    return None if None in known else sum(filter(None, known))
