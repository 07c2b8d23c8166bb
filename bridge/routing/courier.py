"""Sends in the background, so that all who wait at one time share a confirmation."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from bridge.errors import MessageRejected, TransportError
from bridge.forking import at_fork
from bridge.routing.unrouted import Unroutable
from bridge.text import describe
from bridge.transports.base import Packet

logger = logging.getLogger(__name__)

CHUNK_MESSAGES = 2000
CHUNK_BYTES = 4 * 1024 * 1024

_IDLE_SECONDS = 5


class Parcel(NamedTuple):
    packet: Packet
    #: Called once, usually in the courier's thread: with None if confirmed, or else the error.
    report: Callable[[Exception | None], None]


class _Turn:
    """The sends from one turn of a loop. It is woken once, when all of them have an outcome."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self.parcels: list[Parcel] = []
        self._outcomes: list[tuple[asyncio.Future[None], Exception | None]] = []

    def add(self, packets: Sequence[Packet]) -> "asyncio.Future[None]":
        confirmed = self._loop.create_future()
        if not packets:
            confirmed.set_result(None)
        report = partial(self._report, confirmed)
        self.parcels += [Parcel(packet, report) for packet in packets]
        return confirmed

    def _report(self, confirmed: "asyncio.Future[None]", error: Exception | None) -> None:
        self._outcomes.append((confirmed, error))
        if len(self._outcomes) == len(self.parcels):
            with suppress(RuntimeError):  # The callers were cancelled, and their loop is gone.
                self._loop.call_soon_threadsafe(self._finish)

    def _finish(self) -> None:
        for confirmed, error in self._outcomes:
            if error is not None and not confirmed.done():
                confirmed.set_exception(error)
        for confirmed, _ in self._outcomes:
            if not confirmed.done():
                confirmed.set_result(None)
        self.parcels.clear()


class Courier:
    """`should_retry` is asked after an outage, and may wait. Order is kept across such retries."""

    def __init__(
        self,
        send: Callable[[Sequence[Packet]], None],
        should_retry: Callable[[Exception], bool] = lambda _: False,
    ) -> None:
        self._send = send
        self._should_retry = should_retry
        self._start_empty()
        at_fork("after_in_child", self._start_empty)

    def _start_empty(self) -> None:
        self._parcels: deque[Parcel] = deque()
        self._turns: dict[asyncio.AbstractEventLoop, _Turn] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closing = False

    def send_async(self, packets: Sequence[Packet]) -> "asyncio.Future[None]":
        """What a loop's tasks send in one of its turns is handed over together."""
        loop = asyncio.get_running_loop()
        turn = self._turns.get(loop)
        if turn is None:
            turn = self._turns[loop] = _Turn(loop)
            loop.call_soon(self._end_turn, loop)
        return turn.add(packets)

    def _end_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        self.submit(*self._turns.pop(loop).parcels)

    def submit(self, *parcels: Parcel) -> None:
        """Each is reported, whatever goes wrong."""
        try:
            with self._changed:
                if self._thread is None:
                    thread = threading.Thread(target=self._run, name="courier", daemon=True)
                    thread.start()
                    self._thread = thread
                self._parcels += parcels
                self._changed.notify()
        except (RuntimeError, MemoryError) as error:
            _report(parcels, _as_transport_error("Cannot start a thread to send with", error))

    def close(self) -> None:
        """Wait until everything submitted has been reported."""
        with self._changed:
            thread, self._closing = self._thread, True
            self._changed.notify()
        if thread:
            thread.join()
        self._closing = False

    def _run(self) -> None:
        while chunk := self._next_chunk():
            self._deliver(chunk)

    def _next_chunk(self) -> list[Parcel]:
        chunk: list[Parcel] = []
        size = 0
        with self._changed:
            self._changed.wait_for(lambda: self._parcels or self._closing, _IDLE_SECONDS)
            while self._parcels and len(chunk) < CHUNK_MESSAGES and size < CHUNK_BYTES:
                chunk.append(self._parcels.popleft())
                size += len(chunk[-1].packet.body)
            if not chunk:
                self._thread = None
        return chunk

    def _deliver(self, chunk: list[Parcel]) -> None:
        error = self._attempt(chunk)
        if isinstance(error, Unroutable):
            unrouted = set(error.packets)
            for parcel in chunk:
                _report([parcel], error if parcel.packet in unrouted else None)
        elif isinstance(error, MessageRejected) and len(chunk) > 1:
            for parcel in chunk:
                self._deliver([parcel])
        else:
            if error is not None and not isinstance(error, MessageRejected):
                # Those behind would each wait out a deadline of their own, and overtake.
                with self._changed:
                    chunk += self._parcels
                    self._parcels.clear()
            _report(chunk, error)

    def _attempt(self, chunk: list[Parcel]) -> Exception | None:
        try:
            self._send_until_refused([parcel.packet for parcel in chunk])
        except BaseException as error:
            # A future cannot hold StopIteration, and the likes of SystemExit would end its loop.
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                return error
            return _as_transport_error("Sending was broken off", error)
        return None

    def _send_until_refused(self, packets: list[Packet]) -> None:
        while True:
            try:
                return self._send(packets)
            except Exception as error:
                if isinstance(error, MessageRejected) or not self._should_retry(error):
                    raise


def _report(parcels: Sequence[Parcel], error: Exception | None) -> None:
    for parcel in parcels:
        try:
            parcel.report(error)
        except BaseException:
            # The other parcels, and all later ones, depend on this thread.
            logger.exception("Reporting the outcome of a send failed")


def _as_transport_error(problem: str, cause: BaseException) -> TransportError:
    error = TransportError(f"{problem}: {describe(cause)}")
    error.__cause__ = cause
    return error
