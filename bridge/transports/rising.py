"""Keeps one sender's messages in order on brokers that sort them by time."""

import threading

from bridge.forking import at_fork


class RisingTimes:
    def __init__(self) -> None:
        self.last = 0
        self._renew_lock()
        # Another thread may hold the lock at a fork, and would never release the child's copy.
        at_fork("after_in_child", self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def next(self, now: int) -> int:
        """`now`, or just enough more to be later than every earlier answer."""
        with self._lock:
            self.last = max(now, self.last + 1)
            return self.last
