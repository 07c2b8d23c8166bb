"""The one pool that a process has for a database, whoever in the process uses that database."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakValueDictionary

from sqlalchemy import Engine, create_engine, event

from bridge.errors import TransportError
from bridge.forking import at_fork
from bridge.transports.fork_gate import between_forks
from bridge.transports.sql.connectors import connector_for
from bridge.transports.sql.dialects import Dialect
from bridge.transports.sql.endpoint import Endpoint
from bridge.transports.sql.lenders import AsyncHandlerLender, HandlerLender, Lender
from bridge.transports.sql.listener import Listener
from bridge.transports.sql.permits import Permits
from bridge.transports.sql.stock import Stock

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

#: Users' code may change a session's settings, so the queues never get a connection that it had.
Kind = Literal["queues", "features", "handlers"]

#: Closing what a child has inherited from SQLite would undo the parent's transaction.
_never_closed: list[object] = []


class ConnectionPool:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.connector = connector_for(endpoint)
        self._has_inherited_locks = False
        self._start_empty()
        if not self.connector.survives_fork:
            at_fork("before", self._empty_for_fork)
            at_fork("after_in_parent", self._resume)
        at_fork("after_in_child", self._leave_parents_connections)

    def _start_empty(self) -> None:
        self.stock = Stock()
        self.permits = {use: Permits(limit) for use, limit in self.endpoint.limits.items()}
        self.listener = Listener(self.connector)
        self._engines: dict[Kind, Engine] = {}
        self._async_engines: dict[asyncio.AbstractEventLoop, tuple[AsyncEngine, object]] = {}

    def engine(self, kind: Kind) -> Engine:
        if engine := self._engines.get(kind):
            return engine
        self._require_own_locks()
        return self._engines.setdefault(kind, self._create_engine(kind))

    async def async_engine(self) -> "AsyncEngine":
        """For handlers. Async connections belong to one event loop, so each loop has an engine."""
        loop = asyncio.get_running_loop()
        if loop not in self._async_engines:
            self._require_own_locks()
            self._forget_closed_loops()
            lifetime = self._engine_until_shutdown(loop)
            self._async_engines[loop] = await anext(lifetime), lifetime
        engine, _ = self._async_engines[loop]
        return engine

    def _forget_closed_loops(self) -> None:
        """A loop that is closed by hand does not shut its generators down."""
        for loop in list(self._async_engines):
            if loop.is_closed():
                self._async_engines.pop(loop, None)

    def _create_engine(self, kind: Kind) -> Engine:
        connector = self.connector
        if kind == "handlers":
            options = self._handler_options()
            engine = create_engine(self.endpoint.url, poolclass=HandlerLender, **options)
            self._prepare(engine, connector.connect)
            return engine
        engine = create_engine(
            self.endpoint.url,
            poolclass=Lender,
            shared=self,
            hide_parameters=True,
            isolation_level=self.endpoint.dialect.isolation_level,
            # `Database` ends every transaction that it begins.
            pool_reset_on_return=None if kind == "queues" else "rollback",
        )
        self._prepare(engine, connector.connect_with_deadlines)
        if kind == "queues":
            _commit_unless_begun(engine, self.endpoint.dialect)
        return engine

    async def _engine_until_shutdown(
        self, loop: asyncio.AbstractEventLoop
    ) -> AsyncIterator["AsyncEngine"]:
        """A loop closes its open generators as it shuts down, which is our cue to disconnect."""
        from sqlalchemy.ext.asyncio import create_async_engine

        url = self.endpoint.url.set(drivername=self.endpoint.dialect.async_driver)
        engine = create_async_engine(url, poolclass=AsyncHandlerLender, **self._handler_options())
        self._prepare(engine.sync_engine, self.connector.connect_async)
        stock, engines = self.stock, self._async_engines
        try:
            yield engine
        finally:
            del engines[loop]
            if stock is self.stock:  # Otherwise this is a child, and they are its parent's.
                await engine.dispose()

    def _handler_options(self) -> dict[str, Any]:
        return {
            "shared": self,
            "pool_pre_ping": True,
            "hide_parameters": True,
            "isolation_level": self.endpoint.handler_isolation,
        }

    def _prepare(self, engine: Engine, connect: Callable[..., Any]) -> None:
        # SQLAlchemy's caches outlive an engine and keep its listeners, so none may refer to us.
        dialect = self.endpoint.dialect
        # Where no connection survives a fork, the stock already holds forks back.
        guard = between_forks if self.connector.survives_fork else nullcontext

        @event.listens_for(engine, "do_connect")
        def open_connection(sql_dialect: Any, _: object, __: object, arguments: Any) -> Any:
            with guard():
                return connect(sql_dialect.loaded_dbapi, arguments)

        @event.listens_for(engine, "handle_error")
        def leave_if_demoted(context: Any) -> None:
            context.is_disconnect |= dialect.is_demoted(context.original_exception)

        self.connector.prepare(engine)

    def _empty_for_fork(self) -> None:
        self.stock.empty_for_fork()

    def _resume(self) -> None:
        self.stock.resume()

    def _leave_parents_connections(self) -> None:
        """They are dropped and not closed: a goodbye from the child would end them for both."""
        if not self.connector.survives_fork and not self.stock.is_empty:
            self._has_inherited_locks = True
            _never_closed.append((self, self.stock))
        self._start_empty()

    def _require_own_locks(self) -> None:
        if self._has_inherited_locks:
            raise TransportError(
                f"This process was forked during a transaction on {self.endpoint.address}, and "
                "SQLite cannot be used safely after that. Fork outside the transaction, or use "
                "multiprocessing's 'spawn' method."
            )


def _commit_unless_begun(engine: Engine, dialect: Dialect) -> None:
    """One connection then serves both single statements and transactions."""
    set_isolation_level = engine.dialect.set_isolation_level

    @event.listens_for(engine, "connect")
    def commit_each_statement(connection: Any, _: object) -> None:
        set_isolation_level(connection, "AUTOCOMMIT")

    def begin(connection: Any) -> None:
        connection.cursor().execute(dialect.begin)

    if dialect.begin:
        # A listener for "begin" would do too, but it slows down every statement of the engine.
        engine.dialect.do_begin = begin  # type: ignore[method-assign, assignment]


class _Registry:
    """A pool lives while a `Database` uses it, or while it has an idle connection."""

    def __init__(self) -> None:
        self._pools: WeakValueDictionary[Endpoint, ConnectionPool] = WeakValueDictionary()
        self._renew_lock()
        at_fork("after_in_child", self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def pool_for(self, endpoint: Endpoint) -> ConnectionPool:
        with self._lock:
            pool = self._pools.get(endpoint) or ConnectionPool(endpoint)
            self._pools[endpoint] = pool
            return pool


pool_for = _Registry().pool_for
