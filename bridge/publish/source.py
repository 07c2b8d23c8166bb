"""A resource's own table."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from sqlalchemy import (
    ARRAY,
    JSON,
    Boolean,
    Column,
    Connection,
    Integer,
    Numeric,
    String,
    Table,
    Uuid,
    any_,
    bindparam,
    func,
    literal_column,
    select,
)
from sqlalchemy.types import NullType

from bridge.errors import ConfigError
from bridge.publish.publisher import Document
from bridge.transports.sql.tables import reflect


class SourceTable:
    """Without a name, it stands for a resource that has no table, and so no rows."""

    def __init__(self, name: str | None, ignored: Collection[str]) -> None:
        self._name = name
        self._ignored = ignored
        self._table: Table | None = None

    def typed(self, ids: Sequence[str], connection: Connection) -> list[Any]:
        """Ids travel as text. One that the key's type cannot hold names no row, and is left out."""
        kind = self._key(connection).type if self._name else None
        is_number = isinstance(kind, Integer | Numeric)
        convert: Any = int if is_number else UUID if isinstance(kind, Uuid) else str
        typed = []
        for text in ids:
            with suppress(ValueError):
                typed.append(convert(text))
        return typed

    def ids_after(self, last: Any, limit: int, connection: Connection) -> list[Any]:
        if not self._name:
            return []
        key = self._key(connection)
        page = select(key).order_by(key).limit(limit)
        return list(connection.scalars(page if last is None else page.where(key > last)))

    def count(self, connection: Connection) -> int:
        if not self._name:
            return 0
        return connection.execute(select(func.count(self._key(connection)))).scalar_one()

    def existing(self, ids: Sequence[str], connection: Connection) -> set[str]:
        if not self._name:
            return set()
        key = self._key(connection)
        found = connection.scalars(select(key).where(key.in_(self.typed(ids, connection))))
        return set(map(str, found))

    def rows_as_documents(self, ids: Sequence[Any], connection: Connection) -> Iterator[Document]:
        self._follow_migrations(connection)
        key, wanted = self._key(connection), set(map(str, ids))
        columns = [column for column in key.table.columns if column.name not in self._ignored]
        names = [str(column.name) for column in columns]
        sets = [column.name for column in columns if type(column.type).__name__ == "SET"]
        is_wanted: Any = key.in_(bindparam("ids", expanding=True))
        if connection.dialect.name == "postgresql" and not isinstance(key.type, NullType):
            # One array is much quicker to send than a parameter for each id.
            is_wanted = key == any_(bindparam("ids", type_=ARRAY(key.type)))
        for row in connection.execute(select(*columns).where(is_wanted), {"ids": list(ids)}).all():
            data = dict(zip(names, row, strict=False))
            for name in sets:
                data[name] = None if data[name] is None else sorted(data[name])
            # MySQL finds 'A' when it is asked for 'a'.
            if str(data[key.name]) in wanted:
                yield Document(data[key.name], data)

    def _follow_migrations(self, connection: Connection) -> None:
        table = self._key(connection).table
        nothing: Any = select(literal_column("*")).select_from(table).limit(0)
        with connection.execute(nothing) as result:
            if list(result.keys()) != table.columns.keys():
                self._table = None

    def _key(self, connection: Connection) -> Column[Any]:
        if self._table is None:
            self._table = reflect_source(connection, self._name or "")
        return next(iter(self._table.primary_key))


def reflect_source(connection: Connection, name: str) -> Table:
    table = reflect(connection, name)
    for column in table.columns:
        column.type = getattr(column.type, "data_type", column.type)  # A domain's own type.
        is_trusted = isinstance(column.type, Integer | String | Boolean | JSON)
        if connection.dialect.name == "sqlite" and not is_trusted:
            # There a declared type promises nothing, so a value is published as it is stored.
            column.type = NullType()
    kinds = [column.type for column in table.primary_key]
    usable = (Integer, String, Uuid, NullType, Numeric)
    if len(kinds) != 1 or not isinstance(kinds[0], usable) or getattr(kinds[0], "scale", None):
        raise ConfigError(
            f"The table of a resource needs a primary key of one integer, text or UUID column, "
            f"and {name} has none. Publish the table that its rows belong to instead."
        )
    return table
