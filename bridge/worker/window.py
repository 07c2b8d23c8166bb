"""How many messages a worker holds from one queue."""

import time

from bridge.worker.rate_limit import Rate

#: We fetch ahead for about this many seconds of work, so a slow handler gets no head start.
_HORIZON = 0.1
_MAX_AHEAD = 4096
_MAX_BYTES_AHEAD = 32 * 1024 * 1024
_GROWTH = 8
_BRISK = 200
_PACE_SECONDS = 0.25
_BEARABLE_SECONDS = 2
_HELD_DOWN_SECONDS = 5


class Pace:
    """How fast a buffer is really worked off. On a busy machine, that is slower than its jobs."""

    def __init__(self) -> None:
        self.taken = 0
        self.per_second = 0.0
        self._measured_at = time.monotonic()

    def measure(self) -> None:
        now = time.monotonic()
        if now - self._measured_at >= _PACE_SECONDS:
            self.per_second = self.taken / (now - self._measured_at)
            self.taken, self._measured_at = 0, now

    def soon_clears(self, count: int) -> bool:
        return self.per_second >= _BRISK and count <= self.per_second * _BEARABLE_SECONDS


class Window:
    """What can be worked on at once, plus a reserve that follows the handlers' speed."""

    def __init__(self, concurrency: int, rate: Rate | None) -> None:
        self._concurrency = concurrency
        self._max_ahead = _MAX_AHEAD
        if rate:
            self._max_ahead = min(_MAX_AHEAD, int(rate.limit / rate.seconds * _HORIZON))
        self.message_bytes = 1
        #: Messages that no broker would take a copy of. They must not use up the window.
        self.unparkable = 0
        self.reset(in_hand=0)

    def reset(self, in_hand: int) -> None:
        """More in hand than can run means that a batch is filling, and it keeps its room."""
        if in_hand <= self._concurrency:
            self._batch_sizes: dict[str, int] = {}
            self._base = self._concurrency
        self._ahead, self._held_down_until = 0, 0.0
        self._job_seconds = 0.0

    @property
    def size(self) -> int:
        return self._base + self._ahead + self.unparkable

    def make_room_for_batch(self, handler_name: str, batch_size: int) -> None:
        if handler_name not in self._batch_sizes:
            self._batch_sizes[handler_name] = batch_size
            # One slot more, or a batch that is filling would keep other messages out.
            self._base = self._concurrency * (1 + sum(self._batch_sizes.values()))

    def observe(self, seconds: float) -> None:
        """Note how long a job took."""
        average = self._job_seconds or seconds
        self._job_seconds = average + (seconds - average) / 8

    def hold_down(self, pace: Pace) -> None:
        """The buffer is getting old, so for a while the pace sets the reserve."""
        if time.monotonic() >= self._held_down_until and pace.per_second >= _BRISK:
            self._ahead = min(self._ahead, int(pace.per_second * _PACE_SECONDS))
            self._held_down_until = time.monotonic() + _HELD_DOWN_SECONDS

    def adjust(self) -> None:
        """Resizing costs a new subscription on AMQP, so small differences are left alone."""
        if not self._job_seconds:
            return
        wanted = min(
            self._base * int(_HORIZON / self._job_seconds),
            self._max_ahead,
            _MAX_BYTES_AHEAD // self.message_bytes,
        )
        if wanted >= 2 * self._ahead and time.monotonic() >= self._held_down_until:
            self._ahead = min(wanted, max(self._ahead, 1) * _GROWTH)
        elif wanted <= self._ahead // 4:
            self._ahead = wanted
