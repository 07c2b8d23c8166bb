"""The built-in writer: a bulk upsert into one table."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Protocol

from sqlalchemy import JSON, Connection, Table, bindparam, insert, inspect, update

from bridge.errors import ConfigError
from bridge.importer.schemas import Row
from bridge.text import printable
from bridge.transports.sql.database import Database

logger = logging.getLogger(__name__)

_MAX_PARAMETERS = 10_000


class Writer(Protocol):
    def write(self, rows: Sequence[Row], connection: Connection) -> None:
        """Store the rows in this transaction. If it raises, it is called again with fewer."""


class TableWriter:
    def __init__(self, database: Database, table: Table, key: Sequence[str]) -> None:
        self._database = database
        self._table = table
        self._key = list(key)
        self._writable = {column.name for column in table.columns if column.computed is None}
        self._unique = database.read(partial(_unique_keys, table))
        self._ignored: set[str] = set()
        if set(key) not in self._unique:
            raise ConfigError(
                f"{table.name} has no unique index on ({', '.join(key)}), so rows cannot be "
                "matched by it. Add one, or choose another key."
            )

    def write(self, rows: Sequence[Row], connection: Connection) -> None:
        for names, alike in groupby(rows, key=tuple):
            columns = [name for name in names if name in self._writable]
            self._report_ignored(set(names).difference(columns))
            write = self._upsert if self._can_upsert(columns) else self._update_or_insert
            write(columns, list(alike), connection)

    def _can_upsert(self, columns: Sequence[str]) -> bool:
        """An upsert checks NOT NULL even for a row that exists. MySQL's matches any unique key."""
        lacks_required = any(
            not (it.nullable or it.server_default or it.primary_key or it.name in columns)
            for it in self._table.columns
        )
        others = [names for names in self._unique if names != set(self._key)]
        may_hit_another = self._database.dialect.name == "mysql" and any(
            names.intersection(columns) - set(self._key) for names in others
        )
        return not (lacks_required or may_hit_another)

    def _upsert(self, columns: list[str], rows: list[Row], connection: Connection) -> None:
        dialect, quote = self._database.dialect, connection.dialect.identifier_preparer.quote
        table, key = self._database.quote(self._table), list(map(quote, self._key))
        updated = [name for name in columns if name not in self._key] or self._key[:1]
        on_conflict = dialect.upsert(key, list(map(quote, updated)))
        if dialect.name != "mysql":
            # MySQL leaves an unchanged row alone by itself.
            pairs = ((f"{table}.{quote(name)}", f"excluded.{quote(name)}") for name in updated)
            on_conflict += f" WHERE {' OR '.join(dialect.differs(*pair) for pair in pairs)}"
        marks = ", ".join([dialect.placeholder] * len(columns))
        values = [self._bound(name, map(itemgetter(name), rows), connection) for name in columns]
        names = ", ".join(map(quote, columns))
        bound, opening = list(zip(*values, strict=True)), f"INSERT INTO {table} ({names}) VALUES"
        if dialect.name != "postgresql":
            connection.exec_driver_sql(f"{opening} ({marks}) {on_conflict}", bound)
            return
        # psycopg would send a statement for each row. One for many takes half the time.
        keys = [str([row[name] for name in self._key]) for row in rows]
        for part in _runs_of_distinct_keys(bound, keys, _MAX_PARAMETERS // len(columns)):
            statement = f"{opening} {', '.join([f'({marks})'] * len(part))} {on_conflict}"
            connection.exec_driver_sql(statement, tuple(chain.from_iterable(part)))

    def _update_or_insert(
        self, columns: list[str], rows: list[Row], connection: Connection
    ) -> None:
        marks = {name: f"matched_{index}" for index, name in enumerate(self._key)}
        statement = update(self._table).where(
            *(self._table.c[name] == bindparam(mark) for name, mark in marks.items())
        )
        values = [{name: row[name] for name in columns} for row in rows]
        matched = [row | {mark: row[name] for name, mark in marks.items()} for row in values]
        if connection.execute(statement, matched).rowcount < len(rows):
            for row, with_key in zip(values, matched, strict=True):
                if not connection.execute(statement, with_key).rowcount:
                    connection.execute(insert(self._table), row)

    def _bound(self, name: str, values: Iterable[Any], connection: Connection) -> Iterable[Any]:
        """The values as the driver takes them."""
        kind = self._table.c[name].type.dialect_impl(connection.dialect)
        convert = kind.bind_processor(connection.dialect)
        return map(convert, values) if convert else values

    def _report_ignored(self, names: set[str]) -> None:
        if new := names - self._ignored:
            self._ignored |= new
            listed = printable(", ".join(sorted(new)))
            logger.warning("Ignoring what %s has no column to write: %s", self._table.name, listed)


def prepare_for_import(table: Table) -> Table:
    for column in table.columns:
        if isinstance(column.type, JSON):
            column.type.none_as_null = True
    return table


def _runs_of_distinct_keys(rows: list[Any], keys: list[str], most: int) -> Iterator[list[Any]]:
    """One statement may not write a row twice."""
    run: dict[str, Any] = {}
    for key, row in zip(keys, rows, strict=True):
        if key in run or len(run) == most:
            yield list(run.values())
            run = {}
        run[key] = row
    yield list(run.values())


def _is_unique(index: Any) -> bool:
    is_partial = any(option.endswith("_where") for option in index.get("dialect_options", ()))
    return bool(index["unique"]) and not is_partial


def _unique_keys(table: Table, connection: Connection) -> list[set[str | None]]:
    # Only so does SQLite list the index behind a UNIQUE constraint.
    indexes = inspect(connection).get_indexes(table.name, table.schema, include_auto_indexes=True)
    unique = [set(index["column_names"]) for index in indexes if _is_unique(index)]
    return [set(table.primary_key.columns.keys()), *unique]
