"""What differs between the three databases."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import ceil
from typing import Any

from sqlalchemy import Connection, Insert, Table
from sqlalchemy.dialects import mysql, postgresql, sqlite

from bridge.errors import MessageRejected, TransportError, TransportMisconfigured

#: MariaDB turns a list of 1000 values into a join, for which it may scan the table.
LONGEST_IN_LIST = 900

# A queue's statistics are always stale, so the planner takes a backlog for a few rows.
_PREFER_INDEX = "SET LOCAL enable_sort = off; SET LOCAL jit = off"


class Dialect(ABC):
    name: str
    driver: str
    async_driver: str
    default_port: int | None
    placeholder = "%s"
    skip_locked = "FOR UPDATE SKIP LOCKED"
    has_row_locks = True
    #: For our own statements. MySQL's default locks gaps, and so makes senders wait for claims.
    isolation_level: str | None = "READ COMMITTED"
    #: Starts a transaction on a connection that commits each statement by itself.
    begin: str | None = "BEGIN"
    #: The database's clock in UTC, cut to the second as PHP writes it.
    this_second: str

    @abstractmethod
    def clock(self, offset: float = 0) -> str:
        """SQL for the database's clock in UTC, plus seconds."""

    def concat(self, left: str, right: str) -> str:
        return f"{left} || {right}"

    @abstractmethod
    def as_bytes(self, column: str) -> str:
        """SQL that reads a text column undecoded, so that bad text cannot fail a whole claim."""

    def any_of(self, column: str, values: Sequence[Any]) -> tuple[str, list[Any]]:
        """A condition that the column has one of the values, and its parameters."""
        return f"{column} IN ({', '.join('?' * len(values))})", list(values)

    def update_by_key(self, table: str) -> str:
        """The start of an UPDATE whose condition lists primary keys. It waits for no other row."""
        return f"UPDATE {table}"

    def delete_by_key(self, table: str, condition: str) -> str:
        """As `update_by_key`, a whole DELETE. The table must have a `queue_name`."""
        return f"DELETE FROM {table} WHERE {condition}"

    def upsert(self, key: Sequence[str], updated: Sequence[str]) -> str:
        """The end of an INSERT that updates these columns where the key exists."""
        assignments = ", ".join(f"{column} = excluded.{column}" for column in updated)
        return f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {assignments}"

    def lock_existing(self, key: Sequence[str]) -> str:
        """The end of an INSERT that locks the row, and writes nothing, where the key exists."""
        return f"{self.upsert(key, key[:1])} WHERE false"

    @abstractmethod
    def differs(self, old: str, new: str) -> str:
        """Compared exactly: a change of case counts, and so does one to or from NULL."""

    @abstractmethod
    def insert_if_absent(self, table: Table) -> Insert: ...

    def notifying(self, channel: str) -> str:
        """The end of a statement that wakes the idle workers of the rows' queues."""
        return ""

    def prefer_index(self, connection: Connection) -> None:  # noqa: B027
        """In this transaction, read in index order."""

    def guard_queue(self, connection: Connection, most_idle: float) -> None:  # noqa: B027
        """As `prefer_index`, and have the server end the transaction if we fall silent that long.

        A locked table soon counts as contention, so that other tables get a turn at the pool.
        """

    def is_demoted(self, error: BaseException) -> bool:
        """The server is a replica now, and a new connection may reach the primary."""
        return False

    @abstractmethod
    def is_contention(self, error: BaseException) -> bool:
        """A deadlock or the like, after which the same statements may well succeed."""

    @abstractmethod
    def is_unavailable(self, error: BaseException) -> bool:
        """The server is down, busy or full."""

    @abstractmethod
    def is_missing_table(self, error: BaseException) -> bool: ...

    def classify(self, error: BaseException) -> type[TransportError]:
        return TransportMisconfigured if self.is_missing_table(error) else TransportError


class Sqlite(Dialect):
    name = "sqlite"
    driver = "sqlite"
    async_driver = "sqlite+aiosqlite"
    default_port = None
    placeholder = "?"
    skip_locked = ""
    has_row_locks = False
    isolation_level = None
    begin = None  # Its connector begins every transaction.
    this_second = "datetime('now')"

    def clock(self, offset: float = 0) -> str:
        return f"strftime('%Y-%m-%d %H:%M:%f', 'now', '{offset:.3f} seconds')"

    def as_bytes(self, column: str) -> str:
        return f"CAST({column} AS BLOB)"

    def differs(self, old: str, new: str) -> str:
        return f"{old} IS NOT {new} COLLATE BINARY"

    def insert_if_absent(self, table: Table) -> Insert:
        return sqlite.insert(table).on_conflict_do_nothing()

    def is_contention(self, error: BaseException) -> bool:
        return "locked" in str(error)

    def is_unavailable(self, error: BaseException) -> bool:
        return any(sign in str(error) for sign in ("locked", "disk"))

    def is_missing_table(self, error: BaseException) -> bool:
        return "no such table" in str(error)

    def classify(self, error: BaseException) -> type[TransportError]:
        if "unable to open" in str(error) or "not a database" in str(error):
            return TransportMisconfigured
        return super().classify(error)


class Postgres(Dialect):
    name = "postgresql"
    driver = "postgresql+psycopg"
    async_driver = "postgresql+psycopg_async"
    default_port = 5432
    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
    this_second = "date_trunc('second', timezone('UTC', statement_timestamp()))"

    def clock(self, offset: float = 0) -> str:
        return f"(timezone('UTC', statement_timestamp()) + interval '{offset:.3f} seconds')"

    def as_bytes(self, column: str) -> str:
        return f"convert_to({column}, 'UTF8')"

    def any_of(self, column: str, values: Sequence[Any]) -> tuple[str, list[Any]]:
        return f"{column} = ANY(?)", [list(values)]

    def differs(self, old: str, new: str) -> str:
        # Some types, such as json, have no equality.
        return f"{old}::text IS DISTINCT FROM {new}::text"

    def insert_if_absent(self, table: Table) -> Insert:
        return postgresql.insert(table).on_conflict_do_nothing()

    def notifying(self, channel: str) -> str:
        return f"RETURNING pg_notify('{channel}', queue_name)"

    def is_demoted(self, error: BaseException) -> bool:
        return getattr(error, "sqlstate", None) == "25006"

    def prefer_index(self, connection: Connection) -> None:
        connection.exec_driver_sql(_PREFER_INDEX)

    def guard_queue(self, connection: Connection, most_idle: float) -> None:
        connection.exec_driver_sql(
            f"{_PREFER_INDEX}; SET LOCAL lock_timeout = '1s'; "
            f"SET LOCAL idle_in_transaction_session_timeout = '{ceil(most_idle)}s'"
        )

    def is_contention(self, error: BaseException) -> bool:
        return getattr(error, "sqlstate", None) in ("40001", "40P01", "55P03")

    def is_unavailable(self, error: BaseException) -> bool:
        state = getattr(error, "sqlstate", None)
        if state is None:
            return "connect" in str(error) or "no answer" in str(error)
        return bool(state.startswith(("08", "25006", "40", "53", "55P03", "57P")))

    def is_missing_table(self, error: BaseException) -> bool:
        # Django may use psycopg2, which has another name for it.
        return "42P01" in (getattr(error, "sqlstate", None), getattr(error, "pgcode", None))

    def classify(self, error: BaseException) -> type[TransportError]:
        if "authentication failed" in str(error) or "does not exist" in str(error):
            return TransportMisconfigured
        return super().classify(error)


class Mysql(Dialect):
    name = "mysql"
    driver = "mysql+pymysql"
    async_driver = "mysql+aiomysql"
    default_port = 3306
    this_second = "UTC_TIMESTAMP()"

    def clock(self, offset: float = 0) -> str:
        return f"(UTC_TIMESTAMP(6) + INTERVAL {round(offset * 1e6)} MICROSECOND)"

    def concat(self, left: str, right: str) -> str:
        return f"CONCAT({left}, {right})"

    def as_bytes(self, column: str) -> str:
        return f"CAST(CONVERT({column} USING utf8mb4) AS BINARY)"

    def update_by_key(self, table: str) -> str:
        # Left to choose, MySQL scans a small table, and waits at each row that is not committed.
        return f"UPDATE {table} FORCE INDEX (PRIMARY)"

    def delete_by_key(self, table: str, condition: str) -> str:
        # Only the form for several tables takes a hint. If the statement reads nothing but the
        # key, a scan of that whole key satisfies the hint, so it reads another column too.
        return (
            f"DELETE {table} FROM {table} FORCE INDEX (PRIMARY) "
            f"WHERE {condition} AND length(queue_name) >= 0"
        )

    def upsert(self, key: Sequence[str], updated: Sequence[str]) -> str:
        assignments = ", ".join(f"{column} = VALUES({column})" for column in updated)
        return f"ON DUPLICATE KEY UPDATE {assignments}"

    def lock_existing(self, key: Sequence[str]) -> str:
        return self.upsert(key, key[:1])

    def differs(self, old: str, new: str) -> str:
        return f"NOT ({old} <=> {new} AND CAST({old} AS BINARY) <=> CAST({new} AS BINARY))"

    def insert_if_absent(self, table: Table) -> Insert:
        return mysql.insert(table).prefix_with("IGNORE")

    def guard_queue(self, connection: Connection, most_idle: float) -> None:
        # MySQL has these limits only for a whole session. The pool replaces one that has ended.
        seconds = ceil(most_idle)
        if connection.info.get("most_idle") != seconds:
            connection.exec_driver_sql(
                f"SET SESSION wait_timeout = {seconds}, net_write_timeout = {seconds}, "
                "lock_wait_timeout = 1"
            )
            connection.info["most_idle"] = seconds

    def is_contention(self, error: BaseException) -> bool:
        return error.args[:1] in ((1205,), (1213,))

    def is_demoted(self, error: BaseException) -> bool:
        return error.args[:1] in ((1290,), (1792,), (1836,))

    def is_unavailable(self, error: BaseException) -> bool:
        down = (0, 1040, 1053, 1290, 1927, 2002, 2003, 2006, 2013, 4031)
        return self.is_contention(error) or any(code in down for code in error.args[:1])

    def is_missing_table(self, error: BaseException) -> bool:
        return error.args[:1] == (1146,)

    def classify(self, error: BaseException) -> type[TransportError]:
        if error.args[:1] in ((1044,), (1045,), (1049,), (2026,)):
            return TransportMisconfigured
        return MessageRejected if error.args[:1] == (1153,) else super().classify(error)


DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (Sqlite(), Postgres(), Mysql())
}
DIALECTS |= {"postgres": DIALECTS["postgresql"], "mariadb": DIALECTS["mysql"]}
