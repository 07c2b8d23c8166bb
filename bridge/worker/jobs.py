"""Units of work. A task is one message in hand, and a job is one trip through the bus."""

import time
from asyncio import CancelledError
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from bridge.bus import MessageBus
from bridge.correlation import cause
from bridge.envelope import Batch, Envelope
from bridge.errors import HandlerFailed
from bridge.handlers.discovery import Handler
from bridge.stamps import HandledStamp, ReceivedStamp, TimeLimitStamp
from bridge.transports.base import Delivery
from bridge.worker.feeder import Feeder


@dataclass(slots=True, eq=False)
class Task:
    feeder: Feeder
    delivery: Delivery
    envelope: Envelope
    bus: MessageBus
    ordering_key: str | None = None
    #: Jobs yet to finish: one for its plain handlers, and one for each batch that it is in.
    open_jobs: int = 0
    seconds: float = 0
    errors: tuple[BaseException, ...] = ()
    #: What the bus returned for its plain handlers.
    result: Envelope | None = None
    #: One for each batch that it succeeded in.
    batches: tuple[HandledStamp, ...] = ()

    @property
    def handled(self) -> list[HandledStamp]:
        return [*(self.result.all(HandledStamp) if self.result else ()), *self.batches]

    @property
    def handler_names(self) -> list[str]:
        """Of those that succeeded."""
        return [stamp.handler_name for stamp in self.handled]


class Job:
    """Runs the plain handlers of one message."""

    __slots__ = ("envelope", "is_async", "seconds", "tasks")

    def __init__(self, task: Task, envelope: Envelope, is_async: bool) -> None:
        self.tasks = [task]
        self.envelope = envelope
        self.is_async = is_async
        self.seconds = 0.0

    @property
    def keys(self) -> set[Hashable]:
        """Jobs that share a key run one at a time, in order."""
        return {task.ordering_key for task in self.tasks if task.ordering_key is not None}

    def run(self) -> None:
        started = time.perf_counter()
        self._handle(self.tasks)
        self.seconds = time.perf_counter() - started

    def _handle(self, tasks: Sequence[Task]) -> None:
        (task,) = tasks
        token = cause.set(self.envelope)
        try:
            task.result = task.bus.run(self.envelope)
        except (Exception, CancelledError) as error:
            task.errors += _causes(error)
            if isinstance(error, HandlerFailed) and error.envelope.message is self.envelope.message:
                task.result = error.envelope
        finally:
            cause.reset(token)


class BatchJob(Job):
    """Runs one batch handler. If it raises, the halves are tried until the culprits are found."""

    __slots__ = ("handler", "run_at")

    def __init__(self, first: Task, handler: Handler) -> None:
        super().__init__(first, first.envelope, handler.is_async)
        self.handler = handler
        self.run_at = time.monotonic() + handler.options.batch_timeout

    @property
    def keys(self) -> set[Hashable]:
        return {(self.handler.name, key) for key in super().keys}

    def _handle(self, tasks: Sequence[Task]) -> None:
        batch = Batch(self.handler.name, [task.envelope for task in tasks])
        stamps = (*self.envelope.all(ReceivedStamp), *self.envelope.all(TimeLimitStamp))
        try:
            tasks[0].bus.run(Envelope(batch, stamps))
        except (Exception, CancelledError) as error:
            causes = _causes(error)
        else:
            handled = HandledStamp(self.handler.name, None)
            for task in tasks:
                task.batches += (handled,)
            return
        if len(tasks) == 1:
            tasks[0].errors += causes
        else:
            self._handle(tasks[: len(tasks) // 2])
            self._handle(tasks[len(tasks) // 2 :])


def _causes(error: BaseException) -> tuple[BaseException, ...]:
    """What handlers raised, also where a handler dispatched to another that raised."""
    if not isinstance(error, HandlerFailed):
        return (error,)
    return tuple(cause for inner in error.errors.values() for cause in _causes(inner))
