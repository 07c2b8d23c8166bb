"""How many messages a worker holds from one queue."""

from bridge.worker.rate_limit import Rate

#: We fetch ahead for about this many seconds of work, so a slow handler gets no head start.
_HORIZON = 0.1
_MAX_AHEAD = 4096
_MAX_BYTES_AHEAD = 32 * 1024 * 1024
_GROWTH = 8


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
        self._ahead = 0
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

    def adjust(self) -> None:
        """Resizing costs a new subscription on AMQP, so small differences are left alone."""
        if not self._job_seconds:
            return
        wanted = min(
            self._base * int(_HORIZON / self._job_seconds),
            self._max_ahead,
            _MAX_BYTES_AHEAD // self.message_bytes,
        )
        if wanted >= 2 * self._ahead:
            self._ahead = min(wanted, max(self._ahead, 1) * _GROWTH)
        elif wanted <= self._ahead // 4:
            self._ahead = wanted
