"""The open connections to one database: which are lent, which are idle, and when those close."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

from sqlalchemy.pool import ConnectionPoolEntry

from bridge.transports.fork_gate import FORK_WAIT_SECONDS

#: With the listener, this leaves an idle worker six connections at most.
_KEPT_WHEN_QUIET = 5
_SURPLUS_IDLE_SECONDS = 1.0
_MOST_IDLE_SECONDS = 20.0


class Source(Protocol):
    """Opens connections of one kind, which are lent only through it."""

    def open(self) -> ConnectionPoolEntry: ...

    def is_current(self, entry: ConnectionPoolEntry) -> bool: ...

    def discard(self, entry: ConnectionPoolEntry) -> None:
        """Close an idle connection, from any thread."""


class Idle(NamedTuple):
    source: Source
    entry: ConnectionPoolEntry
    since: float


class Stock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        #: Oldest first. The newest is lent first, so that those which are not needed grow old.
        self._idle: list[Idle] = []
        #: The thread of each connection that is in use, or is being opened or closed.
        self._busy: dict[object, int] = {}
        self._forking_threads: set[int] = set()
        self._is_watched = False

    @property
    def is_empty(self) -> bool:
        return not self._idle and not self._busy

    def lend(self, source: Source) -> ConnectionPoolEntry:
        with self._lock:
            if self._forking_threads:
                self._await_forks()
            entry = self._take_idle(source)
            task = entry or object()
            self._busy[task] = threading.get_ident()
        if entry and source.is_current(entry):
            return entry
        try:
            if entry:
                entry.close()
            opened = source.open()
            with self._lock:
                self._busy[opened] = threading.get_ident()
                self._watch()
            return opened
        finally:
            self._finish(task)

    def take_back(self, source: Source, entry: ConnectionPoolEntry) -> None:
        with self._lock:
            if entry.dbapi_connection is not None:
                self._idle.append(Idle(source, entry, time.monotonic()))
            self._finish(entry)

    def close_idle(self, choose: Callable[[list[Idle]], list[Idle]] = list) -> None:
        """Close the idle connections that `choose` picks from all of them."""
        task = object()
        with self._lock:
            chosen = choose(self._idle)
            if not chosen:
                return
            self._idle = [idle for idle in self._idle if idle not in chosen]
            self._busy[task] = threading.get_ident()
        try:
            for idle in chosen:
                idle.source.discard(idle.entry)
        finally:
            with self._lock:
                self._finish(task)
                self._changed.notify_all()

    def empty_for_fork(self) -> None:
        """Lend nothing until `resume`, wait for what is lent, and close it all."""
        with self._lock:
            self._forking_threads.add(threading.get_ident())
            if not self._is_borrower():
                self._changed.wait_for(lambda: not self._busy, FORK_WAIT_SECONDS)
            self.close_idle()

    def resume(self) -> None:
        with self._lock:
            self._forking_threads.discard(threading.get_ident())
            self._changed.notify_all()

    def _await_forks(self) -> None:
        # A fork waits for borrowers, so they must be free to finish.
        if not self._is_borrower():
            self._changed.wait_for(lambda: not self._forking_threads, 2 * FORK_WAIT_SECONDS)

    def _is_borrower(self) -> bool:
        return threading.get_ident() in self._busy.values()

    def _take_idle(self, source: Source) -> ConnectionPoolEntry | None:
        for index in reversed(range(len(self._idle))):
            if self._idle[index].source is source:
                return self._idle.pop(index).entry
        return None

    def _finish(self, task: object) -> None:
        with self._lock:
            del self._busy[task]
            if self._forking_threads:
                self._changed.notify_all()

    def _watch(self) -> None:
        if not self._is_watched:
            thread = threading.Thread(target=self._close_unneeded, name="sql-pool", daemon=True)
            with suppress(RuntimeError):  # No thread can start now. The next connection tries.
                thread.start()
                self._is_watched = True

    def _close_unneeded(self) -> None:
        while True:
            with self._lock:
                if self.is_empty:
                    self._is_watched = False
                    return
                self._changed.wait(_SURPLUS_IDLE_SECONDS / 2)
            self.close_idle(self._unneeded)

    def _unneeded(self, all_idle: list[Idle]) -> list[Idle]:
        now = time.monotonic()
        surplus = len(all_idle) + len(self._busy) - _KEPT_WHEN_QUIET
        unneeded = []
        for position, idle in enumerate(all_idle):
            allowed = _SURPLUS_IDLE_SECONDS if position < surplus else _MOST_IDLE_SECONDS
            if now - idle.since > allowed:
                unneeded.append(idle)
        return unneeded
