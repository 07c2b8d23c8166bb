"""The jobs that wait: for a batch to fill, for their turn on a key, or for a free slot."""

import math
from collections import deque
from collections.abc import Hashable, Sequence

from bridge.handlers.discovery import Handler
from bridge.stamps import SkipHandlersStamp
from bridge.worker.jobs import BatchJob, Job, Task


class Agenda:
    def __init__(self, keeps_order_by_key: bool) -> None:
        self._keeps_order_by_key = keeps_order_by_key
        self.ready: deque[Job] = deque()
        self._filling: dict[Hashable, BatchJob] = {}
        self.next_batch_at = math.inf
        #: For each key, the job that has it now, and then those that wait for it.
        self._turns: dict[Hashable, deque[Job]] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.ready or self._filling or self._turns)

    def add(self, task: Task, handlers: Sequence[Handler], *, alone: bool = False) -> None:
        batched, is_async = [], False
        for handler in handlers:
            is_async |= handler.is_async
            if handler.options.batch_size:
                batched.append(handler)
        if len(batched) < len(handlers) or not handlers:
            envelope = task.envelope
            if batched:
                skipped = frozenset(handler.name for handler in batched)
                envelope = envelope.with_stamps(SkipHandlersStamp(skipped))
            task.open_jobs += 1
            self._line_up(Job(task, envelope, is_async))
        for handler in batched:
            task.open_jobs += 1
            if alone:
                self._line_up(BatchJob(task, handler))
            else:
                self._join_batch(task, handler)

    def close_batches(self, due_by: float = math.inf) -> None:
        if due_by >= self.next_batch_at:
            for name in [name for name, job in self._filling.items() if job.run_at <= due_by]:
                self._close_batch(name)

    def finish(self, job: Job) -> None:
        for key in job.keys if self._turns else ():
            turns = self._turns[key]
            turns.popleft()
            if not turns:
                del self._turns[key]
            elif self._has_all_keys(turns[0]):
                self.ready.append(turns[0])

    def withdraw_waiting(self) -> list[Task]:
        """Give up the messages that wait behind another of their key, and have not run at all."""
        withdrawn = []
        for turns in self._turns.values():
            while len(turns) > 1 and _is_untouched(turns[-1]):
                withdrawn += turns.pop().tasks
        return withdrawn

    def _join_batch(self, task: Task, handler: Handler) -> None:
        name, size = (task.feeder, task.bus, handler.name), handler.options.batch_size or 1
        task.feeder.window.make_room_for_batch(handler.name, size)
        if job := self._filling.get(name):
            job.tasks.append(task)
        else:
            job = self._filling[name] = BatchJob(task, handler)
            self.next_batch_at = min(self.next_batch_at, job.run_at)
            task.feeder.hurry()
        if len(job.tasks) == size:
            self._close_batch(name)

    def _close_batch(self, name: Hashable) -> None:
        self._line_up(self._filling.pop(name))
        self.next_batch_at = min((job.run_at for job in self._filling.values()), default=math.inf)

    def _line_up(self, job: Job) -> None:
        if self._keeps_order_by_key:
            for key in job.keys:
                self._turns.setdefault(key, deque()).append(job)
            if not self._has_all_keys(job):
                return
        self.ready.append(job)

    def _has_all_keys(self, job: Job) -> bool:
        return all(self._turns[key][0] is job for key in job.keys)


def _is_untouched(job: Job) -> bool:
    task = job.tasks[0]
    return type(job) is Job and task.open_jobs == 1 and not task.handled and not task.errors
