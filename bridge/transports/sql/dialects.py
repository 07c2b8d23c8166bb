"""What differs between the three databases."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import ceil
from typing import Any

from sqlalchemy import Connection, Engine, Insert, Table, event
from sqlalchemy.dialects import mysql, postgresql, sqlite

from bridge.errors import MessageRejected, TransportError, TransportMisconfigured


class Dialect(ABC):
    name: str
    driver: str
    async_driver: str
    default_port: int | None
    placeholder = "%s"
    skip_locked = "FOR UPDATE SKIP LOCKED"
    has_row_locks = True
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

    @abstractmethod
    def queue_engine_options(self, timeout: float) -> dict[str, Any]:
        """`create_engine` arguments that give each statement a deadline."""

    def handler_engine_options(self) -> dict[str, Any]:
        """Handlers queue for a connection, as hundreds at once would exhaust the server."""
        pool = {"pool_size": 10, "max_overflow": 20, "pool_timeout": None}
        return {"pool_pre_ping": True, "hide_parameters": True, **pool}

    def prepare(self, engine: Engine) -> None:  # noqa: B027
        """Add whatever listeners a new engine needs."""

    def notifying(self, channel: str) -> str:
        """The end of a statement that wakes the idle workers of the rows' queues."""
        return ""

    def prefer_index(self, connection: Connection, most_idle: float = 0) -> None:  # noqa: B027
        """In this transaction, read in index order. End it if we fall silent for `most_idle`."""

    def is_demoted(self, error: BaseException) -> bool:
        """The server is a replica now, and a new connection may reach the primary."""
        return False

    def limit_statements(self, engine: Engine, timeout: float) -> None:  # noqa: B027
        """Add a deadline, where the driver has no argument for one."""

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
    this_second = "datetime('now')"

    def clock(self, offset: float = 0) -> str:
        return f"strftime('%Y-%m-%d %H:%M:%f', 'now', '{offset:.3f} seconds')"

    def as_bytes(self, column: str) -> str:
        return f"CAST({column} AS BLOB)"

    def differs(self, old: str, new: str) -> str:
        return f"{old} IS NOT {new} COLLATE BINARY"

    def insert_if_absent(self, table: Table) -> Insert:
        return sqlite.insert(table).on_conflict_do_nothing()

    def queue_engine_options(self, timeout: float) -> dict[str, Any]:
        # SQLite's own waiting soon sleeps 100 ms at a time, so we take over early and try again.
        return {"connect_args": {"timeout": 0.01}}

    def handler_engine_options(self) -> dict[str, Any]:
        return super().handler_engine_options() | {"connect_args": {"timeout": 30}}

    def prepare(self, engine: Engine) -> None:
        @event.listens_for(engine, "connect")
        def configure(connection: Any, _: object) -> None:
            connection.isolation_level = None
            cursor = connection.cursor()
            cursor.execute("PRAGMA journal_mode=WAL")
            cursor.execute("PRAGMA synchronous=FULL")
            cursor.execute("PRAGMA temp_store=MEMORY")  # Or each savepoint writes a file.
            cursor.close()

        @event.listens_for(engine, "begin")
        def lock_at_once(connection: Connection) -> None:
            # A reader that turns writer fails without waiting, if another has written meanwhile.
            if not connection.get_execution_options().get("read_only"):
                connection.exec_driver_sql("BEGIN IMMEDIATE")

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

    def queue_engine_options(self, timeout: float) -> dict[str, Any]:
        # Prepared statements would keep a plan made for an empty table, and break PgBouncer.
        arguments: dict[str, Any] = {"connect_timeout": ceil(timeout), "prepare_threshold": None}
        arguments |= {"client_encoding": "utf8"}
        return {"connect_args": arguments, "isolation_level": "READ COMMITTED"}

    def notifying(self, channel: str) -> str:
        return f"RETURNING pg_notify('{channel}', queue_name)"

    def is_demoted(self, error: BaseException) -> bool:
        return getattr(error, "sqlstate", None) == "25006"

    def prefer_index(self, connection: Connection, most_idle: float = 0) -> None:
        # A queue's statistics are always stale, so the planner takes a backlog for a few rows.
        statement = "SET LOCAL enable_sort = off; SET LOCAL jit = off"
        if most_idle:
            statement += f"; SET LOCAL idle_in_transaction_session_timeout = '{ceil(most_idle)}s'"
        connection.exec_driver_sql(statement)

    def limit_statements(self, engine: Engine, timeout: float) -> None:
        from bridge.transports.sql.postgres import connection_class

        limited = connection_class(timeout)

        @event.listens_for(engine, "do_connect")
        def connect(_: object, __: object, args: Any, kwargs: Any) -> Any:
            return limited.connect(*args, **kwargs)

    def is_contention(self, error: BaseException) -> bool:
        return getattr(error, "sqlstate", None) in ("40001", "40P01")

    def is_unavailable(self, error: BaseException) -> bool:
        state = getattr(error, "sqlstate", None)
        if state is None:
            return "connect" in str(error) or "no answer" in str(error)
        return bool(state.startswith(("08", "25006", "40", "53", "57P")))

    def is_missing_table(self, error: BaseException) -> bool:
        return getattr(error, "sqlstate", None) == "42P01"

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

    def upsert(self, key: Sequence[str], updated: Sequence[str]) -> str:
        assignments = ", ".join(f"{column} = VALUES({column})" for column in updated)
        return f"ON DUPLICATE KEY UPDATE {assignments}"

    def lock_existing(self, key: Sequence[str]) -> str:
        return self.upsert(key, key[:1])

    def differs(self, old: str, new: str) -> str:
        return f"NOT ({old} <=> {new} AND CAST({old} AS BINARY) <=> CAST({new} AS BINARY))"

    def insert_if_absent(self, table: Table) -> Insert:
        return mysql.insert(table).prefix_with("IGNORE")

    def queue_engine_options(self, timeout: float) -> dict[str, Any]:
        limits = dict.fromkeys(["connect_timeout", "read_timeout", "write_timeout"], timeout)
        # The default level locks the gaps between rows, and so makes senders wait for claims.
        return {"connect_args": limits, "isolation_level": "READ COMMITTED"}

    def is_contention(self, error: BaseException) -> bool:
        return error.args[:1] in ((1205,), (1213,))

    def is_demoted(self, error: BaseException) -> bool:
        return error.args[:1] in ((1290,), (1792,), (1836,))

    def is_unavailable(self, error: BaseException) -> bool:
        down = (0, 1040, 1053, 1290, 1927, 2002, 2003, 2006, 2013)
        return self.is_contention(error) or any(code in down for code in error.args[:1])

    def is_missing_table(self, error: BaseException) -> bool:
        return error.args[:1] == (1146,)

    def classify(self, error: BaseException) -> type[TransportError]:
        if error.args[:1] in ((1044,), (1045,), (1049,)):
            return TransportMisconfigured
        return MessageRejected if error.args[:1] == (1153,) else super().classify(error)


DIALECTS: dict[str, Dialect] = {
    "sqlite": Sqlite(),
    "postgres": Postgres(),
    "postgresql": Postgres(),
    "mysql": Mysql(),
    "mariadb": Mysql(),
}
