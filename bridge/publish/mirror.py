"""The mirror: what each key should hold, and at which version. Deleted keys stay as tombstones."""

import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Index,
    MetaData,
    String,
    Table,
    select,
    update,
)

from bridge.publish.keys import MAX_KEY_BYTES
from bridge.transports.sql.database import Database
from bridge.transports.sql.tables import LONG_TEXT, MYSQL_TABLE, exact_text

METADATA = MetaData()

ENTRIES = Table(
    "messenger_mirror",
    METADATA,
    Column("entry_key", exact_text(MAX_KEY_BYTES), primary_key=True),
    Column("resource", exact_text(100), nullable=False),
    Column("owner", exact_text(255), nullable=False),
    Column("version", BigInteger, nullable=False),
    Column("data", LONG_TEXT),
    Column("structured_data", LONG_TEXT),
    # The owner leads, or a planner with stale statistics reads all of a resource for each batch.
    Index("messenger_mirror_owner", "owner", "resource"),
    **MYSQL_TABLE,
)
#: A row to lock for each entity, since one that is deleted or unpublished has no other.
SUBJECTS = Table(
    "messenger_mirror_subjects",
    METADATA,
    Column("resource", exact_text(100), primary_key=True),
    Column("owner", exact_text(255), primary_key=True),
    **MYSQL_TABLE,
)
#: The epoch, and the token last seen in the target of each resource.
STATE = Table(
    "messenger_mirror_state",
    METADATA,
    Column("name", String(190), primary_key=True),
    Column("value", String(255), nullable=False),
    **MYSQL_TABLE,
)

_COLUMNS = ("entry_key", "owner", "version", "data", "structured_data")
_EPOCH_ORIGIN = 1_700_000_000


class Row(NamedTuple):
    key: str
    owner: str
    version: int
    #: None in a tombstone.
    data: str | None
    structured_data: str | None = None


class Mirror:
    """The rows of one resource. Every method works in the caller's transaction."""

    def __init__(self, database: Database, resource: str) -> None:
        self._database = database
        self._resource = resource

    def lock_subjects(self, connection: Connection, owners: Collection[str]) -> None:
        if self._database.dialect.has_row_locks:
            key, rows = ("resource", "owner"), [(self._resource, it) for it in sorted(owners)]
            locking = self._database.dialect.lock_existing(key)
            self._database.insert_rows(connection, SUBJECTS, key, rows, locking)

    def owned_by(
        self, connection: Connection, owners: Collection[str], *, with_tombstones: bool = False
    ) -> dict[str, Row]:
        """Nobody else changes a live row while its owner is locked."""
        return self._select(
            connection, "owner", owners, "" if with_tombstones else "AND data IS NOT NULL"
        )

    def with_keys(
        self, connection: Connection, keys: Collection[str], *, lock: bool = False
    ) -> dict[str, Row]:
        locking = "FOR UPDATE" if lock and self._database.dialect.has_row_locks else ""
        return self._select(connection, "entry_key", keys, f"ORDER BY entry_key {locking}")

    def page_after(self, connection: Connection, key: str, limit: int) -> list[Row]:
        self._database.dialect.prefer_index(connection)
        rows = self._database.execute(
            connection,
            f"SELECT {', '.join(_COLUMNS)} FROM {ENTRIES.name} WHERE resource = ? "
            f"AND entry_key > ? ORDER BY entry_key LIMIT {limit}",
            *(self._resource, key),
        )
        return list(map(Row._make, rows.all()))

    def count(self, connection: Connection) -> int:
        statement = f"SELECT count(*) FROM {ENTRIES.name} WHERE resource = ?"
        return int(self._database.execute(connection, statement, self._resource).scalar_one())

    def add(self, connection: Connection, rows: Sequence[Row]) -> None:
        """Raises `IntegrityError` if another transaction has added one of the keys meanwhile."""
        self._write(connection, rows, "")

    def replace(self, connection: Connection, rows: Sequence[Row]) -> None:
        self._write(connection, rows, self._database.dialect.upsert(["entry_key"], _COLUMNS[1:]))

    def _write(self, connection: Connection, rows: Sequence[Row], on_conflict: str) -> None:
        values = [(*row, self._resource) for row in sorted(rows)]
        self._database.insert_rows(
            connection, ENTRIES, (*_COLUMNS, "resource"), values, on_conflict
        )

    def _select(
        self, connection: Connection, column: str, values: Collection[str], rest: str
    ) -> dict[str, Row]:
        found: dict[str, Row] = {}
        listed = sorted(values)
        for first in range(0, len(listed), 5000):
            condition, parameters = self._database.dialect.any_of(
                column, listed[first : first + 5000]
            )
            # A key names its resource already, and the extra condition would only tempt a planner.
            if column == "owner":
                condition, parameters = (
                    f"resource = ? AND {condition}",
                    [self._resource, *parameters],
                )
            statement = f"SELECT {', '.join(_COLUMNS)} FROM {ENTRIES.name} WHERE {condition} {rest}"
            rows: Any = self._database.execute(connection, statement, *parameters).all()
            found |= {row[0]: Row._make(row) for row in rows}
        return found


class State:
    def __init__(self, database: Database) -> None:
        self._database = database

    def epoch(self, connection: Connection) -> int:
        """Held until the commit, so that raising it waits for everyone who uses the old one."""
        value = connection.scalar(self._value_of("epoch").with_for_update(read=True))
        return int(value or self._locked(connection, "epoch", str(_epoch_of_now())))

    def raise_epoch(self, connection: Connection, above: int) -> bool:
        """False if someone else has raised it already."""
        if int(self._locked(connection, "epoch", str(above))) > above:
            return False
        self._set(connection, "epoch", str(max(above + 1, _epoch_of_now())))
        return True

    def token(self, connection: Connection, resource: str) -> str | None:
        token: str | None = connection.scalar(self._value_of(f"token:{resource}"))
        return token

    def swap_token(self, connection: Connection, resource: str, token: str) -> bool:
        """False if it is the recorded one already."""
        if self._locked(connection, f"token:{resource}", "") == token:
            return False
        self._set(connection, f"token:{resource}", token)
        return True

    def _value_of(self, name: str) -> Any:
        return select(STATE.c.value).where(STATE.c.name == name)

    def _locked(self, connection: Connection, name: str, initial: str) -> str:
        locking = self._value_of(name).with_for_update()
        if (value := connection.scalar(locking)) is None:
            insert = self._database.dialect.insert_if_absent(STATE)
            connection.execute(insert, {"name": name, "value": initial})
            value = connection.scalar(locking)
        return str(value)

    def _set(self, connection: Connection, name: str, value: str) -> None:
        connection.execute(update(STATE).where(STATE.c.name == name).values(value=value))


def _epoch_of_now() -> int:
    """A clock, because a new or restored database cannot know which epochs came before it."""
    return int(time.time()) - _EPOCH_ORIGIN
