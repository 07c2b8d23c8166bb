"""Whether a failed message is tried again, and when."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from bridge.envelope import Envelope
from bridge.errors import Postponed, RecoverableError, UnrecoverableError
from bridge.stamps import MAX_DELAY_MS, RedeliveryStamp
from bridge.text import MILLISECOND, AnyDuration, duration_in

#: Where even a `RecoverableError` ends.
MAX_RECOVERABLE_RETRIES = 100

_LONGEST_EXTRA_WAIT_MS = 3_600_000
_LONGEST_POSTPONEMENT_MS = 10_000


class RetryStrategy(Protocol):
    """The envelope's `RedeliveryStamp`, if it has one, counts the retries so far."""

    def is_retryable(self, envelope: Envelope, error: BaseException) -> bool: ...

    def get_waiting_time(self, envelope: Envelope, error: BaseException) -> AnyDuration:
        """Milliseconds, a timedelta, or text such as "90s"."""


@dataclass(frozen=True)
class MultiplierRetryStrategy:
    max_retries: int = 3
    delay: float = 1000
    multiplier: float = 2
    max_delay: float = 0
    jitter: float = 0.1

    def is_retryable(self, envelope: Envelope, error: BaseException) -> bool:
        return retries_of(envelope) < self.max_retries

    def get_waiting_time(self, envelope: Envelope, error: BaseException) -> float:
        retries = retries_of(envelope)
        wait = self._after(retries)
        if retries > self.max_retries:
            # Only a RecoverableError gets here, and doubling on would soon mean months.
            wait = min(wait, max(self._after(self.max_retries), _LONGEST_EXTRA_WAIT_MS))
        wait *= 1 + random.uniform(-self.jitter, self.jitter)
        return min(wait, self.max_delay or wait)

    def _after(self, retries: int) -> float:
        try:
            return min(self.delay * float(self.multiplier) ** retries, MAX_DELAY_MS)
        except OverflowError:
            return MAX_DELAY_MS if self.delay else 0


def retries_of(envelope: Envelope) -> int:
    stamp = envelope.last(RedeliveryStamp)
    return stamp.retry_count if stamp else 0


def next_delay(
    strategy: RetryStrategy, envelope: Envelope, errors: Sequence[BaseException]
) -> int | None:
    """Milliseconds until the next attempt, or None if the message is to be parked."""
    if all(isinstance(error, Postponed) for error in errors):
        return min(250 << min(retries_of(envelope), 10), _LONGEST_POSTPONEMENT_MS)
    hopeful = [error for error in errors if not isinstance(error, UnrecoverableError)]
    recoverable = [error for error in hopeful if isinstance(error, RecoverableError)]
    insists = recoverable and retries_of(envelope) < MAX_RECOVERABLE_RETRIES
    if not hopeful or not (insists or strategy.is_retryable(envelope, hopeful[0])):
        return None
    asked = [error.retry_after * 1000 for error in recoverable if error.retry_after is not None]
    wait = max(asked) if asked else strategy.get_waiting_time(envelope, hopeful[0])
    return math.ceil(min(max(duration_in(MILLISECOND, wait), 0), MAX_DELAY_MS))
