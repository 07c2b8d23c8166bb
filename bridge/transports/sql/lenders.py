"""What SQLAlchemy's engines have for a pool: a way into the stock that they all share."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from sqlalchemy.pool import AsyncAdaptedQueuePool, ConnectionPoolEntry, Pool
from sqlalchemy.util import await_, greenlet_spawn

from bridge.errors import Postponed
from bridge.transports.sql.endpoint import Use
from bridge.transports.sql.permits import NoFreeConnection
from bridge.transports.sql.stock import Idle

if TYPE_CHECKING:
    from bridge.transports.sql.pool import ConnectionPool

#: Handlers that give no connection back for this long may well be waiting for each other.
_STANDSTILL_SECONDS = 60.0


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

    _use = Use.SYNC_HANDLERS

    def __init__(self, creator: Any, shared: "ConnectionPool", **options: Any) -> None:
        super().__init__(creator, shared, **options)
        self._permits = shared.permits[self._use]

    def lend(self) -> ConnectionPoolEntry:
        self._await_permit()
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

    def _await_permit(self) -> None:
        endpoint = self._shared.endpoint
        seconds = endpoint.pool_timeout or _STANDSTILL_SECONDS
        try:
            self._acquire(seconds, is_patient=endpoint.pool_timeout is None)
        except NoFreeConnection as error:
            raise Postponed(
                f"A handler got no connection to {endpoint.address} in {seconds:g} s: {error}. "
                "Raise the URL's connection_limit or pool_timeout, or lower the concurrency. "
                "A handler that holds a connection and asks for another may be waiting for itself."
            ) from error

    def _acquire(self, timeout: float, is_patient: bool) -> None:
        self._permits.acquire(timeout, is_patient)

    def _beyond_the_limit(self, all_idle: list[Idle]) -> list[Idle]:
        """Each event loop has connections of its own, under one limit."""
        of_this_share = [idle for idle in all_idle if type(idle.source) is type(self)]
        return of_this_share[self._permits.free :]


class AsyncHandlerLender(HandlerLender):
    """Its connections belong to the event loop on which it was made."""

    _use = Use.ASYNC_HANDLERS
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
        if not self._loop.is_running():  # It may never run again.
            self._shared.connector.sever(entry.driver_connection)
            return
        self._discarded.append(entry)
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self._start_closing)

    def dispose(self) -> None:
        super().dispose()
        self._close_discarded()

    def _acquire(self, timeout: float, is_patient: bool) -> None:
        await_(self._permits.acquire_async(timeout, is_patient))

    def _start_closing(self) -> None:
        if self._discarded:
            task = self._loop.create_task(greenlet_spawn(self._close_discarded))
            self._closing_tasks.add(task)
            task.add_done_callback(self._closing_tasks.discard)

    def _close_discarded(self) -> None:
        while self._discarded:
            self._discarded.pop().close()
