"""A semaphore that threads and event loops can share."""

import asyncio
import threading
import time
from collections import deque
from concurrent.futures import Future, wait


class NoFreeConnection(TimeoutError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"all {limit} connections for this kind of work stayed busy")


class Permits:
    """Serves in order of arrival, so that threads which send in a loop starve nobody."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.free = limit
        #: The threads that are inside one of `Database`'s calls, with a permit.
        self.holders: set[int] = set()
        self._served_at = 0.0
        self._waiters: deque[Future[None]] = deque()
        # Reentrant, because the garbage collector returns forgotten connections at any moment.
        self._lock = threading.RLock()

    def acquire(self, timeout: float | None, is_patient: bool = False) -> None:
        """For a patient caller, the timeout starts anew whenever the queue moves."""
        if waiter := self._take_or_queue():
            try:
                seconds = timeout
                while not wait([waiter], seconds).done:
                    seconds = self._extension(timeout, is_patient)
            except BaseException as error:
                raise self._withdraw(waiter, error) from None

    async def acquire_async(self, timeout: float | None, is_patient: bool = False) -> None:
        if waiter := self._take_or_queue():
            try:
                turn, seconds = asyncio.wrap_future(waiter), timeout
                while True:
                    await asyncio.wait([turn], timeout=seconds)
                    if waiter.done():
                        return
                    seconds = self._extension(timeout, is_patient)
            except BaseException as error:
                raise self._withdraw(waiter, error) from None

    def release(self) -> None:
        with self._lock:
            while self._waiters:
                waiter = self._waiters.popleft()
                if waiter.set_running_or_notify_cancel():
                    self._served_at = time.monotonic()
                    waiter.set_result(None)
                    return
            self.free += 1

    def _take_or_queue(self) -> Future[None] | None:
        with self._lock:
            if self.free:
                self.free -= 1
                return None
            waiter: Future[None] = Future()
            self._waiters.append(waiter)
            return waiter

    def _extension(self, timeout: float | None, is_patient: bool) -> float:
        seconds = self._served_at + (timeout or 0) - time.monotonic()
        if not is_patient or seconds <= 0:
            raise TimeoutError
        return seconds

    def _withdraw(self, waiter: Future[None], reason: BaseException) -> BaseException:
        """Leave the queue, and return the error to raise."""
        if not waiter.cancel():
            self.release()  # The permit came just too late.
        return NoFreeConnection(self.limit) if isinstance(reason, TimeoutError) else reason
