"""What follows handling: the acknowledgement, after any retry, failure or relayed copy."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial

from bridge import headers as names
from bridge.correlation import log_fields
from bridge.errors import MessageRejected, UnknownMessage
from bridge.routing.copies import parked_copy, retry_copy
from bridge.routing.courier import Courier, Parcel
from bridge.routing.sender import Sender
from bridge.serializer.formats import name_on_wire
from bridge.text import describe, printable, shorten
from bridge.transports.base import Delivery, Packet
from bridge.worker.backoff import Backoff
from bridge.worker.events import Events, MessageFailed, MessageHandled
from bridge.worker.feeder import Demand, Feeder
from bridge.worker.jobs import Task
from bridge.worker.retry import next_delay, retries_of
from bridge.worker.source import Source

logger = logging.getLogger(__name__)

# A broker may be this late with a retry: some count in whole seconds.
_RETRY_SLACK = 2.5


class Settler:
    def __init__(self, sources: Mapping[str, Source], demand: Demand, events: Events) -> None:
        self._sources = sources
        self._demand = demand
        self._events = events
        self._logs_successes = logger.isEnabledFor(logging.DEBUG)
        self._announces_successes = events.has_listeners(MessageHandled)
        self._couriers = {
            source.sender: Courier(source.sender.deliver, partial(self._outlast, source, Backoff()))
            for source in sources.values()
        }
        self._unconfirmed: set[Packet] = set()
        self._awaited_retries: dict[object, float] = {}
        self._settled_at = 0.0
        self._closing = threading.Event()
        self.handled = self.retried = self.parked = 0

    @property
    def quiet_from(self) -> float | None:
        """From when an empty queue means that all is done. None while a copy is on its way."""
        if self._unconfirmed:
            return None
        return max([self._settled_at, *list(self._awaited_retries.values())])

    def note_arrival(self, delivery: Delivery) -> None:
        if self._awaited_retries:
            self._awaited_retries.pop(str(delivery.headers.get(names.RETRY_ID)), None)

    def finish(self, task: Task) -> None:
        self._settled_at = time.monotonic()
        if task.errors:
            self._fail(task)
            return
        self.handled += 1
        task.feeder.ack(task.delivery)
        if self._logs_successes:
            name = task.envelope.message.message_name
            logger.debug("Handled %s.", name, extra=log_fields(name, task.delivery.headers))
        if self._announces_successes:
            envelope = task.envelope.with_stamps(*task.handled)
            self._events.emit(MessageHandled, task.feeder.source.name, envelope, task.seconds)

    def park(
        self, feeder: Feeder, delivery: Delivery, error: BaseException, task: Task | None = None
    ) -> None:
        envelope, seconds = (task.envelope, task.seconds) if task else (None, 0)
        self._events.emit(MessageFailed, feeder.source.name, envelope, error, False, seconds)
        if self._demand.settings.no_ack:
            logger.error("%s failed, and is left as it was", _title(delivery), exc_info=error)
            feeder.ack(delivery)
        else:
            self._send_parked(feeder, delivery, error, task.handler_names if task else ())

    def relay(self, feeder: Feeder, delivery: Delivery) -> None:
        headers = dict(delivery.headers)
        target = self._sources.get(str(headers.pop(names.OUTBOX_TARGET)))
        if target is None:
            name = printable(str(delivery.headers[names.OUTBOX_TARGET]))
            self.park(feeder, delivery, UnknownMessage(f"There is no transport '{name}'."))
            return
        if self._demand.settings.no_ack:
            logger.info("%s would be relayed to %s.", _title(delivery), target.name)
            feeder.ack(delivery)
            return
        self.handled += 1
        rejected = partial(self._send_parked, feeder, delivery)
        self._send(feeder, delivery, target.sender, Packet(delivery.body, headers), rejected)

    def close(self) -> None:
        """Give each copy one last try. Where that fails, its original goes back to the queue."""
        self._closing.set()
        while self._unconfirmed:
            for courier in self._couriers.values():
                courier.close()

    def _fail(self, task: Task) -> None:
        feeder, delivery, error = task.feeder, task.delivery, task.errors[0]
        handled = task.handler_names
        try:
            delay = next_delay(feeder.source.retry_strategy, task.envelope, task.errors)
        except Exception:
            logger.exception("The retry strategy of %s raised", feeder.source.name)
            delay = None
        if delay is None or self._demand.settings.no_ack:
            self.park(feeder, delivery, error, task)
            return
        self.retried += 1
        logger.warning(
            "%s failed, retry %d in %.1f s: %s",
            *(_title(delivery), retries_of(task.envelope) + 1, delay / 1000, describe(error)),
            extra=_log_fields(delivery),
        )
        self._events.emit(
            MessageFailed, feeder.source.name, task.envelope, error, True, task.seconds
        )
        copy = retry_copy(delivery, error, handled, delay)
        if self._demand.until_empty and self._demand.settings.awaits_retries:
            self._awaited_retries[copy.headers[names.RETRY_ID]] = _latest_arrival(copy)

        def park_instead(_: Exception) -> None:
            self._send_parked(feeder, delivery, error, handled)

        self._send(feeder, delivery, feeder.source.sender, copy, park_instead)

    def _send_parked(
        self,
        feeder: Feeder,
        delivery: Delivery,
        error: BaseException,
        handled: Collection[str] = (),
    ) -> None:
        self.parked += 1
        places = feeder.source.parking_places(delivery.queue)

        def try_next_place(rejection: Exception | None = None) -> None:
            if not places:
                # Released, it would come straight back. So it stays claimed until we stop.
                logger.error("%s cannot be parked: %s", _title(delivery), rejection)
                feeder.window.unparkable += 1
                return
            sender, queue = places.pop(0)
            copy = parked_copy(delivery, error, feeder.source.name, queue, handled)
            logger.error(
                "Parking %s in %s as %s: %s",
                *(_title(delivery), queue, copy.headers[names.FAILURE_ID], describe(error)),
                extra=_log_fields(delivery),
            )
            self._send(feeder, delivery, sender, copy, try_next_place)

        try_next_place()

    def _send(
        self,
        feeder: Feeder,
        original: Delivery,
        sender: Sender,
        copy: Packet,
        on_rejection: Callable[[Exception], None],
    ) -> None:
        def settle(error: Exception | None) -> None:
            if error is None:
                # The delay counts from the confirmation, which a first send can be slow to get.
                if (retry_id := str(copy.headers.get(names.RETRY_ID))) in self._awaited_retries:
                    self._awaited_retries[retry_id] = _latest_arrival(copy)
                feeder.ack(original)
            elif isinstance(error, MessageRejected):
                on_rejection(error)
            else:
                feeder.release(original)

        def report(error: Exception | None) -> None:
            self._demand.stuck_at.discard(sender.name)
            try:
                settle(error)
            finally:
                self._settled_at = time.monotonic()
                self._unconfirmed.discard(copy)
                if not self._unconfirmed:
                    self._demand.wake_worker()

        self._unconfirmed.add(copy)
        self._couriers[sender].submit(Parcel(copy, report))

    def _outlast(self, destination: Source, backoff: Backoff, error: Exception) -> bool:
        if self._closing.is_set():
            return False
        if destination.name not in self._demand.stuck_at:
            backoff.reset()
        self._demand.stuck_at.add(destination.name)
        self._demand.wake_worker()
        pause = backoff.next()
        logger.warning(
            "Cannot send to %s, next try in %.1f s: %s", destination.name, pause, describe(error)
        )
        return not self._closing.wait(pause)


def _latest_arrival(retry: Packet) -> float:
    return time.monotonic() + retry.delay / 1000 + _RETRY_SLACK


def _log_fields(delivery: Delivery) -> dict[str, str]:
    return log_fields(_title(delivery), delivery.headers)


def _title(delivery: Delivery) -> str:
    return printable(shorten(name_on_wire(delivery.body, delivery.headers) or "a message", 200))
