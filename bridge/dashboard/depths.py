"""Counts the queues every few seconds, and remembers the last hour."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

from bridge.errors import TransportError
from bridge.inspection.counting import QueueDepth, depths_of
from bridge.messenger import Messenger
from bridge.worker.source import Source

_INTERVAL = 3
_POINTS = 3600 // _INTERVAL


class Depths:
    def __init__(self, messenger: Messenger) -> None:
        self._sources = messenger.sources
        self._latest: dict[str, list[QueueDepth]] = {name: [] for name in self._sources}
        self._errors: dict[str, str | None] = {}
        self._history: defaultdict[tuple[str, str], deque[tuple[int, int]]] = defaultdict(
            lambda: deque(maxlen=_POINTS)
        )
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        # A thread for each, so that one broker that hangs does not blind us to the others.
        for source in self._sources.values():
            threading.Thread(target=self._watch, args=[source], name="depths", daemon=True).start()
        try:
            yield
        finally:
            self._stopping.set()

    def report(self) -> dict[str, Any]:
        with self._lock:
            # Transports on one exchange share its queue of unrouted messages.
            queues = {
                (self._sources[name].transport.address, it.queue): it._asdict()
                | {"transport": name, "history": [*self._history[name, it.queue]]}
                for name, depths in self._latest.items()
                for it in depths
            }
            errors = {name: error for name, error in self._errors.items() if error}
        return {"queues": sorted(queues.values(), key=itemgetter("is_unrouted")), "errors": errors}

    def _watch(self, source: Source) -> None:
        while True:
            self._sample(source)
            if self._stopping.wait(_INTERVAL):
                return

    def _sample(self, source: Source) -> None:
        try:
            depths, error = depths_of(source), None
        except TransportError as failure:
            depths, error = [], str(failure)
        with self._lock:
            self._latest[source.name], self._errors[source.name] = depths, error
            for depth in depths:
                self._history[source.name, depth.queue].append((round(time.time()), depth.ready))
