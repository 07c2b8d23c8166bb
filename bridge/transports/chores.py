"""Work that a receiver repeats between messages."""

import time
from collections.abc import Callable

_SHORTEST_INTERVAL = 1
_LONGEST_INTERVAL = 30
_SHARE_OF_THE_TIME = 0.02


class Chore:
    """Runs once a second, and less often when it is slow, so that it never burdens a broker."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._due_at = 0.0

    def run_if_due(self) -> None:
        started = time.monotonic()
        if started >= self._due_at:
            self._work()
            finished = time.monotonic()
            interval = (finished - started) / _SHARE_OF_THE_TIME
            self._due_at = finished + min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
