import time
from collections import deque
from typing import NamedTuple


class Rate(NamedTuple):
    limit: int
    seconds: float


class RateLimiter:
    """Allows `limit` events in any stretch of `seconds`."""

    def __init__(self, rate: Rate) -> None:
        self._rate = rate
        self._recent: deque[float] = deque(maxlen=rate.limit)

    def seconds_to_wait(self) -> float:
        if len(self._recent) < self._rate.limit:
            return 0
        return max(self._recent[0] + self._rate.seconds - time.monotonic(), 0)

    def record(self) -> None:
        self._recent.append(time.monotonic())
