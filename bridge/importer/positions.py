"""Remembers which row each key last came from, so that the later row wins in any order."""

import hashlib
from collections.abc import Sequence
from itertools import repeat
from operator import itemgetter

from sqlalchemy import Column, Connection, MetaData, Table

from bridge.importer.schemas import Row
from bridge.transports.sql.database import Database
from bridge.transports.sql.tables import MYSQL_TABLE, exact_text

POSITIONS = Table(
    "messenger_import_positions",
    MetaData(),
    Column("row_key", exact_text(255), primary_key=True),
    # Run and line, padded so that they compare as text.
    Column("position", exact_text(40), nullable=False),
    sqlite_with_rowid=False,
    **MYSQL_TABLE,
)


class Positions:
    def __init__(self, database: Database, importer: str, key: Sequence[str]) -> None:
        self._database = database
        self._importer = importer
        self._key = key
        if database.dialect.name == "mysql":
            self._keep_highest = (
                "ON DUPLICATE KEY UPDATE position = GREATEST(position, VALUES(position))"
            )
        else:
            is_later = f"excluded.position >= {POSITIONS.name}.position"
            self._keep_highest = (
                f"{database.dialect.upsert(['row_key'], ['position'])} WHERE {is_later}"
            )

    def winners(
        self, connection: Connection, run: int, lines: Sequence[int], rows: Sequence[Row]
    ) -> list[Row]:
        """The rows that no later one has beaten. Their keys stay locked until the commit."""
        keys, start = self._keys_of(rows), f"{run:019}:"
        ours = {
            key: start + str(line).zfill(12) for line, key in sorted(zip(lines, keys, strict=True))
        }
        database, columns = self._database, ("row_key", "position")
        count = database.insert_rows(
            connection, POSITIONS, columns, sorted(ours.items()), self._keep_highest
        )
        if count == len(ours) and database.dialect.name != "mysql":
            return list(rows)
        condition, parameters = database.dialect.any_of("row_key", list(ours))
        statement = f"SELECT row_key, position FROM {POSITIONS.name} WHERE {condition}"
        highest = dict(database.execute(connection, statement, *parameters).all())
        return [row for key, row in zip(keys, rows, strict=True) if highest[key] == ours[key]]

    def _keys_of(self, rows: Sequence[Row]) -> list[str]:
        parts = (map(str, map(itemgetter(name), rows)) for name in self._key)
        keys = map("\x1f".join, zip(repeat(self._importer), *parts))
        return [it if len(it) <= 255 else hashlib.sha256(it.encode()).hexdigest() for it in keys]
