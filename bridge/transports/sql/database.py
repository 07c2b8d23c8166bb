"""Statements on one database, which wait their turn at its pool and survive a hiccup."""

import random
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from copy import copy
from functools import partial
from math import ceil
from pathlib import Path
from threading import get_ident
from typing import Any, Self, TypeVar, cast

from sqlalchemy import URL, Connection, Table, inspect
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.schema import CreateIndex, CreateTable

from bridge.errors import TransportError
from bridge.transports.drivers import Translating
from bridge.transports.dsn import Dsn
from bridge.transports.sql.connectors import statement_timeout
from bridge.transports.sql.dialects import LONGEST_IN_LIST
from bridge.transports.sql.endpoint import Use
from bridge.transports.sql.lenders import Lender
from bridge.transports.sql.permits import NoFreeConnection
from bridge.transports.sql.pool import pool_for
from bridge.transports.sql.urls import endpoint_of, lead_to_one_database

Result = TypeVar("Result")
#: Takes SQL whose parameters are written as `?`, and then those. Returns the rows.
Run = Callable[..., list[Any]]


class Database:
    """It owns no connection: all that have the same DSN borrow from one pool."""

    def __init__(self, dsn: Dsn, root: Path, timeout: float = 30, use: Use = Use.FEATURES) -> None:
        endpoint = endpoint_of(dsn, root)
        self.dialect = endpoint.dialect
        self.url = endpoint.url
        self.address = endpoint.address
        self.timeout = timeout
        self.pool = pool_for(endpoint)
        self._use = use
        compiler_class: Any = self.url.get_dialect()
        self._compiler = compiler_class(dbapi=compiler_class.import_dbapi())
        self._driver_error: type[Exception] = self._compiler.loaded_dbapi.Error
        self._translating = Translating(
            self.address, (SQLAlchemyError, self._driver_error, OSError), self.dialect.classify
        )

    def for_use(self, use: Use, timeout: float) -> Self:
        """The same database, through another share of its pool."""
        other = copy(self)
        other._use, other.timeout = use, timeout
        return other

    def is_reached_by(self, url: URL) -> bool:
        """Whether another engine's URL leads to this very database."""
        return lead_to_one_database(self.pool.endpoint, url)

    def write(self, work: Callable[[Connection], Result]) -> Result:
        """Run the work in a transaction. It is run again after a deadlock or a lost connection."""
        return self._outlast_hiccups(partial(self._transact, work, read_only=False))

    def read(self, work: Callable[[Connection], Result]) -> Result:
        return self._outlast_hiccups(partial(self._transact, work, read_only=True))

    def run(self, statement: str, *parameters: Any) -> list[Any]:
        """Run one statement that commits by itself, and return its rows.

        It goes straight to the driver: a transaction would take two more round trips, and
        SQLAlchemy's part in it as long again.
        """
        statement = statement.replace("?", self.dialect.placeholder)
        return self._outlast_hiccups(partial(self._run_directly, statement, parameters))

    def run_on(self, connection: Connection) -> Run:
        """The counterpart of `run` for a transaction."""

        def run(statement: str, *parameters: Any) -> list[Any]:
            result = self.execute(connection, statement, *parameters)
            return list(result.all()) if result.returns_rows else []

        return run

    def _outlast_hiccups(self, act: Callable[[], Result]) -> Result:
        deadline = time.monotonic() + self.timeout
        may_reconnect = True
        with self._translating:
            while True:
                try:
                    return self._in_turn(deadline, act)
                except (DBAPIError, self._driver_error) as error:
                    if time.monotonic() >= deadline:
                        raise
                    if self.dialect.is_contention(getattr(error, "orig", error)):
                        time.sleep(random.uniform(0, 0.005))
                    elif may_reconnect and getattr(error, "connection_invalidated", False):
                        may_reconnect = False
                        self.close()  # The other idle connections have probably died too.
                    else:
                        raise

    def _in_turn(self, deadline: float, act: Callable[[], Result]) -> Result:
        permits, thread = self.pool.permits[self._use], get_ident()
        if thread in permits.holders:
            return act()  # To wait while holding a permit could be to wait for ourselves.
        patience = min(deadline - time.monotonic(), self.pool.endpoint.pool_timeout or self.timeout)
        permits.acquire(patience)
        token = statement_timeout.set(self._statement_timeout(deadline))
        try:
            permits.holders.add(thread)
            return act()
        finally:
            permits.holders.discard(thread)
            permits.release()
            statement_timeout.reset(token)

    def _statement_timeout(self, deadline: float) -> float:
        if self._use is Use.FEATURES:
            return self.timeout  # A long wait for a turn must not fail a chunk's slow statement.
        # In tenths, because MySQL's driver makes a system call whenever it changes.
        return max(ceil((deadline - time.monotonic()) * 10), 1) / 10

    def _transact(self, work: Callable[[Connection], Result], read_only: bool) -> Result:
        engine = self.pool.engine("features" if self._use is Use.FEATURES else "queues")
        with engine.connect().execution_options(read_only=read_only) as lent, lent.begin():
            return work(lent)

    def _run_directly(self, statement: str, parameters: Sequence[Any]) -> list[Any]:
        lender = cast(Lender, self.pool.engine("queues").pool)
        entry = lender.lend()
        try:
            if (cursor := entry.info.get("cursor")) is None:
                cursor = entry.info["cursor"] = cast(Any, entry.dbapi_connection).cursor()
            cursor.execute(statement, parameters)
            return list(cursor.fetchall()) if statement.startswith("SELECT") else []
        except self._driver_error as error:
            if self.dialect.is_contention(error):
                raise
            is_broken = self._compiler.is_disconnect(error, entry.dbapi_connection, None)
            # A late reply on it could be taken for the answer to the next request.
            entry.close()
            is_lost = is_broken or self.dialect.is_demoted(error)
            raise DBAPIError(None, None, error, connection_invalidated=is_lost) from None
        except BaseException:
            entry.close()
            raise
        finally:
            lender.take_back(entry)

    def tune_for_queue(self, connection: Connection) -> None:
        self.dialect.guard_queue(connection, most_idle=self.timeout)

    def is_outage(self, error: TransportError) -> bool:
        """As against a statement that is wrong, which no waiting would mend."""
        cause = error.__cause__
        if isinstance(cause, self._driver_error):
            return self.dialect.is_unavailable(cause)
        return isinstance(cause, NoFreeConnection)

    def lacks_table(self, error: BaseException) -> bool:
        """Whether the driver's error, as SQLAlchemy, Django or we wrap it, is for a lost table."""
        return self.dialect.is_missing_table(error.__cause__ or error)

    def within(self, connection: Connection, work: Callable[[Connection], Result]) -> Result:
        """Run the work once, in the caller's transaction."""
        with self._translating:
            return work(connection)

    def execute(self, connection: Connection, statement: str, *parameters: Any) -> Any:
        """Run SQL whose parameters are written as `?`. Compiling would cost more than it does."""
        statement = statement.replace("?", self.dialect.placeholder)
        return connection.exec_driver_sql(statement, parameters)

    def insert_rows(
        self,
        connection: Connection,
        table: Table,
        columns: Sequence[str],
        rows: Sequence[Sequence[Any]],
        on_conflict: str = "",
    ) -> int:
        """Insert in order, through the driver's quickest way. Returns the driver's row count."""
        if not rows:
            return 0
        opening = f"INSERT INTO {self.quote(table)} ({', '.join(columns)})"
        if self.dialect.name == "postgresql":
            types = (table.c[name].type.compile(connection.dialect) for name in columns)
            arrays = ", ".join(f"%b::{kind.partition('(')[0]}[]" for kind in types)
            statement = f"{opening} SELECT * FROM unnest({arrays}) {on_conflict}"
            by_column = tuple(map(list, zip(*rows, strict=True)))
            return connection.exec_driver_sql(statement, by_column).rowcount
        marks = ", ".join([self.dialect.placeholder] * len(columns))
        statement = f"{opening} VALUES ({marks}) {on_conflict}"
        return connection.exec_driver_sql(statement, list(rows)).rowcount

    def delete_ids(self, connection: Connection, table: Table, ids: Sequence[Any]) -> None:
        for first in range(0, len(ids), LONGEST_IN_LIST):
            condition, values = self.dialect.any_of("id", ids[first : first + LONGEST_IN_LIST])
            statement = self.dialect.delete_by_key(self.quote(table), condition)
            self.execute(connection, statement, *values)

    def quote(self, table: Table) -> str:
        return str(self._compiler.identifier_preparer.format_table(table))

    def definition(self, table: Table) -> list[str]:
        """Statements that create the table and its indexes, unless they exist."""
        parts: list[Any] = [CreateTable(table, if_not_exists=True)]
        parts += [CreateIndex(index, if_not_exists=True) for index in table.indexes]
        return [str(part.compile(dialect=self._compiler)) for part in parts]

    def has(self, table: Table) -> bool:
        if self.dialect.name == "sqlite" and not Path(self.url.database or "").exists():
            return False
        return self.read(lambda connection: inspect(connection).has_table(table.name, table.schema))

    def create(self, tables: Iterable[Table]) -> None:
        self.make_folder()
        for table in tables:
            if not self.has(table):
                self.write(lambda connection, table=table: self._create(connection, table))  # type: ignore[misc]

    def _create(self, connection: Connection, table: Table) -> None:
        try:
            with connection.begin_nested() if self.dialect.name == "postgresql" else nullcontext():
                table.create(connection, checkfirst=True)
        except DBAPIError:
            # Several processes may start at once, and any of them may win.
            if not inspect(connection).has_table(table.name, table.schema):
                raise

    def make_folder(self) -> None:
        if self.dialect.name == "sqlite":
            with self._translating:
                Path(self.url.database or "").parent.mkdir(parents=True, exist_ok=True)

    def close(self) -> None:
        """Close the pool's idle connections. Whoever still uses the database opens new ones."""
        self.pool.stock.close_idle()
