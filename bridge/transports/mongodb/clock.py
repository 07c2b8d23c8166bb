"""One clock for all users of a database."""

import time
from collections.abc import Callable
from datetime import UTC
from typing import Any

from bridge.transports.rising import RisingTimes

_TRUSTED_FOR_US = 30_000_000


class ServerClock:
    """The server's time in microseconds, so that the clocks of clients need not agree."""

    def __init__(self, client: Callable[[], Any]) -> None:
        self._client = client
        self._offset = 0
        self._ask_at = 0
        self._times = RisingTimes()
        #: How far it may be behind. It is never ahead.
        self.uncertainty = 0

    def now(self) -> int:
        if (asked := _ticks()) >= self._ask_at:
            # The reply to a command has naive times, whatever the client's settings are.
            server_time = self._client().admin.command("hello")["localTime"].replace(tzinfo=UTC)
            theirs = round(server_time.timestamp() * 1e6)
            self._offset, self.uncertainty = theirs - _ticks(), _ticks() - asked + 1000
            self._ask_at = asked + _TRUSTED_FOR_US
        return max(_ticks() + self._offset, self._times.last)

    def unique_now(self) -> int:
        """Later than every earlier answer, which keeps one sender's messages in order."""
        return self._times.next(self.now())


def _ticks() -> int:
    return time.monotonic_ns() // 1000
