"""What one run of a worker is asked to do."""

from pathlib import Path

from pydantic import Field, PositiveInt

from bridge.validation import ByteSize, Duration, OneOrMany, Section


class WorkerSettings(Section):
    #: Stop after this many messages, failed ones included.
    limit: PositiveInt | None = None
    until_empty: bool = False
    #: Whether `until_empty` waits for the retries that this worker scheduled.
    awaits_retries: bool = True
    #: If false, each async handler gets a loop of its own, and sync ones stay in this thread.
    shares_event_loop: bool = True
    #: Run the handlers on what is queued now, and then stop. Nothing is consumed or copied.
    no_ack: bool = False
    concurrency: PositiveInt = 1
    #: Consume only these queues of the transports.
    queues: OneOrMany[str] = Field(default_factory=list)
    #: Handle everything on this bus.
    bus: str | None = None
    time_limit: Duration | None = None
    #: Resident memory: bytes, or a size such as "256M".
    memory_limit: ByteSize | None = None
    failure_limit: PositiveInt | None = None
    #: For handlers that set no `timeout`.
    handler_timeout: Duration | None = None
    #: Where to keep the files `alive` and `ready`.
    health_dir: Path | None = None
