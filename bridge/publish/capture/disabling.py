"""Turns events off for a block of code, in one connection's transaction."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

from sqlalchemy import Connection, event
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from bridge.errors import ConfigError
from bridge.publish.capture.syntax import SYNTAXES
from bridge.publish.capture.triggers import scope_mark
from bridge.transports.sql.dialects import DIALECTS

_SCOPES = "messenger.disabled"


@contextmanager
def events_disabled(
    session: Session | Connection, table: str | None = None, ids: Iterable[Any] | None = None
) -> Iterator[None]:
    """For all tables, for one, or for some rows of one. A commit or rollback ends it early."""
    if ids is not None and table is None:
        raise ConfigError("To disable the events of some rows, name their table as well.")
    # What a session has not flushed belongs on the side of the boundary where it was done.
    flush: Callable[[], None] = session.flush if isinstance(session, Session) else lambda: None
    flush()
    connection = session.connection() if isinstance(session, Session) else session
    if not connection.in_transaction():
        connection.begin()
    outer = connection.info.get(_SCOPES, "")
    if ids is None:
        marks = scope_mark(*filter(None, [table]))
    else:
        marks = "".join(scope_mark(table, form) for value in ids for form in _spellings(value))
    has_ended = False

    def end(connection: Connection) -> None:
        # On SQLite the mark is a row. Committed, it would silence every other connection.
        nonlocal has_ended
        if not has_ended:
            has_ended = True
            _set_scopes(connection, "")

    def abandon(connection: Connection) -> None:
        with suppress(Exception):  # The transaction may be broken, and then takes the mark along.
            end(connection)

    _set_scopes(connection, outer + marks)
    event.listen(connection, "commit", end)
    event.listen(connection, "rollback", abandon)
    try:
        _require_transaction(connection)
        yield
        flush()
    finally:
        event.remove(connection, "commit", end)
        event.remove(connection, "rollback", abandon)
        if not has_ended:
            with suppress(SQLAlchemyError, connection.dialect.loaded_dbapi.Error):
                _set_scopes(connection, outer)


def _spellings(value: Any) -> set[str]:
    return {str(value), value.hex} if isinstance(value, UUID) else {str(value)}


def _set_scopes(connection: Connection, scopes: str) -> None:
    dialect = DIALECTS[connection.dialect.name]
    connection.info[_SCOPES] = scopes
    # Through the driver, because this also runs while SQLAlchemy is in the middle of a commit.
    cursor = connection.connection.cursor()
    try:
        for statement in SYNTAXES[dialect.name].set_disabled_scopes:
            parameters = (scopes,) * statement.count("?")
            cursor.execute(statement.replace("?", dialect.placeholder), parameters)
    finally:
        cursor.close()


def _require_transaction(connection: Connection) -> None:
    driver: Any = connection.connection.driver_connection
    is_open = getattr(driver, "in_transaction", None)
    if is_open is False or getattr(driver, "autocommit", None) is True:
        raise ConfigError("Events can be disabled only inside a transaction, not in AUTOCOMMIT.")
