"""Delayed messages that found no way to their destination, because a part of it was deleted."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from bridge import headers as names
from bridge.errors import BridgeError
from bridge.interrupts import uninterrupted
from bridge.routing.copies import parked_copy
from bridge.routing.unrouted import Unroutable
from bridge.transports.amqp import steering
from bridge.transports.amqp.listing import Lister
from bridge.transports.amqp.returning import PAGE
from bridge.transports.amqp.steering import Destination
from bridge.transports.base import Delivery, Packet

if TYPE_CHECKING:
    from bridge.transports.amqp.transport import AmqpTransport

logger = logging.getLogger(__name__)


class Stranded(BridgeError):
    """The error under which such a message is listed among the failures."""


def as_failures(transport: "AmqpTransport", lister: Lister) -> Iterator[Delivery]:
    """All services share the queue, so this yields only those of the transport."""
    for delivery, packet in _ours(transport, lister):
        destination = Destination.of(delivery.receipt.headers).name
        error = Stranded(f"Its way to '{destination}' was deleted while it was delayed.")
        yield _as_failure(transport, delivery, packet, error)


def with_reasons(transport: "AmqpTransport", unrouted: Lister) -> Iterator[Delivery]:
    """The broker puts delayed messages among the unrouted ones, and does not say why."""
    error = Unroutable(
        "When its delay ended, none of the bindings that we made matched its routing key. "
        "Another program's queue may have got it."
    )
    for delivery in unrouted.messages():
        if names.FAILURE_ID in delivery.headers:
            yield delivery
        else:
            yield _as_failure(transport, delivery, Packet(delivery.body, delivery.headers), error)


def send_on(transport: "AmqpTransport") -> int:
    """Send the transport's stranded messages on their way again. Returns how many."""
    count = 0
    with closing(Lister(transport, transport.delays.stranded)) as lister:
        found = _ours(transport, lister)
        while page := {packet: delivery for delivery, packet in islice(found, PAGE)}:
            if not count:
                transport.mend_delay_line()
            with uninterrupted():
                for unrouted in transport.send([*page]):
                    del page[unrouted]
                lister.remove([*page.values()])
            count += len(page)
    if count:
        logger.warning("Sent on %d delayed messages whose way had been deleted.", count)
    return count


def _as_failure(
    transport: "AmqpTransport", delivery: Delivery, packet: Packet, error: Exception
) -> Delivery:
    headers = parked_copy(packet, error, transport.name, delivery.queue).headers
    # Its time and id would differ from one listing to the next.
    del headers[names.FAILED_AT]
    identity = repr((packet.body, packet.headers.get(names.MESSAGE_ID), packet.queue))
    headers[names.FAILURE_ID] = hashlib.sha256(identity.encode()).hexdigest()[:12]
    return replace(delivery, headers=headers)


def _ours(transport: "AmqpTransport", lister: Lister) -> Iterator[tuple[Delivery, Packet]]:
    for delivery in lister.messages():
        directions = delivery.receipt.headers
        destination = Destination.of(directions)
        if destination in transport.delays.destinations:
            queue = None if destination.is_exchange else destination.name
            delay = steering.remaining_delay(directions)
            yield delivery, Packet(delivery.body, delivery.headers, delay, queue)
