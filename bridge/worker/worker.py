"""The worker's loop. One thread decides what runs when; feeders and couriers do the I/O."""

import logging
import math
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from bridge.errors import BridgeError, NoHandlerForMessage, UnknownMessage
from bridge.headers import OUTBOX_TARGET
from bridge.stamps import TimeLimitStamp
from bridge.transports.base import Delivery
from bridge.worker.agenda import Agenda
from bridge.worker.events import Events, Listener, MessageReceived, WorkerStarted, WorkerStopped
from bridge.worker.feeder import Demand, Feeder, is_suspect
from bridge.worker.intake import Application, Intake
from bridge.worker.limits import limit_listeners
from bridge.worker.monitor import Monitor
from bridge.worker.runners import LoopRunner, Runner
from bridge.worker.selector import Selector
from bridge.worker.settings import WorkerSettings
from bridge.worker.settler import Settler
from bridge.worker.signals import stopping_on_signals
from bridge.worker.source import Source

logger = logging.getLogger(__name__)

MAX_CRASHES = 5
#: The `stop_reason` of a worker that has finished all there was.
EMPTY = "the queues are empty"
_LONGEST_WAIT = 1.0
_RELAY_SECONDS = 1e-5


class WorkerCrashes(BridgeError):
    """The error of a message that was parked for killing workers."""


class Worker:
    def __init__(
        self,
        application: Application,
        queues: Sequence[tuple[Source, str]],
        settings: WorkerSettings,
        listeners: Iterable[tuple[type, Listener]],
        runtime_dir: Path,
        beside: AbstractContextManager[None],
    ) -> None:
        """`beside` is entered before the first message, and left after the last."""
        self._beside = beside
        self._settings = settings
        handlers = [handler for bus in application.handlers.values() for handler in bus.all]
        has_async = settings.shares_event_loop and any(handler.is_async for handler in handlers)
        self._runner = (LoopRunner if has_async else Runner)(settings.concurrency)
        self._demand = Demand(settings, self._runner.wake, settings.limit or math.inf)
        self._feeders = [
            Feeder(source, queue, self._demand, outranks_others=source is not queues[-1][0])
            for source, queue in queues
        ]
        self._selector = Selector(self._feeders)
        self._events = Events(self, [*listeners, *limit_listeners(settings)])
        self._announces_arrivals = self._events.has_listeners(MessageReceived)
        self._monitor = Monitor(settings, runtime_dir, self._feeders, self._wind_down)
        time_limit = TimeLimitStamp(settings.handler_timeout, self._monitor.guard)
        self._intake = Intake(application, settings, time_limit)
        self._agenda = Agenda(keeps_order_by_key=settings.concurrency > 1)
        self._settler = Settler(application.sources, self._demand, self._events)
        self._running = 0
        self.stop_reason: str | None = None

    def run(self) -> int:
        """Consume until stopped. Returns how many messages were handled."""
        for feeder in self._feeders:
            source = feeder.source
            logger.info(
                "Consuming %s: %s at %s", source.name, feeder.queue, source.transport.address
            )
        with stopping_on_signals(self._wind_down), self._beside, ExitStack() as cleanup:
            self._monitor.start()
            cleanup.callback(self._monitor.close)
            for feeder in self._feeders:
                feeder.start()
                cleanup.callback(feeder.close)
            cleanup.callback(self.stop)
            cleanup.callback(self._settler.close)
            self._runner.host(self._work)
        settler = self._settler
        logger.info(
            "Stopped, as %s: %d handled, %d retried, %d parked.",
            *(self.stop_reason, settler.handled, settler.retried, settler.parked),
        )
        self._events.emit(WorkerStopped, self.stop_reason)
        return settler.handled

    def stop(self, reason: str = "stop() was called", *, drain: bool = False) -> None:
        """Finish what has started, and give back the rest. Safe in any thread or signal handler."""
        self.stop_reason = self.stop_reason or reason
        for feeder in self._feeders:
            feeder.stop_fetching(drain=drain)
        self._runner.wake()

    def _wind_down(self, reason: str) -> None:
        if self.stop_reason is None:
            self.stop(reason, drain=True)

    def _work(self) -> None:
        names = dict.fromkeys(feeder.source.name for feeder in self._feeders)
        self._events.emit(WorkerStarted, tuple(names))
        while True:
            self._start_ready_jobs()
            if self._running < self._settings.concurrency and self._admit_next():
                continue
            if self.stop_reason and self._demand.remaining:
                for task in self._agenda.withdraw_waiting():
                    self.stop()  # Draining on would let a later message of its key overtake it.
                    task.feeder.release(task.delivery)
            is_dry = self._is_dry()
            if is_dry:
                self._agenda.close_batches()
                if not self._running and self._agenda.is_empty and self._is_done():
                    return
            if not self._agenda.ready or self._running == self._settings.concurrency:
                self._wait()

    def _start_ready_jobs(self) -> None:
        agenda = self._agenda
        if agenda.next_batch_at < math.inf:
            agenda.close_batches(due_by=time.monotonic())
        if self._running:
            self._reap()
        while agenda.ready and self._running < self._settings.concurrency:
            self._running += 1
            self._runner.start(agenda.ready.popleft())
            self._reap()

    def _reap(self) -> None:
        finished = self._runner.finished
        while finished:
            job = finished.popleft()
            self._running -= 1
            self._agenda.finish(job)
            job.tasks[0].feeder.window.observe(job.seconds)
            for task in job.tasks:
                task.open_jobs -= 1
                task.seconds += job.seconds
                if not task.open_jobs:
                    self._settler.finish(task)

    def _wait(self) -> None:
        for fault in (self._runner.fault, *(feeder.fault for feeder in self._feeders)):
            if fault:
                raise fault
        until_batch = max(self._agenda.next_batch_at - time.monotonic(), 0)
        self._runner.wait(min(_LONGEST_WAIT, until_batch, *self._selector.seconds_to_wait()))

    def _is_dry(self) -> bool:
        """Whether no further message will be taken, so that a partial batch need not wait."""
        if any(feeder.has_buffered for feeder in self._feeders):
            return False
        if self.stop_reason:
            return True
        return self._demand.until_empty and all(feeder.empty_at for feeder in self._feeders)

    def _is_done(self) -> bool:
        if self.stop_reason is None:
            quiet_from = self._settler.quiet_from
            looks = [feeder.empty_at for feeder in self._feeders]
            if quiet_from is not None and all(look and look > quiet_from for look in looks):
                self.stop(EMPTY)
        return self.stop_reason is not None

    def _admit_next(self) -> bool:
        # Counted before it leaves the buffer, so that no feeder fetches past the limit.
        self._demand.remaining -= 1
        taken = self._selector.take()
        if taken is None:
            self._demand.remaining += 1
            return False
        feeder, delivery = taken
        if not self._demand.remaining:
            self.stop("the message limit was reached")
        self._settler.note_arrival(delivery)
        if feeder.source.is_outbox and OUTBOX_TARGET in delivery.headers:
            feeder.window.observe(_RELAY_SECONDS)
            feeder.will_not_run(delivery)
            self._settler.relay(feeder, delivery)
        elif is_suspect(delivery):
            self._admit_suspect(feeder, delivery)
        else:
            self._admit(feeder, delivery)
        return True

    def _admit(self, feeder: Feeder, delivery: Delivery, *, alone: bool = False) -> None:
        try:
            task, handlers = self._intake.read(feeder, delivery)
        except Exception as error:
            is_unknown = isinstance(error, UnknownMessage | NoHandlerForMessage)
            if is_unknown and feeder.source.ignores_unknown:
                feeder.window.observe(_RELAY_SECONDS)
                feeder.ack(delivery)
            else:
                self._settler.park(feeder, delivery, error)
            return
        if self._announces_arrivals:
            self._events.emit(MessageReceived, feeder.source.name, task.envelope)
        self._agenda.add(task, handlers, alone=alone)

    def _admit_suspect(self, feeder: Feeder, delivery: Delivery) -> None:
        """Its count is raised before it runs alone, so that the next crash is known to be its."""
        if delivery.crashes + 1 >= MAX_CRASHES:
            problem = f"Its worker died or lost its claim {MAX_CRASHES} times while it ran."
            feeder.will_not_run(delivery)
            self._settler.park(feeder, delivery, WorkerCrashes(problem))
            return
        # Where a release looks like a crash, one redelivery is too little to stop all else for.
        alone = bool(delivery.crashes) or not feeder.flags_releases
        if alone:
            self._finish_all_jobs()
            self._settle_all_jobs()
        if alone and self.stop_reason and self._demand.remaining:
            self.stop()
            feeder.release(delivery)
        elif successor := self._await(feeder.record_crash(delivery)):
            self._admit(feeder, successor, alone=alone)
            if alone:
                self._finish_all_jobs()

    def _finish_all_jobs(self) -> None:
        self._agenda.close_batches()
        self._start_ready_jobs()
        while self._running:
            self._wait()
            self._start_ready_jobs()

    def _settle_all_jobs(self) -> None:
        """Until their copies and acks are through, a crash would be blamed on them as well."""
        while self._settler.quiet_from is None and not self._demand.stuck_at:
            self._wait()
        for feeder in self._feeders:
            self._await(feeder.flush())

    def _await(self, future: Future[Delivery | None]) -> Delivery | None:
        future.add_done_callback(lambda _: self._runner.wake())
        while not future.done():
            self._wait()
            self._start_ready_jobs()
        return future.result()
