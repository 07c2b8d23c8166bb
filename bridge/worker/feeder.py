"""The I/O thread of one queue: it fetches, acknowledges and renews while handlers run."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from bridge.errors import TransportError, TransportMisconfigured
from bridge.headers import CRASHES
from bridge.transports.base import Delivery, Receiver
from bridge.worker.backoff import Backoff
from bridge.worker.bell import Bell
from bridge.worker.rehearsal import LookingReceiver
from bridge.worker.settings import WorkerSettings
from bridge.worker.source import Source
from bridge.worker.window import Pace, Window

logger = logging.getLogger(__name__)

#: A message that has waited this long in the buffer goes back, for other workers to take.
_STALE_SECONDS = 0.5
#: The longest that a finished message waits for its acknowledgement.
_BUSY_TICK = 0.05
_IDLE_TICK = 0.25
_PUSH_LULL = 0.01
_ROOM_FOR_STUCK_COPIES = 100


@dataclass
class Demand:
    """What the worker and all of its feeders share."""

    settings: WorkerSettings
    wake_worker: Callable[[], None]
    #: How many more messages the worker will start.
    remaining: float
    #: The transports to which copies cannot be sent, so that their originals are piling up.
    stuck_at: set[str] = field(default_factory=set)

    @property
    def until_empty(self) -> bool:
        return self.settings.until_empty or self.settings.no_ack


class Feeder:
    """The worker calls the public methods. Only the feeder's own thread touches the receiver."""

    def __init__(self, source: Source, queue: str, demand: Demand, outranks_others: bool) -> None:
        self.source = source
        self.queue = queue
        self.window = Window(demand.settings.concurrency, source.rate)
        #: When the last look began that found the queue empty. None if it may hold messages.
        self.empty_at: float | None = None
        self.is_connected = False
        self.is_down = False
        #: What ended the thread before its time.
        self.fault: BaseException | None = None
        self._demand = demand
        self._must_know_if_empty = outranks_others or demand.until_empty
        self._receiver: Receiver = (
            LookingReceiver(source.transport, queue)
            if demand.settings.no_ack
            else source.transport.receiver(queue)
        )
        self.flags_releases = self._receiver.flags_releases

        self._buffer: deque[Delivery] = deque()
        self._acks: deque[Delivery] = deque()
        self._releases: deque[Delivery] = deque()
        self._requests: deque[tuple[Delivery | None, Future[Delivery | None]]] = deque()
        #: Everything claimed and not yet settled, with the time when it came.
        self._held: dict[Delivery, float] = {}
        self._suspects: set[Delivery] = set()
        self._pushed_window = 0
        self._is_probing = False
        self._is_paused = False
        self._is_stopping = False
        self._is_draining = False
        self._is_closing = False
        self._renew_at = 0.0
        self._pace = Pace()
        self._backoff = Backoff()
        self._bell = Bell()
        self._thread = threading.Thread(target=self._run, name=f"feeder-{queue}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def take(self) -> Delivery | None:
        if self._is_stopping and not self._is_draining:
            return None
        try:
            delivery = self._buffer.popleft()
        except IndexError:
            if self._is_paused:
                self._is_paused = False
                self._bell.ring()
            return None
        self._pace.taken += 1
        return delivery

    @property
    def has_buffered(self) -> bool:
        return bool(self._buffer) and (self._is_draining or not self._is_stopping)

    def ack(self, delivery: Delivery) -> None:
        self._acks.append(delivery)
        # With plenty in the buffer, the next tick is soon enough, and sends more at once.
        if len(self._buffer) * 2 <= self.window.size:
            self._bell.ring()

    def release(self, delivery: Delivery) -> None:
        self._releases.append(delivery)
        self._bell.ring()

    def record_crash(self, delivery: Delivery) -> "Future[Delivery | None]":
        return self._request(delivery)

    def flush(self) -> "Future[Delivery | None]":
        """Done once the acknowledgements so far are sent, or cannot be."""
        if self._held and not self.is_down:
            return self._request(None)
        nothing_owed: Future[Delivery | None] = Future()
        nothing_owed.set_result(None)
        return nothing_owed

    def will_not_run(self, delivery: Delivery) -> None:
        self._suspects.discard(delivery)

    @property
    def may_bring_more(self) -> bool:
        """Whether transports of lower priority should wait for it."""
        return self.empty_at is None and not self.is_down and not self._demand.stuck_at

    def _request(self, suspect: Delivery | None) -> "Future[Delivery | None]":
        answer: Future[Delivery | None] = Future()
        self._requests.append((suspect, answer))
        self._bell.ring()
        return answer

    def hurry(self) -> None:
        self._bell.ring()

    def stop_fetching(self, *, drain: bool) -> None:
        """Where a release looks like a crash, `drain` lets the worker finish a fresh buffer."""
        self._is_draining = drain and self.flags_releases
        self._is_stopping = True
        self._bell.ring()

    def close(self, timeout: float | None = None) -> None:
        """Send the last acknowledgements, give back the buffer, and disconnect."""
        self.stop_fetching(drain=False)
        self._is_closing = True
        self._bell.ring()
        self._thread.join(timeout)

    def _run(self) -> None:
        try:
            is_last_turn = False
            while not is_last_turn:
                is_last_turn = self._is_closing
                try:
                    self._turn()
                except TransportError as error:
                    self._recover(error)
        except BaseException as error:
            self.fault = error
        finally:
            self._receiver.close()
            self._demand.wake_worker()

    def _turn(self) -> None:
        # An acknowledgement makes a broker push, so the window must be right before it.
        self._resize()
        self._settle()
        self._renew_if_due()
        room = self._room()
        if not (self._is_stopping and self.is_down):
            self._fetch(room)
        self._give_back_stale()
        if not room and not self._is_closing:
            self._bell.wait(_BUSY_TICK if self._held else _IDLE_TICK)

    @property
    def _size(self) -> int:
        return self.window.size + _ROOM_FOR_STUCK_COPIES * bool(self._demand.stuck_at)

    @property
    def _wanted(self) -> float:
        if self._is_paused or self._is_stopping:
            return 0
        return -len(self._buffer) + self._demand.remaining

    def _resize(self) -> None:
        self.window.adjust()
        size = self._size
        in_hand = len(self._held) - len(self._acks)
        # A new subscription brings a whole window, on top of what is in hand.
        is_overfull = size != self._pushed_window and in_hand >= size
        pushed = 0 if self._is_probing or is_overfull or self._wanted < size else size
        if pushed != self._pushed_window:
            self._pushed_window = pushed
            self._receiver.set_window(pushed)

    def _room(self) -> int:
        if self._suspects:
            # The worker is about to wait for us, so we must not wait for the broker.
            return 0
        return int(max(min(self._size - len(self._held), self._wanted), 0))

    def _settle(self) -> None:
        reports = len(self._requests)
        self._flush(self._acks, self._receiver.ack)
        self._flush(self._releases, self._receiver.release)
        for _ in range(reports):
            delivery, recorded = self._requests[0]
            successor = delivery and self._receiver.record_crash(delivery)
            self._requests.popleft()
            self._forget([delivery] if delivery else [])
            if successor:
                self._held[successor] = time.monotonic()
            recorded.set_result(successor)

    def _flush(self, pending: deque[Delivery], send: Callable[[list[Delivery]], None]) -> None:
        if deliveries := [pending.popleft() for _ in range(len(pending))]:
            try:
                send(deliveries)
            except TransportError:
                pending.extend(deliveries)
                raise
            self._forget(deliveries)

    def _forget(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            self._held.pop(delivery, None)
        if self._suspects:
            self._suspects.difference_update(deliveries)

    def _renew_if_due(self) -> None:
        now = time.monotonic()
        if now < self._renew_at:
            return
        lost = self._receiver.renew(list(self._held)) if self._held else []
        self._renew_at = now + self._receiver.renew_interval
        if lost:
            logger.warning(
                "Lost the claim on %d messages of %s. They are delivered again.",
                *(len(lost), self.queue),
            )
            self._forget(lost)
            for delivery in lost:
                with suppress(ValueError, IndexError, RuntimeError):
                    self._buffer.remove(delivery)

    def _fetch(self, room: int) -> None:
        is_certain = not (self._receiver.pushes and self._pushed_window)
        is_unsure = self._must_know_if_empty and self.empty_at is None
        if is_unsure:
            timeout = 0 if is_certain else _PUSH_LULL
        else:
            timeout = _BUSY_TICK if self._held or self._demand.until_empty else _IDLE_TICK
        started = time.monotonic()
        deliveries = self._receiver.receive(room, timeout)
        if room and not self.is_connected:
            self._note_connected()
        if deliveries:
            self._accept(deliveries)
        elif room and self._must_know_if_empty:
            # Silence proves nothing while the broker pushes, so we stop it and ask.
            self._is_probing = self._demand.until_empty or (is_unsure and not is_certain)
            if is_certain:
                self.empty_at = started
                self._demand.wake_worker()

    def _accept(self, deliveries: list[Delivery]) -> None:
        self.empty_at, self._is_probing = None, False
        self._held |= dict.fromkeys(deliveries, time.monotonic())
        self._suspects.update(filter(is_suspect, deliveries))
        self.window.message_bytes = 1 + sum(len(d.body) for d in deliveries) // len(deliveries)
        self._buffer += deliveries
        self._demand.wake_worker()

    def _give_back_stale(self) -> None:
        self._pace.measure()
        try:
            waited = time.monotonic() - self._held[self._buffer[0]]
        except (IndexError, KeyError):
            return
        if waited > _STALE_SECONDS / 2:
            self.window.hold_down(self._pace)
        # On AMQP, what goes back returns as a suspect, and that costs more than a short wait.
        is_moving = waited < _STALE_SECONDS or self._pace.soon_clears(len(self._buffer))
        if is_moving and self.has_buffered:
            return
        if self._suspects and not self._is_stopping and not self.flags_releases:
            return  # A release would clear their name.
        self._is_paused, self.empty_at = True, None
        self.window.reset(in_hand=len(self._held) - len(self._buffer) - len(self._acks))
        self._resize()
        self._releases += self._receiver.receive(0, 0)
        with suppress(IndexError):
            while True:
                self._releases.appendleft(self._buffer.pop())
        self._flush(self._releases, self._receiver.release)
        self._demand.wake_worker()

    def _note_connected(self) -> None:
        if self.is_down:
            logger.info("%s is reachable again.", self.source.name)
        self.is_connected, self.is_down = True, False
        self._backoff.reset()

    def _recover(self, error: TransportError) -> None:
        never_worked = not self.is_connected and not self.is_down
        if never_worked and (self._demand.until_empty or isinstance(error, TransportMisconfigured)):
            raise error
        self.is_connected, self.is_down = False, True
        self.empty_at, self._renew_at = None, 0
        # The worker goes on without them. The broker delivers them again, still as suspects.
        while self._requests:
            delivery, recorded = self._requests.popleft()
            self._forget([delivery] if delivery else [])
            recorded.set_result(None)
        self._demand.wake_worker()
        if self._is_closing:
            logger.warning("%s is unreachable as we stop: %s", self.source.name, error)
            return
        pause = self._backoff.next()
        logger.warning("%s is unreachable, next try in %.1f s: %s", self.source.name, pause, error)
        resume_at = time.monotonic() + pause
        while (left := resume_at - time.monotonic()) > 0 and not self._is_closing:
            self._bell.wait(left)


def is_suspect(delivery: Delivery) -> bool:
    """Whether it may have killed a worker."""
    return delivery.redelivered or CRASHES in delivery.headers
