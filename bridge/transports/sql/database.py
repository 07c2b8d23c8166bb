"""One database: its URL, its connections, and statements that survive a hiccup."""

import random
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from sqlalchemy import URL, Connection, Engine, NullPool, Table, create_engine, event, inspect
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.schema import CreateIndex, CreateTable

from bridge.errors import ConfigError, TransportError, require_known
from bridge.forking import at_fork
from bridge.text import suggest
from bridge.transports.drivers import Pool, Translating
from bridge.transports.dsn import Dsn
from bridge.transports.sql.dialects import DIALECTS

Result = TypeVar("Result")
#: Takes SQL whose parameters are written as `?`, and then those. Returns the rows.
Run = Callable[..., list[Any]]

# Doctrine's own additions to a DATABASE_URL. We always speak full UTF-8.
_DOCTRINE_ONLY = ("serverVersion", "charset")
# With ssl_verify_cert or ssl_verify_identity, PyMySQL would drop ssl_ca and the host's check.
_MYSQL_OPTIONS = (
    *("ssl_ca", "ssl_capath", "ssl_cert", "ssl_key", "ssl_cipher", "ssl_check_hostname"),
    *("unix_socket", "init_command", "sql_mode", "collation", "program_name", "bind_address"),
    *("connect_timeout", "read_timeout", "write_timeout"),
)


class _Autocommitting:
    def __init__(self, engine: Engine) -> None:
        connection: Any = engine.raw_connection()
        connection.detach()
        engine.dialect.set_isolation_level(connection.dbapi_connection, "AUTOCOMMIT")
        self._connection, self._cursor = connection, connection.cursor()

    def run(self, statement: str, parameters: Sequence[Any]) -> list[Any]:
        self._cursor.execute(statement, parameters)
        return list(self._cursor.fetchall()) if statement.startswith("SELECT") else []

    def close(self) -> None:
        self._connection.invalidate()


class Database:
    def __init__(self, dsn: Dsn, root: Path, timeout: float = 30) -> None:
        family = dsn.scheme.partition("+")[0]
        if family not in DIALECTS:
            raise ConfigError(f"'{family}://' is no SQL database. {suggest(family, DIALECTS)}")
        self.dialect = DIALECTS[family]
        self.timeout = timeout
        self.url = self._url_of(dsn, root)
        self.address = repr(replace(dsn, scheme=self.dialect.name))
        if family == "sqlite":
            self.address = f"sqlite:///{self.url.database}"
        self._engines: list[Engine] = []
        self._engine = self._queue_engine(max_overflow=-1)
        self._unpooled = self._queue_engine(poolclass=NullPool)
        self._driver_error: type[Exception] = self._engine.dialect.loaded_dbapi.Error
        self._translating = Translating(
            self.address, (SQLAlchemyError, self._driver_error, OSError), self.dialect.classify
        )
        self._autocommitting: Pool[_Autocommitting] = Pool()
        self._reading = self._engine.execution_options(read_only=True)
        if family == "sqlite":
            # A child that inherits an open database believes that it holds the parent's locks.
            at_fork("before", self.close)
        at_fork("after_in_child", self._abandon_connections)

    def _url_of(self, dsn: Dsn, root: Path) -> URL:
        name = unquote(dsn.path.removeprefix("/"))
        if self.dialect.name == "sqlite":
            if not dsn.path.startswith("/") or name in ("", ":memory:"):
                raise ConfigError(
                    "An SQLite DSN names a file: sqlite:///var/broker.db under the project root, "
                    "or sqlite:////var/lib/broker.db with four slashes. For no file, use "
                    "in-memory://."
                )
            return URL.create("sqlite", database=str(root / name))
        if len(dsn.hosts) > 1:
            raise ConfigError("A database DSN takes one host. Name the primary, or a proxy.")
        host, port = dsn.hosts[0] if dsn.hosts else (None, None)
        query = {key: value for key, value in dsn.query.items() if key not in _DOCTRINE_ONLY}
        if self.dialect.name == "mysql":
            for option in query:
                require_known("MySQL option", option, _MYSQL_OPTIONS)
            query["charset"] = "utf8mb4"
        return URL.create(self.dialect.driver, dsn.user, dsn.password, host, port, name, query)

    def _create_engine(self, **options: Any) -> Engine:
        engine = create_engine(self.url, **options)
        self.dialect.prepare(engine)

        @event.listens_for(engine, "handle_error")
        def leave_if_demoted(context: Any) -> None:
            context.is_disconnect |= self.dialect.is_demoted(context.original_exception)

        self._engines.append(engine)
        return engine

    def _queue_engine(self, **pool: Any) -> Engine:
        options = self.dialect.queue_engine_options(self.timeout)
        engine = self._create_engine(hide_parameters=True, **options, **pool)
        self.dialect.limit_statements(engine, self.timeout)
        return engine

    def handler_engine(self) -> Engine:
        """An engine for users' own statements: no deadline, and no dead connection lent."""
        self.make_folder()
        return self._create_engine(**self.dialect.handler_engine_options())

    def is_reached_by(self, url: URL) -> bool:
        """Whether another engine's URL leads to this very database."""
        dialect = DIALECTS.get(url.get_backend_name())
        if dialect is None or dialect.name != self.dialect.name:
            return False
        if dialect.name == "sqlite":
            return Path(url.database or "").resolve() == Path(self.url.database or "").resolve()

        def place(url: URL) -> tuple[object, ...]:
            host = None if url.host in ("localhost", "127.0.0.1", "::1") else url.host
            return host, url.port or dialect.default_port, url.database

        return place(url) == place(self.url)

    def write(self, work: Callable[[Connection], Result]) -> Result:
        """Run the work in a transaction. It is run again after a deadlock or a lost connection."""
        return self._attempt(self._engine, work)

    def read(self, work: Callable[[Connection], Result]) -> Result:
        return self._attempt(self._reading, work)

    def run(self, statement: str, *parameters: Any) -> list[Any]:
        """Run one statement that commits by itself, and return its rows.

        It goes straight to the driver: a transaction would take two more round trips, and
        SQLAlchemy's part in it as long again.
        """
        deadline = time.monotonic() + self.timeout
        statement = statement.replace("?", self.dialect.placeholder)
        with self._translating:
            return self._autocommitting.use(
                lambda it: self._outlast_contention(deadline, it.run, statement, parameters),
                lambda: self._outlast_contention(deadline, _Autocommitting, self._unpooled),
                deadline,
            )

    def run_on(self, connection: Connection) -> Run:
        """The counterpart of `run` for a transaction."""

        def run(statement: str, *parameters: Any) -> list[Any]:
            result = self.execute(connection, statement, *parameters)
            return list(result.all()) if result.returns_rows else []

        return run

    def _attempt(self, engine: Engine, work: Callable[[Connection], Result]) -> Result:
        def transact() -> Result:
            with engine.begin() as connection:
                return work(connection)

        deadline = time.monotonic() + self.timeout
        with self._translating:
            try:
                return self._outlast_contention(deadline, transact)
            except DBAPIError as error:
                if not error.connection_invalidated or time.monotonic() >= deadline:
                    raise
            return self._outlast_contention(deadline, transact)

    def _outlast_contention(
        self, deadline: float, act: Callable[..., Result], *args: Any
    ) -> Result:
        while True:
            try:
                return act(*args)
            except (DBAPIError, self._driver_error) as error:
                cause = getattr(error, "orig", error)
                if time.monotonic() >= deadline or not self.dialect.is_contention(cause):
                    raise
            time.sleep(random.uniform(0, 0.005))

    def tune_for_queue(self, connection: Connection) -> None:
        self.dialect.prefer_index(connection, most_idle=self.timeout)

    def is_outage(self, error: TransportError) -> bool:
        """As against a statement that is wrong, which no waiting would mend."""
        cause = error.__cause__
        return isinstance(cause, self._driver_error) and self.dialect.is_unavailable(cause)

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

    def quote(self, table: Table) -> str:
        return self._engine.dialect.identifier_preparer.format_table(table)

    def definition(self, table: Table) -> list[str]:
        """Statements that create the table and its indexes, unless they exist."""
        parts: list[Any] = [CreateTable(table, if_not_exists=True)]
        parts += [CreateIndex(index, if_not_exists=True) for index in table.indexes]
        return [str(part.compile(self._engine)) for part in parts]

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
        self._autocommitting.close()
        for engine in self._engines:
            engine.dispose()

    def _abandon_connections(self) -> None:
        for engine in self._engines:
            engine.dispose(close=False)
