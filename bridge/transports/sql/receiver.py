"""Claims rows in a way that PHP workers on the same table respect.

PHP takes a row whose `delivered_at` is older than `redeliver_timeout`. So a lease is a
`delivered_at` that is back-dated to become that old just as the lease ends. The owner's token
is the row's first header, where SQL can add, test and remove it without parsing JSON.
"""

import secrets
import threading
import time
from binascii import unhexlify
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from bridge.errors import TransportError, TransportMisconfigured
from bridge.headers import CRASHES
from bridge.transports.base import Delivery
from bridge.transports.sql.clock_watch import ClockWatch
from bridge.transports.sql.listener import Topic
from bridge.transports.sql.rows import CLAIM, ids_in, read_row, unclaimed_headers
from bridge.transports.sql.scan_start import scan_start_for
from bridge.transports.storing import PollingReceiver
from bridge.transports.topology import handled_queue
from bridge.transports.wrapping import RAW_HEADERS, parse_json, to_json

if TYPE_CHECKING:
    from bridge.transports.sql.transport import SqlTransport

_CLEANED_AT_ONCE = 2000
_SMALL_ROW_BYTES = 2000
_BYTES_IN_ONE_STEP = 16_000_000


class SqlReceiver(PollingReceiver):
    def __init__(self, transport: "SqlTransport", queue: str) -> None:
        super().__init__(transport, queue)
        self._transport = transport
        self._options = transport.options
        self._database = transport.database
        self._dialect = transport.database.dialect
        self._execute = transport.database.execute
        self._table = transport.table
        self._update = transport.update
        self._token = f'{{"{CLAIM}":"{secrets.token_hex(8)}",'
        self._without_token = self._dialect.concat(
            "'{'", f"substr(headers, {len(self._token) + 1})"
        )
        self._was_empty = False
        self._expects_small_rows = False
        self._next_cleaning = 0.0
        self._announced = threading.Event()
        self._listens = (
            self._dialect.name == "postgresql"
            and self._options.use_notify
            and self._database.pool.endpoint.may_listen
        )
        self._scan_start = scan_start_for(transport, queue)
        self._clock = ClockWatch(transport, queue) if self._dialect.name == "sqlite" else None

    @property
    def _next_rows(self) -> str:
        conditions = ["queue_name = ?", f"available_at <= {self._dialect.clock()}"]
        if self._clock and self._clock.distrusts_expiry:
            conditions.append("delivered_at IS NULL")
        else:
            conditions.append(self._transport.unclaimed)
        if self._scan_start and self._scan_start.time:
            conditions.append(f"available_at >= '{self._scan_start.time}'")
        rows = f"FROM {self._table} {self._transport.index.hint} WHERE {' AND '.join(conditions)}"
        return f"{rows} ORDER BY available_at, id"

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        try:
            return super().receive(limit, timeout)
        except TransportError:
            self._transport.index.check_soon()
            raise

    def _claim(self, limit: int, timeout: float) -> list[Delivery]:
        if self._options.keep_handled and time.monotonic() >= self._next_cleaning:
            self._clean_handled(self._options.keep_handled)
        self._transport.index.restore_if_due()
        self._announced.clear()
        self._follow_clock()
        if self._scan_start:
            self._scan_start.update()
        # SQLite has one write lock, and an idle worker should not keep taking it.
        if self._was_empty and not self._listens and not self._database.read(self._is_any_ready):
            return []
        deliveries = self._database.write(partial(self._claim_rows, limit))
        self._was_empty = not deliveries
        size = sum(len(delivery.body) for delivery in deliveries)
        self._expects_small_rows = size < len(deliveries) * _SMALL_ROW_BYTES
        return deliveries

    def _is_any_ready(self, connection: Connection) -> bool:
        self._database.tune_for_queue(connection)
        statement = f"SELECT 1 {self._next_rows} LIMIT 1"
        return self._execute(connection, statement, self.queue).first() is not None

    def _claim_rows(self, limit: int, connection: Connection) -> list[Delivery]:
        self._database.tune_for_queue(connection)
        next_rows = f"{self._next_rows} LIMIT {limit} {self._dialect.skip_locked}"
        if self._dialect.name == "sqlite" and self._expects_small_rows:
            rows = self._read_in_one_step(connection, next_rows)
        else:
            statement = f"SELECT {self._transport.columns}, delivered_at IS NOT NULL {next_rows}"
            rows = self._execute(connection, statement, self.queue).all()
        deliveries, plain = [], []
        for row_id, body, headers, was_claimed in rows:
            delivery = read_row(self.queue, row_id, body, headers)
            delivery.redelivered = bool(was_claimed)
            deliveries.append(delivery)
            if not was_claimed and headers.startswith(b'{"') and headers.isascii():
                plain.append(delivery)
            else:
                self._rewrite_claim(connection, delivery, headers)
        if plain:
            with_token = self._dialect.concat("?", "substr(headers, 2)")
            self._execute(
                connection,
                f"{self._update} SET delivered_at = {self._lease_mark()}, "
                f"headers = {with_token} WHERE {ids_in(plain)}",
                self._token,
            )
        return deliveries

    def _read_in_one_step(self, connection: Connection, next_rows: str) -> list[Any]:
        """sqlite3 gives up the GIL at each row, and while handlers run must wait to get it back."""
        before = "sum(length(body)) OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
        statement = (
            "SELECT json_group_array(json_array(id, hex(body), hex(headers), was_claimed)) "
            f"FROM (SELECT *, {before} AS bytes_before FROM "
            f"(SELECT id, body, headers, delivered_at IS NOT NULL AS was_claimed {next_rows})) "
            f"WHERE coalesce(bytes_before, 0) < {_BYTES_IN_ONE_STEP}"
        )
        rows = parse_json(self._execute(connection, statement, self.queue).scalar())
        return [(it[0], unhexlify(it[1]), unhexlify(it[2]), it[3]) for it in rows]

    def _rewrite_claim(
        self, connection: Connection, delivery: Delivery, stored: bytes, **changes: Any
    ) -> None:
        headers = unclaimed_headers(stored) | changes or {RAW_HEADERS: "[]"}
        self._execute(
            connection,
            f"{self._update} SET delivered_at = {self._lease_mark()}, "
            f"headers = ? WHERE {ids_in([delivery])}",
            self._token + to_json(headers).decode()[1:],
        )

    def _lease_mark(self, slack: float = 0) -> str:
        return self._transport.lease_mark(self.lease + slack)

    def _ours(self, deliveries: Sequence[Delivery]) -> str:
        """SQL for the rows that we still hold. PHP leaves our token, but does not back-date."""
        return (
            f"{ids_in(deliveries)} AND substr(headers, 1, {len(self._token)}) = '{self._token}' "
            f"AND delivered_at <= {self._lease_mark(slack=1)}"
        )

    def _follow_clock(self) -> None:
        if self._clock:
            self._clock.adjust()

    @contextmanager
    def _settling(self) -> Iterator[None]:
        """Claims vanish with their table. A worker that kept trying would never fetch again."""
        try:
            self._follow_clock()
            yield
        except TransportMisconfigured as error:
            if not self._database.lacks_table(error):
                raise
            self._transport.forget_setup()

    def _wait(self, timeout: float) -> None:
        if self._listens:
            topic = Topic(self._options.table_name, self.queue)
            self._database.pool.listener.subscribe(self._announced, topic)
            self._announced.wait(timeout)
        else:
            super()._wait(timeout)

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        with self._settling():
            self._ack(deliveries)

    def _ack(self, deliveries: Sequence[Delivery]) -> None:
        if self._options.keep_handled:
            self._database.run(
                f"{self._update} SET queue_name = ?, headers = {self._without_token}, "
                f"available_at = {self._dialect.this_second}, delivered_at = NULL "
                f"WHERE {self._ours(deliveries)}",
                handled_queue(self.queue),
            )
        else:
            self._database.run(self._dialect.delete_by_key(self._table, self._ours(deliveries)))

    def release(self, deliveries: Sequence[Delivery]) -> None:
        with self._settling():
            self._database.run(
                f"{self._update} SET delivered_at = NULL, headers = {self._without_token} "
                f"WHERE {self._ours(deliveries)} {self._transport.notifying}"
            )

    def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        def renew(connection: Connection) -> set[int]:
            self._database.tune_for_queue(connection)
            ours, mark = self._ours(deliveries), self._lease_mark()
            self._execute(connection, f"{self._update} SET delivered_at = {mark} WHERE {ours}")
            kept = self._execute(connection, f"SELECT id FROM {self._table} WHERE {ours}")
            return set(kept.scalars())

        kept: set[int] = set()
        with self._settling():
            kept = self._database.write(renew)
        return [delivery for delivery in deliveries if delivery.receipt not in kept]

    def record_crash(self, delivery: Delivery) -> Delivery | None:
        crashes = {CRASHES: delivery.crashes + 1}

        def record(connection: Connection) -> bool:
            self._database.tune_for_queue(connection)
            stored = self._execute(
                connection,
                f"SELECT {self._dialect.as_bytes('headers')} FROM {self._table} "
                f"WHERE {self._ours([delivery])} {self._dialect.skip_locked}",
            ).scalar()
            if stored is not None:
                self._rewrite_claim(connection, delivery, stored, **crashes)
            return stored is not None

        is_ours = False
        with self._settling():
            is_ours = self._database.write(record)
        if not is_ours:
            return None
        delivery.headers |= crashes
        return delivery

    def _clean_handled(self, age: float) -> None:
        def clean(connection: Connection) -> int:
            oldest = (
                f"SELECT id FROM {self._table} WHERE queue_name = ? "
                f"AND available_at < {self._dialect.clock(-age - 1)} LIMIT {_CLEANED_AT_ONCE}"
            )
            ids = self._execute(connection, oldest, handled_queue(self.queue)).scalars().all()
            self._database.delete_ids(connection, self._transport.tables[0], ids)
            return len(ids)

        if self._database.write(clean) < _CLEANED_AT_ONCE:
            self._next_cleaning = time.monotonic() + min(age, 60)

    def close(self) -> None:
        self._database.pool.listener.unsubscribe(self._announced)
