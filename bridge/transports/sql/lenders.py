"""What SQLAlchemy's engines have for a pool: a way into the stock that they all share."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from sqlalchemy.pool import AsyncAdaptedQueuePool, ConnectionPoolEntry, Pool
from sqlalchemy.util import await_, greenlet_spawn

from bridge.transports.sql.endpoint import Use
from bridge.transports.sql.stock import Idle

if TYPE_CHECKING:
    from bridge.transports.sql.pool import ConnectionPool


class Lender(Pool):
    """Lends without a limit, because `Database` has taken a permit before it asks."""

    def __init__(self, creator: Any, shared: "ConnectionPool", **options: Any) -> None:
        super().__init__(creator, **options)
        self._shared = shared
        self._stock = shared.stock

    def lend(self) -> ConnectionPoolEntry:
        return self._stock.lend(self)

    def take_back(self, entry: ConnectionPoolEntry) -> None:
        self._stock.take_back(self, entry)

    def open(self) -> ConnectionPoolEntry:
        return self._create_connection()

    def is_current(self, entry: ConnectionPoolEntry) -> bool:
        return self._shared.connector.is_current(entry)

    def discard(self, entry: ConnectionPoolEntry) -> None:
        entry.close()

    def dispose(self) -> None:
        self._stock.close_idle(lambda all_idle: [idle for idle in all_idle if idle.source is self])

    def recreate(self) -> Self:
        return self

    def status(self) -> str:
        return type(self).__name__

    def _do_get(self) -> ConnectionPoolEntry:
        return self.lend()

    def _do_return_conn(self, record: ConnectionPoolEntry) -> None:
        self.take_back(record)


class HandlerLender(Lender):
    """A session connects at its first statement, so that is when a handler waits for a permit."""

    def __init__(self, creator: Any, shared: "ConnectionPool", **options: Any) -> None:
        super().__init__(creator, shared, **options)
        self._permits = shared.permits[Use.HANDLERS]

    def lend(self) -> ConnectionPoolEntry:
        self._acquire(self._shared.endpoint.pool_timeout)
        try:
            return super().lend()
        except BaseException:
            self._permits.release()
            raise

    def take_back(self, entry: ConnectionPoolEntry) -> None:
        super().take_back(entry)
        self._permits.release()

    def open(self) -> ConnectionPoolEntry:
        self._stock.close_idle(self._beyond_the_limit)
        return super().open()

    def _acquire(self, timeout: float | None) -> None:
        self._permits.acquire(timeout)

    def _beyond_the_limit(self, all_idle: list[Idle]) -> list[Idle]:
        """Threads and each event loop have connections of their own, under one limit."""
        for_handlers = [idle for idle in all_idle if isinstance(idle.source, HandlerLender)]
        return for_handlers[self._permits.free :]


class AsyncHandlerLender(HandlerLender):
    """Its connections belong to the event loop on which it was made."""

    _is_asyncio = True
    _dialect = AsyncAdaptedQueuePool._dialect

    def __init__(self, creator: Any, shared: "ConnectionPool", **options: Any) -> None:
        super().__init__(creator, shared, **options)
        self._loop = asyncio.get_running_loop()
        self._discarded: list[ConnectionPoolEntry] = []
        self._closing_tasks: set[asyncio.Task[None]] = set()

    def take_back(self, entry: ConnectionPoolEntry) -> None:
        try:
            # A fork cannot wait for the loop to close an idle connection.
            if not self._shared.connector.survives_fork:
                entry.close()
        finally:
            super().take_back(entry)

    def discard(self, entry: ConnectionPoolEntry) -> None:
        self._discarded.append(entry)
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self._start_closing)

    def dispose(self) -> None:
        super().dispose()
        self._close_discarded()

    def _acquire(self, timeout: float | None) -> None:
        await_(self._permits.acquire_async(timeout))

    def _start_closing(self) -> None:
        if self._discarded:
            task = self._loop.create_task(greenlet_spawn(self._close_discarded))
            self._closing_tasks.add(task)
            task.add_done_callback(self._closing_tasks.discard)

    def _close_discarded(self) -> None:
        while self._discarded:
            self._discarded.pop().close()
