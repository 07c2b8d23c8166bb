"""Ready-made steps. A step is a callable `(row)` or `(row, connection)` that returns the row."""

import re
from collections import defaultdict
from typing import Any

from sqlalchemy import Connection, select

from bridge.importer.rejects import RowError
from bridge.transports.sql.tables import reflect

_LOCALIZED = re.compile(r"(.+)\.([a-z]{2,3}(?:_[A-Z]{2})?)")
_MAX_CACHED = 100_000


class LookUp:
    """Replaces a name by a foreign key: finds `column` in `table`.`by`, and sets `into`."""

    def __init__(self, column: str, table: str, by: str, into: str, value: str = "id") -> None:
        self._column = column
        self._table_name = table
        self._by = by
        self._into = into
        self._value = value
        self._table: Any = None
        self._found: dict[Any, Any] = {}

    def start_run(self) -> None:
        """The other table may have changed since the last import."""
        self._found.clear()

    def __call__(self, row: dict[str, Any], connection: Connection) -> dict[str, Any]:
        if self._column in row:
            name = row.pop(self._column)
            row[self._into] = None if name is None else self._find(name, connection)
        return row

    def _find(self, name: Any, connection: Connection) -> Any:
        if (known := self._found.get(name)) is not None:
            return known
        if self._table is None:
            self._table = reflect(connection, self._table_name, self._by, self._value)
        query = select(self._table.c[self._value]).where(self._table.c[self._by] == name)
        matches = connection.scalars(query.limit(2)).all()
        if len(matches) != 1:
            amount = "several rows" if matches else "no row"
            problem = f"{self._table_name} has {amount} whose {self._by} is {name!r}"
            raise RowError(problem, self._column)
        if len(self._found) >= _MAX_CACHED:
            self._found.clear()
        self._found[name] = matches[0]
        return matches[0]


class LocalizedColumns:
    """Gathers `name.de_DE` and its like under one key, as `{"de_DE": {"name": ...}}`."""

    def __init__(self, into: str = "localized") -> None:
        self._into = into

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        localized: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for match in filter(None, map(_LOCALIZED.fullmatch, list(row))):
            localized[match[2]][match[1]] = row.pop(match[0])
        return row | {self._into: dict(localized)} if localized else row
