"""Symfony's table of messages, and our table of bindings beside it."""

from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    DateTime,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    inspect,
)
from sqlalchemy.dialects import mysql

from bridge.errors import ConfigError
from bridge.text import suggest
from bridge.transports.sql.database import Database, Run

MYSQL_TABLE: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_collate": "utf8mb4_bin",
}
PRECISE_TIME = DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql")
LONG_TEXT = Text().with_variant(mysql.LONGTEXT(), "mysql")


def exact_text(length: int) -> String:
    """For keys. PostgreSQL compares bytes several times faster than it compares by a locale."""
    return String(length).with_variant(String(length, collation="C"), "postgresql")


def messages_table(qualified_name: str) -> Table:
    schema, _, name = qualified_name.rpartition(".")
    return Table(
        name,
        MetaData(schema or None),
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("body", LONG_TEXT, nullable=False),
        Column("headers", LONG_TEXT, nullable=False),
        Column("queue_name", String(190), nullable=False),
        Column("created_at", PRECISE_TIME, nullable=False),
        Column("available_at", PRECISE_TIME, nullable=False),
        Column("delivered_at", PRECISE_TIME),
        Index(f"{name}_next", "queue_name", "available_at", "id"),
        sqlite_autoincrement=True,
        # With room on its page for the claimed version of a row, no index needs a new entry.
        postgresql_with={"fillfactor": 45},
        **MYSQL_TABLE,
    )


def bindings_table(messages: Table) -> Table:
    return Table(
        f"{messages.name}_bindings",
        messages.metadata,
        Column("exchange", String(190), primary_key=True),
        Column("queue_name", String(190), primary_key=True),
        Column("binding_key", String(255), primary_key=True),
        **MYSQL_TABLE,
    )


def reflect(connection: Connection, name: str, *columns: str) -> Table:
    """One of the application's tables, which must have these columns."""
    schema, _, short_name = name.rpartition(".")
    inspector = inspect(connection)
    if not inspector.has_table(short_name, schema or None):
        known = inspector.get_table_names(schema or None)
        raise ConfigError(f"There is no table '{name}'. {suggest(short_name, known)}")
    table = Table(short_name, MetaData(schema or None), autoload_with=connection, resolve_fks=False)
    for column in columns:
        if column not in table.c:
            raise ConfigError(f"{name} has no column '{column}'. {suggest(column, table.c.keys())}")
    return table


class Traits(NamedTuple):
    """How the table at hand differs from ours, as one that Doctrine created does."""

    #: Seconds to add to a time in the future, so that rounding never makes it early.
    rounding: float = 0
    #: The text that the body column is sure to hold.
    encoding: str = "utf-8"
    #: The largest statement that the server takes.
    max_statement_bytes: int | None = None

    @classmethod
    def of(cls, database: Database, table: Table, run: Run) -> "Traits | None":
        """None if the table is missing."""
        if database.dialect.name == "sqlite":
            # Its times are text, and its clock is cut to the millisecond.
            return cls(rounding=0.001)
        if database.dialect.name == "postgresql":
            rows = run(
                "SELECT atttypmod FROM pg_attribute "
                "WHERE attrelid = to_regclass(?) AND attname = 'available_at'",
                database.quote(table),
            )
            return cls(rounding=1 if rows[0][0] == 0 else 0) if rows else None
        rows = run(
            "SELECT character_set_name, datetime_precision, @@max_allowed_packet "
            "FROM information_schema.columns WHERE table_schema = COALESCE(?, DATABASE()) "
            "AND table_name = ? AND column_name IN ('available_at', 'body') ORDER BY column_name",
            table.schema,
            table.name,
        )
        if len(rows) < 2:
            return None
        (_, precision, max_packet), (charset, _, _) = rows
        return cls(0 if precision else 1, "utf-8" if charset == "utf8mb4" else "ascii", max_packet)
