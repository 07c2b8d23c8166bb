"""Consumes one RabbitMQ queue, on a connection of its own."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from math import ceil
from typing import TYPE_CHECKING

from amqp.exceptions import AccessRefused

from bridge.errors import TransportError
from bridge.headers import CRASHES, MESSAGE_ID
from bridge.transports.amqp import steering
from bridge.transports.amqp.declarations import suspects_queue
from bridge.transports.amqp.link import Link
from bridge.transports.amqp.messages import Arrival
from bridge.transports.amqp.queues import ready_count
from bridge.transports.amqp.returning import MANY, TakenMessages
from bridge.transports.amqp.upkeep import Upkeep
from bridge.transports.base import Delivery, Packet, Receiver

if TYPE_CHECKING:
    from bridge.transports.amqp.transport import AmqpTransport

logger = logging.getLogger(__name__)

# A quorum queue drops a message at its delivery limit, even one that never ran, and a policy can
# set a low limit that we cannot see. So after this many returns, a fresh copy takes its place.
_MOST_RETURNS = 2
_MAX_REMEMBERED = 10_000
_PAUSE_IN_COUNTING = 60
_GOODBYE_SECONDS = 5
_CLOCKS_MAY_DIFFER_MS = 100


class AmqpReceiver(Receiver):
    """A receipt is (link, arrival). A tag means nothing on a later link, and is not used there."""

    pushes = True
    flags_releases = True
    renew_interval = 5.0

    def __init__(self, transport: "AmqpTransport", queue: str) -> None:
        self._transport = transport
        self._queue = queue
        self._link: Link | None = None
        self._upkeep: Upkeep | None = None
        self._window = 0
        self._consumer_tag = ""
        self._suspects: str | None = None
        self._look_at = 0.0
        self._send_again_at = 0.0
        self._released: set[int] = set()
        #: Arrivals that are not to run, but to be sent again.
        self._to_resend: dict[int, Packet] = {}
        declared = transport.topology.queues.get(queue)
        limit = int(declared.arguments.get("x-delivery-limit", -1)) if declared else -1
        self._most_returns = min(limit // 2, _MOST_RETURNS) if limit >= 0 else _MOST_RETURNS

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        with self._connected() as link:
            if self._upkeep and limit:
                self._upkeep.run_if_due()
                link.deadline = time.monotonic() + self._transport.timeout
            deliveries = self._take(link, limit, timeout)
            while self._to_resend:
                deliveries = [d for d in deliveries if d.receipt[1].tag not in self._to_resend]
                self._resend(link)
                deliveries = deliveries or self._take(link, limit, 0)
            return deliveries

    def set_window(self, size: int) -> None:
        previous, self._window = self._window, size
        if size != previous and self._link:
            with self._connected() as link:
                if previous:
                    link.channel.basic_cancel(self._consumer_tag)
                self._subscribe(link)

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        if arrivals := self._live_arrivals(deliveries):
            with self._connected() as link:
                link.ack([arrival.tag for arrival in arrivals])

    def release(self, deliveries: Sequence[Delivery]) -> None:
        if len(self._released) > _MAX_REMEMBERED:
            self._released.clear()
        arrivals = sorted(self._live_arrivals(deliveries))
        if arrivals and (self._transport.peer_is_symfony or any(map(self._is_worn, arrivals))):
            with self._connected() as link:
                self._return_as_copies(link, arrivals)
            return
        self._released.update(_fingerprint(d) for d in deliveries if not d.redelivered)
        if arrivals:
            with self._connected() as link:
                link.requeue([arrival.tag for arrival in arrivals])

    def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return [delivery for delivery in deliveries if delivery.receipt[0] is not self._link]

    def record_crash(self, delivery: Delivery) -> Delivery | None:
        """A queued message cannot change, so a copy with the count is stored and taken at once."""
        if not self._live_arrivals([delivery]):
            return None
        if self._suspects is None:
            logger.warning(
                "Crashes are not counted until `messenger setup-transports` is run, and this user "
                "may read %s.",
                suspects_queue(self._queue),
            )
            return delivery
        headers = delivery.headers | {CRASHES: delivery.crashes + 1}
        if not self._try_sending([Packet(delivery.body, headers, queue=self._suspects)]):
            return delivery
        with self._connected() as link:
            link.ack([delivery.receipt[1].tag])
            # Another worker's suspect may come instead, and that worker then gets ours.
            while taken := link.fetch(self._suspects, 1):
                if not taken[0].redelivered:
                    return self._delivery(link, taken[0])
                link.arrivals += taken
        return None

    def close(self) -> None:
        if self._link and not self._transport.declarations.queue_maker.is_classic(self._queue):
            with suppress(TransportError), self._connected() as link:
                link.deadline = time.monotonic() + _GOODBYE_SECONDS
                link.await_acks()
        self._disconnect()

    def _take(self, link: Link, limit: int, timeout: float) -> list[Delivery]:
        deliveries = self._abandoned_suspects(link, limit)
        link.listen(timeout if self._window and limit and not deliveries else 0)
        arrivals, link.arrivals = link.arrivals, []
        if limit and not (self._window or arrivals or deliveries):
            if arrivals := link.fetch(self._queue, 1):
                arrivals += link.fetch(self._queue, limit - 1)
            else:
                time.sleep(min(timeout, self._transport.options.poll_interval))
        return deliveries + [self._delivery(link, arrival) for arrival in arrivals]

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
        try:
            with transport.translating:
                if self._link is None:
                    deadline = time.monotonic() + transport.timeout
                    heartbeat = ceil(transport.options.heartbeat)
                    self._link = Link(transport.connector, heartbeat, deadline)
                    self._prepare(self._link)
                self._link.deadline = time.monotonic() + transport.timeout
                yield self._link
        except TransportError:
            self._disconnect()
            raise

    def _prepare(self, link: Link) -> None:
        transport, suspects = self._transport, suspects_queue(self._queue)
        if transport.options.auto_setup:
            transport.declarations.ensure_main(link)
            transport.declarations.ensure_side_queue(link, suspects)
        self._suspects = None
        if self._queue in transport.topology.queues:
            self._upkeep = Upkeep(transport, link, self._queue)
            self._upkeep.run_if_due()
            link.deadline = time.monotonic() + transport.timeout
            # A refusal closes the channel, so this comes before anything is delivered on it.
            with suppress(AccessRefused):
                if ready_count(link, suspects) is not None:
                    link.arrivals += link.fetch(suspects, 1)
                    self._suspects = suspects
        self._subscribe(link)

    def _disconnect(self) -> None:
        link, self._link = self._link, None
        self._to_resend.clear()
        if link:
            link.close()

    def _subscribe(self, link: Link) -> None:
        if self._window:
            link.channel.basic_qos(0, min(self._window, 65535), False)
            # The broker picks a new tag. A quorum queue confuses a reused one with the old.
            self._consumer_tag = link.channel.basic_consume(self._queue)

    def _delivery(self, link: Link, arrival: Arrival) -> Delivery:
        body, headers = arrival.unpack()
        delivery = Delivery(body, headers, self._queue, (link, arrival), arrival.redelivered)
        if arrival.redelivered:
            if (fingerprint := _fingerprint(delivery)) in self._released:
                self._released.remove(fingerprint)
                delivery.redelivered = False
            # Workers have died with it in their buffer. A suspect gets its copy when it is counted.
            if arrival.delivery_count > max(self._most_returns, 1) and CRASHES not in headers:
                self._to_resend[arrival.tag] = Packet(body, headers, queue=self._queue)
        # A policy's message-ttl cuts the long stages of the delay line short.
        if headers is not arrival.headers:
            delay = steering.remaining_delay(arrival.headers)
            if delay > _CLOCKS_MAY_DIFFER_MS:
                self._to_resend[arrival.tag] = Packet(body, headers, delay, self._queue)
        return delivery

    def _is_worn(self, arrival: Arrival) -> bool:
        return arrival.delivery_count >= self._most_returns

    def _return_as_copies(self, link: Link, arrivals: Sequence[Arrival]) -> None:
        with closing(TakenMessages(link, self._queue, self._transport.timeout)) as taken:
            for arrival in arrivals:
                taken.add(arrival)
            waiting, consumers = taken.look()
            is_alone = not self._window and (not consumers or arrivals[0].is_counted)
            taken.return_as_copies(with_next=waiting if is_alone and waiting <= MANY else 0)

    def _resend(self, link: Link) -> None:
        packets, self._to_resend = self._to_resend, {}
        self._transport.send([*packets.values()])
        link.deadline = time.monotonic() + self._transport.timeout
        link.ack([*packets])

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

    def _live_arrivals(self, deliveries: Sequence[Delivery]) -> list[Arrival]:
        return [arrival for link, arrival in (d.receipt for d in deliveries) if link is self._link]


def _fingerprint(delivery: Delivery) -> int:
    return hash((delivery.body, str(delivery.headers.get(MESSAGE_ID))))
