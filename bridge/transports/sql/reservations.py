"""Keeps listed rows from workers and from other listings, while they are replayed or removed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import Connection

from bridge.transports.base import Delivery
from bridge.transports.sql.rows import ids_in

if TYPE_CHECKING:
    from bridge.transports.sql.transport import SqlTransport


class _Change(NamedTuple):
    """A row's `delivered_at` before its reservation, and during it."""

    before: Any
    during: Any


class Reservations:
    """A reservation is a lease without an owner's token, so it expires as any lease does."""

    def __init__(self, transport: "SqlTransport") -> None:
        self._transport = transport
        self._database = transport.database
        self._changes: dict[Delivery, _Change] = {}

    def make(self, deliveries: Sequence[Delivery], seconds: float) -> list[Delivery]:
        if not deliveries:
            return []
        transport, table = self._transport, self._transport.table
        lease_mark = transport.lease_mark(seconds)

        def reserve(connection: Connection) -> dict[Delivery, _Change]:
            run = self._database.run_on(connection)
            self._database.tune_for_queue(connection)
            rows = run(
                f"SELECT id, queue_name, delivered_at FROM {table} WHERE {ids_in(deliveries)} "
                f"AND {transport.unclaimed} {self._database.dialect.skip_locked}"
            )
            # With `keep_handled`, a row that was handled meanwhile is in another queue.
            before = {(row_id, queue): delivered_at for row_id, queue, delivered_at in rows}
            free = [found for found in deliveries if (found.receipt, found.queue) in before]
            if not free:
                return {}
            run(f"{transport.update} SET delivered_at = {lease_mark} WHERE {ids_in(free)}")
            [(during,)] = run(f"SELECT delivered_at FROM {table} WHERE {ids_in(free[:1])}")
            return {ours: _Change(before[ours.receipt, ours.queue], during) for ours in free}

        changes = self._database.write(reserve)
        self._changes.update(changes)
        return list(changes)

    def end(self, deliveries: Sequence[Delivery]) -> None:
        """Restore the rows, so that one which may have crashed a worker is still known as such."""
        alike: dict[_Change, list[Delivery]] = defaultdict(list)
        for delivery in deliveries:
            alike[self._changes.pop(delivery)].append(delivery)
        for change, group in alike.items():
            self._database.run(
                f"{self._transport.update} SET delivered_at = ? "
                f"WHERE {ids_in(group)} AND delivered_at = ? {self._transport.notifying}",
                change.before,
                change.during,
            )
