"""Which queue the next message comes from."""

from collections import deque
from collections.abc import Sequence
from itertools import groupby

from bridge.transports.base import Delivery
from bridge.worker.feeder import Feeder
from bridge.worker.rate_limit import RateLimiter


class Selector:
    """Earlier transports come first. The queues of one transport take turns."""

    def __init__(self, feeders: Sequence[Feeder]) -> None:
        self._ranks = [
            (deque(members), RateLimiter(source.rate) if source.rate else None)
            for source, members in groupby(feeders, key=lambda feeder: feeder.source)
        ]

    def take(self) -> tuple[Feeder, Delivery] | None:
        for feeders, limiter in self._ranks:
            if limiter and limiter.seconds_to_wait():
                continue
            for position, feeder in enumerate(feeders, 1):
                if delivery := feeder.take():
                    feeders.rotate(-position)
                    if limiter:
                        limiter.record()
                    return feeder, delivery
            # An empty buffer is not an empty queue: more may be on its way.
            if any(feeder.may_bring_more for feeder in feeders):
                break
        return None

    def seconds_to_wait(self) -> list[float]:
        """Until each transport that is at its rate limit may go on."""
        waits = [limiter.seconds_to_wait() for _, limiter in self._ranks if limiter]
        return [wait for wait in waits if wait]
