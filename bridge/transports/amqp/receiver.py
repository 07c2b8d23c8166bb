"""Consumes one RabbitMQ queue, on a connection of its own."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from bridge.errors import TransportError
from bridge.headers import CRASHES, MESSAGE_ID
from bridge.transports.amqp.declarations import ready_count, suspects_queue
from bridge.transports.amqp.link import Link
from bridge.transports.amqp.messages import Arrival
from bridge.transports.base import Delivery, Packet, Receiver

if TYPE_CHECKING:
    from bridge.transports.amqp.transport import AmqpTransport

logger = logging.getLogger(__name__)

_DEFAULT_DELIVERY_LIMIT = 20
_MAX_REMEMBERED = 10_000
_PAUSE_IN_COUNTING = 60
# RabbitMQ passes a burst of acks on to a quorum queue in steps, drops the rest if the channel
# closes first, and offers no way to wait for them.
_QUORUM_LINGER = 0.5


class AmqpReceiver(Receiver):
    """A receipt is (link, tag). A tag means nothing on a later link, and is never used there."""

    pushes = True
    flags_releases = True
    renew_interval = 5.0

    def __init__(self, transport: "AmqpTransport", queue: str, only_looking: bool = False) -> None:
        self._transport = transport
        self._queue = queue
        self._only_looking = only_looking
        self._link: Link | None = None
        self._window = 0
        self._consumer_tag = ""
        self._suspects: str | None = None
        self._look_at = 0.0
        self._acked_at = 0.0
        self._send_again_at = 0.0
        self._released: set[int] = set()
        # A quorum queue drops a message at its delivery limit, even one that never ran.
        # Halfway there, we put a fresh copy in its place.
        declared = transport.topology.queues.get(queue)
        limit = int(declared.arguments.get("x-delivery-limit", -1)) if declared else -1
        self._worn_at = max((limit if limit >= 0 else _DEFAULT_DELIVERY_LIMIT) // 2, 1)
        self._worn: dict[int, Delivery] = {}

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        with self._connected() as link:
            deliveries = self._abandoned_suspects(link, limit)
            link.listen(timeout if self._window and limit and not deliveries else 0)
            arrivals, link.arrivals = link.arrivals, []
            if limit and not (self._window or arrivals or deliveries):
                if arrivals := link.fetch(self._queue, 1):
                    arrivals += link.fetch(self._queue, limit - 1)
                else:
                    time.sleep(min(timeout, self._transport.options.poll_interval))
            deliveries += [self._delivery(link, arrival) for arrival in arrivals]
            if self._worn and not self._only_looking:
                deliveries = [d for d in deliveries if d.receipt[1] not in self._worn]
                self._replace_worn(link)
            return deliveries

    def set_window(self, size: int) -> None:
        previous, self._window = self._window, size
        if size != previous and self._link:
            with self._connected() as link:
                if previous:
                    link.channel.basic_cancel(self._consumer_tag)
                self._subscribe(link)

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        if tags := self._live_tags(deliveries):
            with self._connected() as link:
                link.ack(tags)
            self._acked_at = time.monotonic()
            for tag in tags if self._worn else ():
                self._worn.pop(tag, None)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        if len(self._released) > _MAX_REMEMBERED:
            self._released.clear()
        self._released.update(_fingerprint(d) for d in deliveries if not d.redelivered)
        if tags := self._live_tags(deliveries):
            with self._connected() as link:
                link.requeue(tags)

    def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return [delivery for delivery in deliveries if delivery.receipt[0] is not self._link]

    def record_crash(self, delivery: Delivery) -> Delivery | None:
        """A queued message cannot change, so a copy with the count is stored and taken at once."""
        if not self._live_tags([delivery]):
            return None
        if self._suspects is None:
            logger.warning("Crashes are not counted until `messenger setup-transports` is run.")
            return delivery
        headers = delivery.headers | {CRASHES: delivery.crashes + 1}
        if not self._try_sending([Packet(delivery.body, headers, queue=self._suspects)]):
            return delivery
        with self._connected() as link:
            link.ack([delivery.receipt[1]])
            # Another worker's suspect may come instead, and that worker then gets ours.
            while taken := link.fetch(self._suspects, 1):
                if not taken[0].redelivered:
                    return self._delivery(link, taken[0])
                link.arrivals += taken
        return None

    def close(self) -> None:
        if self._link:
            with suppress(TransportError), self._connected() as link:
                if self._worn:
                    self._replace_worn(link)
                if self._transport.declarations.uses_quorum:
                    time.sleep(max(self._acked_at + _QUORUM_LINGER - time.monotonic(), 0))
        self._disconnect()

    def _abandoned_suspects(self, link: Link, limit: int) -> list[Delivery]:
        """Those whose worker has died. They are rare, so a look each second is enough."""
        if not self._suspects or (self._window and time.monotonic() < self._look_at):
            return []
        found = [
            self._delivery(link, arrival) for arrival in link.fetch(self._suspects, limit and 1)
        ]
        self._look_at = 0 if found else time.monotonic() + 1
        for delivery in found:
            if not delivery.redelivered:
                # We have come between another worker and its copy, which has yet to run.
                delivery.headers[CRASHES], delivery.redelivered = delivery.crashes - 1, True
        return found

    @contextmanager
    def _connected(self) -> Iterator[Link]:
        transport = self._transport
        deadline = time.monotonic() + transport.timeout
        try:
            with transport.translating:
                if self._link is None:
                    # Someone who only looks may pause for long, and sends no heartbeats then.
                    heartbeat = 0 if self._only_looking else transport.options.heartbeat
                    self._link = Link(transport.connector, heartbeat, deadline)
                    self._prepare(self._link)
                self._link.deadline = deadline
                yield self._link
        except TransportError:
            self._disconnect()
            raise

    def _prepare(self, link: Link) -> None:
        transport, suspects = self._transport, suspects_queue(self._queue)
        if transport.options.auto_setup and not self._only_looking:
            transport.declarations.ensure_main(link)
            transport.declarations.ensure_side_queue(link, suspects)
        is_ours = self._queue in transport.topology.queues
        self._suspects = suspects if is_ours and ready_count(link, suspects) is not None else None
        self._subscribe(link)

    def _disconnect(self) -> None:
        link, self._link = self._link, None
        self._worn.clear()
        if link:
            link.close()

    def _subscribe(self, link: Link) -> None:
        if self._window:
            link.channel.basic_qos(0, min(self._window, 65535), False)
            # The broker picks a new tag. A quorum queue confuses a reused one with the old.
            self._consumer_tag = link.channel.basic_consume(self._queue)

    def _delivery(self, link: Link, arrival: Arrival) -> Delivery:
        body, headers = arrival.unpack()
        delivery = Delivery(body, headers, self._queue, (link, arrival.tag), arrival.redelivered)
        if arrival.redelivered:
            if (fingerprint := _fingerprint(delivery)) in self._released:
                self._released.remove(fingerprint)
                delivery.redelivered = False
            if arrival.delivery_count >= self._worn_at:
                self._worn[arrival.tag] = delivery
        return delivery

    def _replace_worn(self, link: Link) -> None:
        worn, self._worn = self._worn, {}
        copies = [Packet(d.body, d.headers, queue=self._queue) for d in worn.values()]
        self._transport.send(copies)
        link.ack(list(worn))

    def _try_sending(self, packets: list[Packet]) -> bool:
        """A broker that is short of memory takes nothing, and needs us to go on consuming."""
        if time.monotonic() < self._send_again_at:
            return False
        try:
            self._transport.send(packets)
        except TransportError as error:
            logger.warning("Crashes are not counted for a minute: %s", error)
            self._send_again_at = time.monotonic() + _PAUSE_IN_COUNTING
            return False
        return True

    def _live_tags(self, deliveries: Sequence[Delivery]) -> list[int]:
        return [tag for link, tag in (d.receipt for d in deliveries) if link is self._link]


def _fingerprint(delivery: Delivery) -> int:
    return hash((delivery.body, str(delivery.headers.get(MESSAGE_ID))))
