"""Consumes one stream as a member of its group."""

import logging
import time
from collections.abc import Sequence
from math import ceil
from typing import TYPE_CHECKING

from redis import ResponseError

from bridge.headers import CRASHES
from bridge.transports.base import Delivery
from bridge.transports.redis import scripts
from bridge.transports.redis.layout import consumer_name, keys_of, position, read_entry
from bridge.transports.storing import PollingReceiver

if TYPE_CHECKING:
    from bridge.transports.redis.transport import RedisTransport

logger = logging.getLogger(__name__)

#: On a stream with several groups, names the one group that a retry or replay is for.
ONLY_FOR = "X-Bridge-Redis-Group"

# Symfony 5.4 reads redeliver_timeout as milliseconds, and so takes any entry idle for 3.6 s.
_LONGEST_RENEW_INTERVAL = 2
_RECLAIM_INTERVAL = 0.1
#: A consumer of ours that holds nothing is deleted after this long a silence.
_FORGOTTEN_AFTER_MS = 60_000


class RedisReceiver(PollingReceiver):
    def __init__(self, transport: "RedisTransport", queue: str) -> None:
        super().__init__(transport, queue)
        self.renew_interval = min(self.renew_interval, _LONGEST_RENEW_INTERVAL)
        self._transport = transport
        self._group = transport.options.group
        self._consumer = consumer_name(self.lease)
        self._keys = keys_of(queue)
        self._reclaim_script = transport.client.register_script(scripts.RECLAIM)
        self._settle_script = transport.client.register_script(scripts.SETTLE)
        self._reclaim_at = 0.0
        self._has_other_groups = False
        self._has_looked_for_stranded = not transport.options.delete_after_ack

    def _claim(self, limit: int, timeout: float) -> list[Delivery]:
        self._transport.writer.check_server()
        if not self._has_looked_for_stranded:
            self._report_stranded_entries()
        with self._transport.translating:
            while True:
                deliveries = self._reclaim(limit, timeout)
                if not deliveries:
                    deliveries, may_be_reserved = self._read_new(limit, timeout)
                    if not deliveries:
                        return []
                    if may_be_reserved:
                        # A read cannot skip reserved entries. Reclaiming takes back the others.
                        self.release(deliveries)
                        continue
                if ours := self._for_our_group(deliveries):
                    return ours

    def _wait(self, timeout: float) -> None:
        """The read itself has waited."""

    def _report_stranded_entries(self) -> None:
        """They look just like those kept by `delete_after_ack: false`, so only a person knows."""
        if self._transport.run_on(self.queue, scripts.HAS_STRANDED_ENTRIES, [self._group]):
            logger.warning(
                "The stream %(queue)s has entries that were read, but that no worker holds. Unless "
                "delete_after_ack was once off, they were never handled. To deliver them, stop the "
                "workers and run `XGROUP SETID %(queue)s %(group)s 0`.",
                {"queue": self.queue, "group": self._group},
            )
        self._has_looked_for_stranded = True

    def _reclaim(self, limit: int, timeout: float) -> list[Delivery]:
        if timeout and time.monotonic() < self._reclaim_at:
            return []
        transport = self._transport
        arguments = (transport.foreign_lease_ms, transport.options.serializer, _FORGOTTEN_AFTER_MS)
        groups, entries = self._reclaim_script(
            self._keys, [self._group, self._consumer, limit, *arguments]
        )
        self._has_other_groups = groups > 1
        # While there are older entries to take, no newer one may overtake them.
        self._reclaim_at = 0 if entries else time.monotonic() + _RECLAIM_INTERVAL
        deliveries = []
        for entry_id, fields, was_released, crashes in entries:
            delivery = read_entry(self.queue, entry_id, fields)
            delivery.redelivered = not was_released
            delivery.headers |= {CRASHES: crashes} if crashes else {}
            deliveries.append(delivery)
        return sorted(deliveries, key=lambda delivery: position(delivery.receipt))

    def _read_new(self, limit: int, timeout: float) -> tuple[list[Delivery], bool]:
        """Also tells whether a listing has reserved anything in the queue."""
        block_ms = ceil(timeout * 1000) or None
        with self._transport.client.pipeline(transaction=False) as pipeline:
            pipeline.xreadgroup(self._group, self._consumer, {self.queue: ">"}, limit, block_ms)
            reply, has_reservations = pipeline.exists(self._keys.reserved).execute()
        entries = reply[0][1] if reply else []
        return [read_entry(self.queue, *entry) for entry in entries], bool(has_reservations)

    def _for_our_group(self, deliveries: list[Delivery]) -> list[Delivery]:
        if not self._has_other_groups:
            return deliveries
        here = f"{self.queue} "
        ours: list[Delivery] = []
        others: list[Delivery] = []
        for delivery in deliveries:
            addressee = str(delivery.headers.setdefault(ONLY_FOR, here + self._group))
            is_for_other = addressee.startswith(here) and addressee != here + self._group
            (others if is_for_other else ours).append(delivery)
        if others:
            self.ack(others)
        return ours

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._settle("ack", int(self._transport.options.delete_after_ack), deliveries)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        self._settle("release", self._transport.foreign_lease_ms, deliveries)
        self._reclaim_at = 0

    def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        kept = self._settle("renew", 0, deliveries)
        return [delivery for delivery in deliveries if delivery.receipt not in kept]

    def record_crash(self, delivery: Delivery) -> Delivery | None:
        if not self._settle("crash", delivery.crashes + 1, [delivery]):
            return None
        delivery.headers[CRASHES] = delivery.crashes + 1
        return delivery

    def _settle(self, action: str, argument: int, deliveries: Sequence[Delivery]) -> set[str]:
        ids = [delivery.receipt for delivery in deliveries]
        with self._transport.translating:
            try:
                held = self._settle_script(
                    self._keys, [self._group, self._consumer, action, argument, *ids]
                )
            except ResponseError as error:
                if "NOGROUP" not in str(error):
                    raise
                return set()  # The stream is gone, and our claims with it.
        return {entry_id.decode() for entry_id in held}
