"""Keeps a fork apart from the opening of connections."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from bridge.forking import at_fork

#: An opening that takes longer is waiting for its server, and holds no lock meanwhile.
FORK_WAIT_SECONDS = 5.0


class _Gate:
    """OpenSSL takes process-wide locks to set TLS up, and in a child nobody would release them."""

    def __init__(self) -> None:
        self._start_empty()
        at_fork("before", self._shut)
        at_fork("after_in_parent", self._reopen)
        at_fork("after_in_child", self._start_empty)

    def _start_empty(self) -> None:
        self._changed = threading.Condition()
        #: The thread of each opening. An event loop can have several.
        self._openings: dict[object, int] = {}
        self._forking_threads: set[int] = set()

    @contextmanager
    def between_forks(self) -> Iterator[None]:
        opening, thread = object(), threading.get_ident()
        with self._changed:
            # A fork waits for the openings of an event loop, so that loop must keep running.
            if thread not in self._openings.values():
                self._changed.wait_for(lambda: not self._forking_threads, 2 * FORK_WAIT_SECONDS)
            self._openings[opening] = thread
        try:
            yield
        finally:
            with self._changed:
                self._openings.pop(opening, None)
                self._changed.notify_all()

    def _shut(self) -> None:
        with self._changed:
            self._forking_threads.add(threading.get_ident())
            self._changed.wait_for(
                lambda: self._forking_threads.issuperset(self._openings.values()), FORK_WAIT_SECONDS
            )

    def _reopen(self) -> None:
        with self._changed:
            self._forking_threads.discard(threading.get_ident())
            self._changed.notify_all()


between_forks = _Gate().between_forks
