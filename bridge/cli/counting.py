"""The figures behind `messenger stats`."""

from collections.abc import Iterable
from typing import Any

from bridge.transports.topology import error_queue
from bridge.worker.source import Source

COLUMNS = {
    "count": "Ready",
    "delayed": "Delayed",
    "in_progress": "In progress",
    "failed": "Failed",
    "unrouted": "Unrouted",
}


def count_messages(source: Source) -> dict[str, Any]:
    transport, topology = source.transport, source.transport.topology
    counts = {queue: transport.count(queue) for queue in source.queues}
    return {
        "count": _total(count.ready for count in counts.values()),
        "delayed": _total(count.delayed for count in counts.values()),
        "in_progress": _total(count.in_progress for count in counts.values()),
        "failed": sum(transport.count(error_queue(queue)).ready for queue in counts),
        "unrouted": transport.count(topology.unrouted_queue).ready if topology.exchange else 0,
        "queues": {queue: count.ready for queue, count in counts.items()},
    }


def _total(counts: Iterable[int | None]) -> int | None:
    known = list(counts)
    return None if None in known else sum(filter(None, known))
