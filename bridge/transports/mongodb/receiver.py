"""Claims documents by writing an owner and the end of a lease into them."""

import secrets
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bridge.headers import CRASHES
from bridge.transports.base import Delivery
from bridge.transports.storing import PollingReceiver
from bridge.transports.wrapping import read_headers

if TYPE_CHECKING:
    from bridge.transports.mongodb.transport import MongoTransport

ORDER = [("available_at", 1), ("_id", 1)]
INDEX = [("queue_name", 1), *ORDER]


class MongoReceiver(PollingReceiver):
    def __init__(self, transport: "MongoTransport", queue: str) -> None:
        super().__init__(transport, queue)
        self._transport = transport
        self._owner = secrets.token_hex(8)
        self._tidy_at = 0.0
        # A poll that names the index fails once that is dropped, and so has it created again.
        self._index = INDEX if transport.topology.options.auto_setup else None

    def _claim(self, limit: int, timeout: float) -> list[Delivery]:
        if time.monotonic() >= self._tidy_at:
            self._transport.finish_fanouts(older_than=self.lease)
            self._tidy_at = time.monotonic() + self.renew_interval
        with self._transport.collection(durable=False) as messages:
            while True:
                now, lease_end = self._transport.clock.now(), self._lease_end()
                unclaimed = in_nobodys_hands(now)
                ready = {"queue_name": self.queue, "available_at": {"$lte": now}, **unclaimed}
                found = messages.find(
                    ready, ["_id"], sort=ORDER, hint=self._index, limit=limit, batch_size=limit
                )
                ids = {"_id": {"$in": [document["_id"] for document in found]}}
                if not ids["_id"]["$in"]:
                    return []
                claim = {"owner": self._owner, "lease_end": lease_end}
                was_claimed = {"was_claimed": {"$gt": ["$lease_end", None]}}
                messages.update_many(ids | unclaimed, [{"$set": claim | was_claimed}])
                # Another worker may have won some of them, or all.
                if won := list(messages.find(ids | claim).batch_size(limit)):
                    won.sort(key=lambda document: (document["available_at"], document["_id"]))
                    return [read_document(document) for document in won]

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        with self._transport.collection(durable=False) as messages:
            messages.delete_many(self._ours(deliveries))

    def release(self, deliveries: Sequence[Delivery]) -> None:
        with self._transport.collection(durable=False) as messages:
            messages.update_many(self._ours(deliveries), {"$unset": {"owner": 1, "lease_end": 1}})

    def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        with self._transport.collection(durable=False) as messages:
            ours = self._ours(deliveries)
            messages.update_many(ours, {"$set": {"lease_end": self._lease_end()}})
            kept = set(messages.distinct("_id", ours))
        return [delivery for delivery in deliveries if delivery.receipt not in kept]

    def record_crash(self, delivery: Delivery) -> Delivery | None:
        with self._transport.collection() as messages:
            change = {"$set": {"crashes": delivery.crashes + 1}}
            if not messages.update_one(self._ours([delivery]), change).matched_count:
                return None
        delivery.headers[CRASHES] = delivery.crashes + 1
        return delivery

    def _ours(self, deliveries: Sequence[Delivery]) -> dict[str, Any]:
        return {"_id": {"$in": [delivery.receipt for delivery in deliveries]}, "owner": self._owner}

    def _lease_end(self) -> int:
        clock = self._transport.clock
        return clock.now() + clock.uncertainty + round(self.lease * 1e6)


def in_nobodys_hands(now: int) -> dict[str, Any]:
    """The condition that no worker has claimed a document, and no listing has reserved it."""
    has_ended = {"$not": {"$gt": now}}
    return {"lease_end": has_ended, "reserved_until": has_ended}


def read_document(document: dict[str, Any]) -> Delivery:
    # Another program's document may hold anything, and is then parked with what it has.
    headers = read_headers(str(document.get("headers", "{}")).encode(errors="replace"))
    body = document.get("body", b"")
    body = body if isinstance(body, bytes) else str(body).encode(errors="replace")
    if "crashes" in document:
        headers[CRASHES] = document["crashes"]
    was_claimed = document.get("was_claimed", False)
    return Delivery(body, headers, document["queue_name"], document["_id"], was_claimed)
