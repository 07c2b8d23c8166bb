"""The sessions that handlers are given."""

from typing import Any

from sqlalchemy import URL, Connection, event
from sqlalchemy.ext.asyncio import AsyncSession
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

    def open(self) -> Session:
        self._database.make_folder()
        return HandlerSession(self._database.pool.engine("handlers"), expire_on_commit=False)

    async def open_async(self) -> AsyncSession:
        self._database.make_folder()
        engine = await self._database.pool.async_engine()
        return AsyncSession(engine, sync_session_class=HandlerSession, expire_on_commit=False)
