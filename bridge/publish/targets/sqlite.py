"""The embedded target: a table `documents`, in which a deleted key has no data."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import BigInteger, Column, Connection, MetaData, Table, Text

from bridge.publish.events import Sync
from bridge.publish.targets.base import Params, Target, Written
from bridge.transports.dsn import Dsn
from bridge.transports.sql.database import Database

_DOCUMENTS = Table(
    "documents",
    MetaData(),
    Column("key", Text, primary_key=True),
    Column("epoch", BigInteger, nullable=False),
    Column("version", BigInteger, nullable=False),
    Column("data", Text),
)
_COLUMNS = ("key", "epoch", "version", "data")
_PAGE = 1000


class SqliteTarget(Target):
    def __init__(self, dsn: Dsn, root: Path) -> None:
        self._database = Database(dsn, root)
        self.address = self._database.address
        self._opened: int | None = None

    def write(self, message: Sync) -> Written:
        def write(connection: Connection) -> Written:
            known = self._rows(connection, [entry.key for entry in message.entries])
            superseded, rows = [], []
            for entry in message.entries:
                if known.get(entry.key, (0, 0))[:2] > (message.epoch, entry.version):
                    superseded.append(entry)
                else:
                    rows.append((entry.key, message.epoch, entry.version, entry.data))
            upsert = self._database.dialect.upsert(["key"], _COLUMNS[1:])
            self._database.insert_rows(connection, _DOCUMENTS, _COLUMNS, rows, upsert)
            return Written(superseded, {})

        self._ensure_table()
        return self._database.write(write)

    def read(self, resource: str, params: Params, keys: Sequence[str]) -> list[str | None]:
        self._ensure_table()
        rows = self._database.read(lambda connection: self._rows(connection, keys))
        return [rows[key][2] if key in rows else None for key in keys]

    def keys(self, resource: str, params: Params) -> Iterator[list[str]]:
        self._ensure_table()
        statement = (
            "SELECT key FROM documents WHERE key > ? AND key < ? AND data IS NOT NULL "
            f"ORDER BY key LIMIT {_PAGE}"
        )
        page = [f"{resource}:"]
        # ';' is the character after ':'.
        while page := self._column(self._database.read, statement, page[-1], f"{resource};"):
            yield page

    def token(self, resource: str, params: Params) -> str:
        self._database.create([_DOCUMENTS])  # A new file can take the number of a deleted one.
        statement, key = "SELECT data FROM documents WHERE key = ?", f" token of {resource}"
        while not (found := self._column(self._database.read, statement, key)):
            adding = "INSERT OR IGNORE INTO documents VALUES (?, 0, 0, ?) RETURNING key"
            self._column(self._database.write, adding, key, secrets.token_hex(8))
        return found[0]

    def close(self) -> None:
        self._database.close()

    def _ensure_table(self) -> None:
        if self._opened is None or self._opened != self._file_identity():
            self._database.create([_DOCUMENTS])
            self._opened = self._file_identity()

    def _file_identity(self) -> int | None:
        try:
            return Path(self._database.url.database or "").stat().st_ino
        except OSError:
            return None

    def _column(self, run: Callable[..., Any], statement: str, *parameters: str) -> list[str]:
        return list(
            run(lambda it: self._database.execute(it, statement, *parameters).scalars().all())
        )

    def _rows(self, connection: Connection, keys: Sequence[str]) -> dict[str, tuple[Any, ...]]:
        condition, parameters = self._database.dialect.any_of("key", keys)
        statement = f"SELECT {', '.join(_COLUMNS)} FROM documents WHERE {condition}"
        rows = self._database.execute(connection, statement, *parameters).all()
        return {key: tuple(rest) for key, *rest in rows}
