"""What the adapters around client libraries have in common."""

import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from types import TracebackType
from typing import Generic, Protocol, TypeVar

from bridge.errors import TransportError
from bridge.forking import at_fork
from bridge.text import describe


class Closable(Protocol):
    def close(self) -> None: ...


Connection = TypeVar("Connection", bound=Closable)
Result = TypeVar("Result")

_POOL_SIZE = 16


class Translating:
    """A reusable `with` block that turns a driver's errors into `TransportError`s."""

    def __init__(
        self,
        address: str,
        caught: tuple[type[BaseException], ...],
        classify: Callable[[BaseException], type[TransportError]] = lambda _: TransportError,
    ) -> None:
        self._address = address
        self._caught = caught
        self._classify = classify

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, self._caught):
            # SQLAlchemy's own text repeats the statement and its parameters.
            cause = getattr(error, "orig", None) or error
            raise self._classify(cause)(f"{self._address}: {describe(cause)}") from cause


class Pool(Generic[Connection]):
    """Lends connections to one thread at a time. A forked child starts with none."""

    def __init__(self) -> None:
        self._start_empty()
        at_fork("after_in_child", self._start_empty)

    def _start_empty(self) -> None:
        # Dropped and not closed: a goodbye from the child would end the parent's connection.
        self._idle: list[Connection] = []
        # A semaphore, but in C.
        self._permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(_POOL_SIZE):
            self._permits.put(None)

    def use(
        self,
        work: Callable[[Connection], Result],
        connect: Callable[[], Connection],
        deadline: float,
    ) -> Result:
        """An idle connection may have died meanwhile, so its failure earns a second attempt."""
        permits = self._permits
        try:
            permits.get(timeout=max(deadline - time.monotonic(), 0))
        except Empty:
            raise TimeoutError("every connection is waiting for the broker") from None
        try:
            if connection := self._take_idle():
                try:
                    return self._work_with(connection, work)
                except Exception as error:
                    if isinstance(error, TransportError) or time.monotonic() >= deadline:
                        raise
            return self._work_with(connect(), work)
        finally:
            permits.put(None)

    def _work_with(self, connection: Connection, work: Callable[[Connection], Result]) -> Result:
        try:
            result = work(connection)
        except BaseException:
            # A late reply on it could be taken for the answer to the next request.
            connection.close()
            raise
        self._idle.append(connection)
        return result

    def _take_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()
