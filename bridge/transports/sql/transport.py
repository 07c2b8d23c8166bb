"""Sending to, counting and listing queues in a table."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from sqlalchemy import Connection, Table

from bridge.errors import ConfigError, MessageRejected
from bridge.forking import cached_property
from bridge.routing.topics import Binding
from bridge.text import suggest
from bridge.transports.base import Counts, Delivery, Packet, Receiver, TransportContext
from bridge.transports.dsn import Dsn
from bridge.transports.options import SqlOptions, split_query
from bridge.transports.sql.bindings import BindingRows
from bridge.transports.sql.database import Database, Run
from bridge.transports.sql.endpoint import Use
from bridge.transports.sql.index import ClaimIndex
from bridge.transports.sql.receiver import SqlReceiver
from bridge.transports.sql.reservations import Reservations
from bridge.transports.sql.rows import ids_in, read_row
from bridge.transports.sql.tables import Traits, bindings_table, messages_table
from bridge.transports.storing import ListingTransport, Placement
from bridge.transports.topology import Topology
from bridge.transports.wrapping import as_text, to_json

_ROWS_PER_STATEMENT = 500
_BYTES_PER_STATEMENT = 1_000_000
_PAGE = 200
#: PHP's `messenger:setup-transports` alters the table, and no error tells us.
_TRAITS_HOLD_SECONDS = 60


class SqlTransport(ListingTransport):
    is_sql = True

    def __init__(self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext) -> None:
        query, database_dsn = _split(dsn, context.connections)
        self.options = SqlOptions.combine(options, query, block=options)
        timeout = self.options.send_timeout
        self.database = Database(database_dsn, context.root, timeout, Use.QUEUES)
        self._sending = self.database.for_use(Use.SENDS, timeout)
        address = self.database.address
        if self.options.table_name != SqlOptions.model_fields["table_name"].default:
            address += f"?table_name={self.options.table_name}"
        super().__init__(address, Topology.of(self.options, "default"))
        self._messages = messages_table(self.options.table_name)
        self._bindings = bindings_table(self._messages)
        self._binding_rows = BindingRows(self.database, self._bindings, self.topology.exchange)
        self._traits: Traits | None = None
        self._traits_expire_at = 0.0
        self.index = ClaimIndex(self.database, self._messages, self.options)
        self.table = self.database.quote(self._messages)
        #: Starts an UPDATE that names its rows by id.
        self.update = self.database.dialect.update_by_key(self.table)
        notifying = self.database.dialect.notifying(self.options.table_name)
        #: Ends a statement that makes rows ready. Without it, PHP's workers can sleep for a minute.
        self.notifying = notifying if self.options.use_notify else ""
        self._reservations = Reservations(self)

    @property
    def traits(self) -> Traits:
        return self._traits or self._read_traits(self.database.run)

    def _read_traits(self, run: Run) -> Traits:
        database, table = self.database, self._messages
        # A caller's snapshot may be older than the table.
        traits = Traits.of(database, table, run) or Traits.of(database, table, database.run)
        if traits is None:
            # Fails as every other statement does if the table is missing.
            database.run(f"SELECT available_at, body FROM {self.table} WHERE 1 = 0")
            return Traits(rounding=1, encoding="ascii")  # Safe for one that was created just now.
        self._traits, self._traits_expire_at = traits, time.monotonic() + _TRAITS_HOLD_SECONDS
        return traits

    def _refresh_traits(self, run: Run) -> None:
        if time.monotonic() >= self._traits_expire_at:
            self._read_traits(run)

    def ensure_setup(self) -> None:
        super().ensure_setup()
        self._refresh_traits(self.database.run)

    def forget_setup(self) -> None:
        super().forget_setup()
        self._traits_expire_at = 0.0

    def send(self, packets: Sequence[Packet]) -> list[Packet]:
        if not self._is_set_up:
            # Apart from the send, which then sets up again if a failover comes between the two.
            self.ensure_setup()
        return super().send(packets)

    def send_within(self, connection: Connection, packets: Sequence[Packet]) -> list[Packet]:
        try:
            return self._send_within(connection, packets)
        except Exception as error:
            if not self.database.lacks_table(error):
                raise
            self.forget_setup()
            if self.database.dialect.name == "postgresql":
                raise  # The error has ended the caller's transaction. The next one succeeds.
        return self._send_within(connection, packets)

    def _send_within(self, connection: Connection, packets: Sequence[Packet]) -> list[Packet]:
        if self.database.dialect.name != "sqlite":
            self.database.within(connection, self._ensure_setup_within)
        return self.database.within(connection, partial(self._route_and_insert, packets))

    def _ensure_setup_within(self, connection: Connection) -> None:
        """Look through the caller's connection: such callers may hold all that a pooler has."""
        run = self.database.run_on(connection)
        if not self._is_set_up and self.database.dialect.name == "postgresql":
            self._is_set_up = self._is_declared(run)
        super().ensure_setup()
        self._refresh_traits(run)

    def _is_declared(self, run: Run) -> bool:
        for table in self.tables:
            [(found,)] = run("SELECT to_regclass(?)::text", self.database.quote(table))
            if not found:
                return False
        wanted = self.topology.bindings
        return not wanted or wanted.issubset(self._binding_rows.read(run))

    def can_join(self, database_url: Any) -> bool:
        return self.database.is_reached_by(database_url)

    def receiver(self, queue: str) -> Receiver:
        return SqlReceiver(self, queue)

    def count(self, queue: str) -> Counts:
        if not self.database.has(self._messages):
            return Counts()
        statement = f"SELECT {self._state}, count(*) FROM {self.table} WHERE {_LIVE} GROUP BY 1"
        states = dict(self._fetch(statement, queue))
        return Counts(*(states.get(state, 0) for state in ("ready", "delayed", "in progress")))

    def age_of_oldest(self, queue: str) -> float:
        if not self.database.has(self._messages):
            return 0
        columns = f"available_at, {self.database.dialect.clock()}"
        statement = f"SELECT {columns} FROM {self.table} WHERE {_LIVE} ORDER BY 1 LIMIT 1"
        for times in self._fetch(statement, queue):
            due, now = (datetime.fromisoformat(str(it)) for it in times)
            return max((now - due).total_seconds(), 0)
        return 0

    def setup(self) -> None:
        super().setup()
        self.index.build()

    def close(self) -> None:
        self.database.close()

    @property
    def unclaimed(self) -> str:
        """SQL: no worker holds the row, by the rule that PHP workers apply too."""
        expired = self.database.dialect.clock(-self.options.redeliver_timeout)
        return f"(delivered_at IS NULL OR delivered_at < {expired})"

    def lease_mark(self, seconds: float) -> str:
        """SQL: the `delivered_at` that keeps a row claimed for that long."""
        offset = seconds + self.traits.rounding - self.options.redeliver_timeout
        return self.database.dialect.clock(offset)

    @property
    def columns(self) -> str:
        as_bytes = self.database.dialect.as_bytes
        return f"id, {as_bytes('body')}, {as_bytes('headers')}"

    @property
    def _state(self) -> str:
        return (
            f"CASE WHEN NOT {self.unclaimed} THEN 'in progress' "
            f"WHEN available_at > {self.database.dialect.clock()} THEN 'delayed' ELSE 'ready' END"
        )

    @property
    def tables(self) -> list[Table]:
        return [self._messages, self._bindings] if self.topology.exchange else [self._messages]

    def _create(self) -> None:
        self.database.create(self.tables)

    def _route_and_insert(self, packets: Sequence[Packet], connection: Connection) -> list[Packet]:
        run, rows = self.database.run_on(connection), self._binding_rows
        if not self._is_set_up:
            # The caller may hold SQLite's only write lock, and may yet roll our tables back.
            for statement in self._definitions:
                run(statement)
            if self.topology.bindings:
                rows.add(run, self.topology.bindings)
        placements, unrouted = self.place(
            packets, partial(rows.version, run), partial(rows.read, run)
        )
        for insert in self._inserts(placements):
            run(*insert)
        return unrouted

    @cached_property
    def _definitions(self) -> list[str]:
        return [statement for it in self.tables for statement in self.database.definition(it)]

    def _store(self, placements: Sequence[Placement]) -> None:
        database, inserts = self._sending, list(self._inserts(placements))
        if len(inserts) == 1:
            database.run(*inserts[0])
        else:
            database.write(lambda it: [database.execute(it, *insert) for insert in inserts])

    def _inserts(self, placements: Sequence[Placement]) -> Iterator[list[str]]:
        """Each is a statement, followed by its parameters."""
        dialect, traits = self.database.dialect, self.traits
        now = dialect.this_second
        rows: list[str] = []
        values: list[str] = []
        size = 0
        for queue, packet in placements:
            body, headers = as_text(packet.body, packet.headers, traits.encoding)
            header_text = to_json(headers).decode()
            if len(packet.body) > _BYTES_PER_STATEMENT / 4:
                _require_fit(traits, body + header_text)
            if rows and (
                len(rows) == _ROWS_PER_STATEMENT or size + len(body) > _BYTES_PER_STATEMENT
            ):
                yield [self._insert_of(rows), *values]
                rows, values, size = [], [], 0
            due = dialect.clock(packet.delay / 1000 + traits.rounding) if packet.delay else now
            rows.append(f"(?, ?, ?, {now}, {due})")
            values += (body, header_text, queue)
            size += len(body) + len(header_text)
        if rows:
            yield [self._insert_of(rows), *values]

    def _insert_of(self, rows: list[str]) -> str:
        target = f"{self.table} (body, headers, queue_name, created_at, available_at)"
        return f"INSERT INTO {target} VALUES {', '.join(rows)} {self.notifying}"

    def _bindings_version(self) -> object:
        return self._binding_rows.version(self.database.run)

    def _read_bindings(self) -> list[Binding]:
        return self._binding_rows.read(self.database.run)

    def _bind(self, bindings: Collection[Binding]) -> None:
        if set(bindings).difference(self._read_bindings()):
            self.database.write(
                lambda it: self._binding_rows.add(self.database.run_on(it), bindings)
            )

    def _unbind(self, bindings: Collection[Binding]) -> None:
        self.database.write(
            lambda it: self._binding_rows.remove(self.database.run_on(it), bindings)
        )

    def _list(self, queue: str) -> Iterator[Delivery]:
        if not self.database.has(self._messages):
            return
        [(last_id,)] = self._fetch(f"SELECT max(id) FROM {self.table}")
        after: tuple[Any, int] = ("1970-01-01 00:00:00", 0)
        while rows := self._fetch(
            f"SELECT {self.columns}, available_at, {self._state} FROM {self.table} "
            f"WHERE {_LIVE} AND id <= ? AND available_at >= ? AND (available_at > ? OR id > ?) "
            f"ORDER BY available_at, id LIMIT {_PAGE}",
            *(queue, last_id or 0, after[0], *after),
        ):
            for row_id, body, headers, available_at, state in rows:
                delivery = read_row(queue, row_id, body, headers)
                delivery.state, after = state, (available_at, row_id)
                yield delivery

    def _reserve(self, deliveries: Sequence[Delivery], seconds: float) -> Sequence[Delivery]:
        return self._reservations.make(deliveries, seconds)

    def _unreserve(self, deliveries: Sequence[Delivery]) -> None:
        self._reservations.end(deliveries)

    def _remove(self, deliveries: Sequence[Delivery]) -> None:
        self.database.run(self.database.dialect.delete_by_key(self.table, ids_in(deliveries)))

    def _fetch(self, statement: str, *parameters: Any) -> list[Any]:
        def fetch(connection: Connection) -> list[Any]:
            self.database.tune_for_queue(connection)
            return list(self.database.execute(connection, statement, *parameters).all())

        return self.database.read(fetch)


# On MySQL, Symfony marks an acknowledged row with the year 9999 and deletes it later.
_LIVE = "queue_name = ? AND (delivered_at IS NULL OR delivered_at < '9999-01-01')"


def _require_fit(traits: Traits, text: str) -> None:
    """MySQL drops the connection over a statement that is too long, which looks like an outage."""
    if traits.max_statement_bytes:
        size = len(text.encode()) + sum(map(text.count, "\"'\\\n\r\x1a")) + 1000
        if size > traits.max_statement_bytes:
            raise MessageRejected(
                f"The message needs a statement of {size} bytes, and the server takes "
                f"{traits.max_statement_bytes}. Raise its max_allowed_packet."
            )


def _split(dsn: Dsn, connections: Mapping[str, str]) -> tuple[Mapping[str, Any], Dsn]:
    """Separate our options from the DSN of the database, whose driver takes the other ones."""
    if dsn.scheme == "doctrine":
        name = dsn.hosts[0][0] if dsn.hosts else "default"
        if name not in connections:
            raise ConfigError(
                f"There is no connection '{name}' under `connections:`. "
                + suggest(name, connections)
            )
        return dsn.query, Dsn.parse(connections[name])
    if dsn.scheme == "sqlite":
        return dsn.query, dsn
    ours, others = split_query(dsn.query, SqlOptions)
    return ours, replace(dsn, query=others)
