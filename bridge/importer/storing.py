"""Stores a chunk in one transaction. Rows that are refused are set aside, and the rest go in."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

from bridge.errors import ConfigError, RecoverableError, TransportError
from bridge.importer.chunks import Chunk
from bridge.importer.parsing import Problems, RowParser
from bridge.importer.positions import Positions
from bridge.importer.rejects import Reject, RowError
from bridge.importer.schemas import Row
from bridge.importer.writers import Writer
from bridge.text import describe, qualified_name, shorten

Step = Callable[..., Row]

# Bad values, failed checks and errors that triggers raise, which drivers file under other kinds.
_MYSQL_ROW_ERRORS = (1265, 1292, 1364, 1366, 1644, 3819, 4025)
_POSTGRES_ROW_ERRORS = ("21", "P0", "54")


class ChunkStore:
    def __init__(
        self,
        parser: RowParser,
        steps: Sequence[Step],
        writer: Writer,
        key: Sequence[str],
        positions: Positions | None,
    ) -> None:
        self._parser = parser
        self._steps = [(it, "connection" in inspect.signature(it).parameters) for it in steps]
        self._writer = writer
        self._key = key
        self._positions = positions

    def store(self, chunk: Chunk, connection: Connection) -> list[Reject]:
        if connection.dialect.name == "postgresql":
            # At the commit, it would be too late to tell which row is at fault.
            connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
        rows, problems = self._parser.parse(chunk)
        for error in problems.values():
            _if_the_rows_fault(error)
        problems |= self._store_or_halve(chunk, rows, connection)
        return [_reject(chunk, index, problems[index]) for index in sorted(problems)]

    def _store_or_halve(
        self, chunk: Chunk, rows: list[tuple[int, Row]], connection: Connection
    ) -> Problems:
        try:
            with connection.begin_nested():
                return self._store(chunk, rows, connection)
        except Exception as error:
            if _if_the_rows_fault(error) and len(rows) == 1:
                return {rows[0][0]: error}
        first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        problems = self._store_or_halve(chunk, first, connection)
        return problems | self._store_or_halve(chunk, second, connection)

    def _store(self, chunk: Chunk, rows: list[tuple[int, Row]], connection: Connection) -> Problems:
        problems: Problems = {}
        lines, finished = [], []
        for index, row in rows:
            try:
                if self._steps:
                    row = self._through_steps(dict(row), connection)
                for name in self._key:
                    if row.get(name) is None:
                        raise RowError("it is empty, and a row is matched by it", name)
            except DBAPIError:
                raise  # It may have spoilt the transaction, so the savepoint must go.
            except Exception as error:
                problems[index] = _if_the_rows_fault(error)
            else:
                lines.append(chunk.lines[index])
                finished.append(row)
        if finished and self._positions:
            finished = self._positions.winners(connection, chunk.run, lines, finished)
        if finished:
            self._writer.write(finished, connection)
        return problems

    def _through_steps(self, row: Row, connection: Connection) -> Row:
        for step, takes_connection in self._steps:
            row = step(row, connection=connection) if takes_connection else step(row)
            if not isinstance(row, dict):
                raise ConfigError(f"The step {qualified_name(step)} must return the row.")
        return row


def _if_the_rows_fault(error: Exception) -> Exception:
    """Raises what would go wrong for any row, such as an outage."""
    if isinstance(error, DBAPIError) and not isinstance(error, IntegrityError | DataError):
        cause: Any = error.orig
        state = getattr(cause, "sqlstate", None) or ""
        is_binding = "binding parameter" in str(cause) or "cannot adapt" in str(cause)
        if not (
            state.startswith(_POSTGRES_ROW_ERRORS)
            or cause.args[0] in _MYSQL_ROW_ERRORS
            or is_binding
        ):
            raise error
    if isinstance(
        error, ConfigError | TransportError | RecoverableError | ConnectionError | TimeoutError
    ):
        raise error
    return error


def _reject(chunk: Chunk, index: int, error: Exception) -> Reject:
    row = chunk.rows[index]
    if isinstance(error, RowError):
        column, reason = error.column, str(error)
    elif cause := getattr(error, "orig", None):
        reason = " ".join(str(cause.args[-1]).partition("DETAIL:  Failing row")[0].split())
        named = re.search(
            r"""(?:[Cc]olumn|Field) ["'`]?(?:\S+\.`)?(\w+)|failed: \w+\.(\w+)|Key \((\w+)""", reason
        )
        column = named and next(filter(None, named.groups()))
    else:
        column, reason = None, describe(error)
    columns = chunk.columns if isinstance(row, list) else []
    line = chunk.lines[index]
    return Reject(chunk.file, line, column, shorten(reason, 500), row, columns, chunk.delimiter)
