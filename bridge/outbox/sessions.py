"""The sessions that handlers are given."""

import asyncio
from collections.abc import AsyncIterator
from functools import cached_property
from typing import Any

from sqlalchemy import URL, Connection, Engine, event
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from bridge.transports.sql.database import Database


class HandlerSession(Session):
    """Only the middleware commits: an early commit would store the inbox record too soon."""

    def commit(self) -> None:
        self.flush()


@event.listens_for(HandlerSession, "after_begin")
def _note_connection(session: Session, _: object, connection: Connection) -> None:
    session.info["connection"] = connection


def was_aborted(session: Session) -> bool:
    """After an error, PostgreSQL answers COMMIT with a rollback, and reports no failure."""
    connection = session.info.get("connection")
    if connection is None or connection.dialect.name != "postgresql":
        return False
    return bool(connection.connection.driver_connection.info.transaction_status.name == "INERROR")


def url_of(session: Any) -> URL:
    """The database of a session or connection, async or not."""
    url: URL = (session.get_bind() if hasattr(session, "get_bind") else session).engine.url
    return url


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._async_engines: dict[asyncio.AbstractEventLoop, tuple[AsyncEngine, object]] = {}

    @cached_property
    def _engine(self) -> Engine:
        return self._database.handler_engine()

    def open(self) -> Session:
        return HandlerSession(self._engine, expire_on_commit=False)

    async def open_async(self) -> AsyncSession:
        """Async connections belong to one event loop, so each loop gets an engine."""
        loop = asyncio.get_running_loop()
        if loop not in self._async_engines:
            lifetime = self._engine_until_shutdown(loop)
            self._async_engines[loop] = await anext(lifetime), lifetime
        engine, _ = self._async_engines[loop]
        return AsyncSession(engine, sync_session_class=HandlerSession, expire_on_commit=False)

    async def _engine_until_shutdown(
        self, loop: asyncio.AbstractEventLoop
    ) -> AsyncIterator[AsyncEngine]:
        """A loop closes its open generators as it shuts down, which is our cue to disconnect."""
        dialect = self._database.dialect
        self._database.make_folder()
        engine = create_async_engine(
            self._database.url.set(drivername=dialect.async_driver),
            **dialect.handler_engine_options(),
        )
        dialect.prepare(engine.sync_engine)
        try:
            yield engine
        finally:
            del self._async_engines[loop]
            await engine.dispose()
