"""A resource's own table."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from sqlalchemy import (
    ARRAY,
    Column,
    Connection,
    Integer,
    Table,
    Uuid,
    any_,
    bindparam,
    func,
    select,
)

from bridge.errors import ConfigError
from bridge.publish.publisher import Document
from bridge.transports.sql.tables import reflect


class SourceTable:
    def __init__(self, name: str | None, ignored: Collection[str]) -> None:
        self._name = name
        self._ignored = ignored
        self._table: Table | None = None

    def typed(self, ids: Sequence[str], connection: Connection) -> list[Any]:
        """Ids travel as text. One that the key's type cannot hold names no row, and is left out."""
        kind = self._key(connection).type if self._name else None
        convert: Any = int if isinstance(kind, Integer) else UUID if isinstance(kind, Uuid) else str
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
        return (
            connection.execute(select(func.count(self._key(connection)))).scalar_one()
            if self._name
            else 0
        )

    def existing(self, ids: Sequence[str], connection: Connection) -> set[str]:
        if not self._name:
            return set()
        key = self._key(connection)
        found = connection.scalars(select(key).where(key.in_(self.typed(ids, connection))))
        return set(map(str, found))

    def rows_as_documents(self, ids: Sequence[Any], connection: Connection) -> Iterator[Document]:
        key, wanted = self._key(connection), set(ids)
        columns = [column for column in key.table.columns if column.name not in self._ignored]
        names = [str(column.name) for column in columns]
        is_wanted: Any = key.in_(bindparam("ids", expanding=True))
        if connection.dialect.name == "postgresql":
            # One array is much quicker to send than a parameter for each id.
            is_wanted = key == any_(bindparam("ids", type_=ARRAY(key.type)))
        for row in connection.execute(select(*columns).where(is_wanted), {"ids": list(ids)}).all():
            data = dict(zip(names, row, strict=False))
            # MySQL finds 'A' when it is asked for 'a'.
            if data[key.name] in wanted:
                yield Document(data[key.name], data)

    def _key(self, connection: Connection) -> Column[Any]:
        if self._table is None:
            self._table = reflect(connection, self._name or "")
        if len(self._table.primary_key) != 1:
            raise ConfigError(f"A resource's table needs a one-column primary key: {self._name}.")
        return next(iter(self._table.primary_key))
