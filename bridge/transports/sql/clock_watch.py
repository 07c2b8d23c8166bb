"""Keeps an SQLite queue right when the machine's clock, which is also SQLite's, is stepped."""

import time
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from bridge.transports.sql.rows import CLAIM

if TYPE_CHECKING:
    from bridge.transports.sql.transport import SqlTransport

#: A smaller change is drift, or the rounding of a time to whole seconds.
_STEP_SECONDS = 1


class ClockWatch:
    def __init__(self, transport: "SqlTransport", queue: str) -> None:
        self._transport = transport
        self._database = transport.database
        self._queue = queue
        self._offset: float | None = None
        self._distrusted_until = 0.0

    @property
    def distrusts_expiry(self) -> bool:
        """A step forward ends every lease at once, so their owners get time to renew them."""
        return time.monotonic() < self._distrusted_until

    def adjust(self) -> None:
        offset = time.time() - time.monotonic()
        if self._offset is None:
            # The step may have come while no worker was running.
            if self._database.run(f"SELECT 1 FROM {self._future_rows} LIMIT 1", self._queue):
                self._database.write(self._move_back)
        elif offset < self._offset - _STEP_SECONDS:
            self._database.write(self._move_back)
        elif offset > self._offset + _STEP_SECONDS:
            self._distrusted_until = time.monotonic() + self._transport.options.lease
        self._offset = offset

    @property
    def _future_rows(self) -> str:
        """SQL: the rows that, by the clock, have not even been sent yet."""
        future = self._database.dialect.clock(_STEP_SECONDS)
        return (
            f"{self._transport.table} WHERE queue_name = ? "
            f"AND available_at > {future} AND created_at > {future}"
        )

    def _move_back(self, connection: Connection) -> None:
        """Date them just ahead of what was sent since. A delay starts anew, and is never early."""
        run, table = self._database.run_on(connection), self._transport.table
        dialect, future_rows = self._database.dialect, self._future_rows
        [(sent_at,)] = run(
            f"SELECT coalesce(min(created_at), {dialect.this_second}) FROM {table} "
            f"WHERE queue_name = ? AND id > (SELECT max(id) FROM {future_rows})",
            self._queue,
            self._queue,
        )
        due_at = (
            "CASE WHEN available_at <= created_at THEN ? ELSE strftime('%Y-%m-%d %H:%M:%f', "
            "julianday('now') + julianday(available_at) - julianday(created_at)) END"
        )
        run(
            f"UPDATE {table} SET created_at = ?, available_at = {due_at} "
            f"WHERE id IN (SELECT id FROM {future_rows})",
            sent_at,
            sent_at,
            self._queue,
        )
        lease_mark = self._transport.lease_mark(self._transport.options.lease)
        run(
            f"UPDATE {table} SET delivered_at = {lease_mark} "
            f"WHERE queue_name = ? AND delivered_at > {lease_mark} AND headers LIKE ?",
            self._queue,
            f'{{"{CLAIM}"%',
        )
