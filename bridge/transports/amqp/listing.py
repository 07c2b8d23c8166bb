"""Lists a queue. AMQP cannot look at a message, so we take it, hold it, and give it back."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from amqp.exceptions import AccessRefused

from bridge.errors import TransportError
from bridge.headers import TYPE
from bridge.interrupts import uninterrupted
from bridge.transports.amqp.link import Link
from bridge.transports.amqp.messages import Arrival
from bridge.transports.amqp.returning import TakenMessages, open_for_copies
from bridge.transports.base import Delivery

if TYPE_CHECKING:
    from bridge.transports.amqp.transport import AmqpTransport


class Lister:
    """A delivery's receipt is its arrival."""

    def __init__(self, transport: "AmqpTransport", queue: str) -> None:
        self._transport = transport
        self._queue = queue
        self._link: Link | None = None
        #: For each part of the queue: what we hold of it, and whether it had consumers before.
        self._taken: dict[TakenMessages, bool] = {}
        self._may_be_for_php = False
        self._is_counted = False

    def messages(self) -> Iterator[Delivery]:
        transport = self._transport
        with transport.translating:
            # Someone who only looks may pause for long, and sends no heartbeats then.
            link = self._link = Link(transport.connector, 0, time.monotonic() + transport.timeout)
            for part, left in transport.parts_of(link, self._queue).items():
                if left:
                    self._require_a_safe_return(link, part)
                taken = TakenMessages(link, part, transport.timeout)
                self._taken[taken] = bool(left and taken.look()[1])
                while left and (page := taken.take(left)):
                    left -= len(page)
                    self._may_be_for_php |= any(map(_php_could_read, page))
                    self._is_counted |= any(arrival.is_counted for arrival in page)
                    for arrival in page:
                        yield Delivery(*arrival.unpack(), self._queue, arrival)

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        if self._link and deliveries:
            self._link.deadline = time.monotonic() + self._transport.timeout
            with self._transport.translating:
                self._link.ack([delivery.receipt.tag for delivery in deliveries])

    def close(self) -> None:
        """The end of the connection returns the messages that no copy has replaced."""
        if self._link is None:
            return
        translating = self._transport.translating
        with uninterrupted(), closing(self._link), suppress(TransportError), translating:
            is_quorum = self._is_counted or self._transport.is_known_as_quorum(self._queue)
            for taken, is_consumed in self._taken.items():
                if not taken.is_empty and (is_quorum or self._is_for_php(is_consumed)):
                    # Beside a consumer, no order could be kept anyway.
                    taken.return_as_copies(with_next=0 if is_consumed else taken.look()[0])
                taken.close()
            self._link.await_acks()

    def _require_a_safe_return(self, link: Link, queue: str) -> None:
        """Without copies, each listing would bring messages nearer to a delivery limit."""
        transport = self._transport
        try:
            open_for_copies(link).close()
        except (AccessRefused, TimeoutError) as error:
            link.allow(transport.timeout)
            if transport.peer_is_symfony or not transport.declarations.is_classic(link, queue):
                raise TransportError(
                    f"Cannot list {queue} now: its messages would have to go back as copies, and "
                    f"publishing to amq.default fails: {error}"
                ) from None

    def _is_for_php(self, is_consumed: bool) -> bool:
        # PHP's workers poll, so they do not show as consumers.
        return self._transport.peer_is_symfony or (self._may_be_for_php and not is_consumed)


def _php_could_read(arrival: Arrival) -> bool:
    """Its type is a PHP class, or it is in a format that has no such header."""
    return TYPE not in arrival.headers or "\\" in str(arrival.headers[TYPE])
