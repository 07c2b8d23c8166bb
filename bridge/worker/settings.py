"""What one run of a worker is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bridge.errors import ConfigError
from bridge.validation import parse_bytes


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    #: Stop after this many messages, failed ones included.
    limit: int | None = None
    until_empty: bool = False
    #: Whether `until_empty` waits for the retries that this worker scheduled.
    awaits_retries: bool = True
    #: Run the handlers on what is queued now, and then stop. Nothing is consumed or copied.
    no_ack: bool = False
    concurrency: int = 1
    #: Consume only these queues of the transports.
    queues: Sequence[str] = ()
    #: Handle everything on this bus.
    bus: str | None = None
    #: Seconds.
    time_limit: float | None = None
    #: Resident memory: bytes, or a size such as "256M".
    memory_limit: Any = None
    failure_limit: int | None = None
    #: Seconds, for handlers that set no `timeout`.
    handler_timeout: float | None = None
    #: Where to keep the files `alive` and `ready`.
    health_dir: Path | None = None

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "memory_limit", parse_bytes(self.memory_limit))
        except ValueError as error:
            raise ConfigError(
                f"The memory limit cannot be {self.memory_limit!r}: {error}."
            ) from None
        limits = ("limit", "time_limit", "memory_limit", "failure_limit", "handler_timeout")
        for name in ("concurrency", *limits):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ConfigError(f"The {name.replace('_', ' ')} must be above 0, not {value!r}.")
