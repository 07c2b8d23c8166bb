"""Sending to RabbitMQ, and counting and listing its queues."""

import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from amqp.exceptions import AccessRefused, AMQPError, NotAllowed, NotFound, PreconditionFailed

from bridge.errors import ConfigError, MessageRejected, TransportError, TransportMisconfigured
from bridge.headers import ROUTING_KEY, Headers
from bridge.transports.amqp.connecting import Connector
from bridge.transports.amqp.declarations import Declarations, ready_count, suspects_queue
from bridge.transports.amqp.delays import DelayLine
from bridge.transports.amqp.link import Link, Publication
from bridge.transports.amqp.messages import to_message
from bridge.transports.amqp.receiver import AmqpReceiver
from bridge.transports.base import (
    Counts,
    Delivery,
    Listing,
    Packet,
    Receiver,
    Transport,
    TransportContext,
)
from bridge.transports.drivers import Pool, Translating
from bridge.transports.dsn import Dsn
from bridge.transports.options import AmqpOptions
from bridge.transports.topology import Topology, error_queue

Result = TypeVar("Result")

_PAGE = 100


class AmqpTransport(Transport):
    def __init__(self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext) -> None:
        self.options = AmqpOptions.combine(options, dsn.query, block=options)
        if len(dsn.segments) > 2:
            raise ConfigError("The path of an AMQP DSN is /VHOST/EXCHANGE. Write '/' as %2f.")
        default_name = next(iter(dsn.segments[1:]), self.options.queue_name or "messages")
        self.topology = Topology.of(self.options, default_name, default_name)
        self.connector = Connector(dsn, self.options, context.root)
        self.address = self.connector.address
        self.timeout = self.options.confirm_timeout or self.options.send_timeout
        self.declarations = Declarations(self.topology)
        self.translating = Translating(self.address, (OSError, AMQPError), _classify)
        self._delays = DelayLine(self.topology, self.options.delay, self.declarations)
        self._pool: Pool[Link] = Pool()

    def send(self, packets: Sequence[Packet]) -> list[Packet]:
        return self._use(lambda link: self._send_on(link, packets))

    def _send_on(self, link: Link, packets: Sequence[Packet]) -> list[Packet]:
        returned = self._publish(link, packets)
        may_be_deleted = self.topology.queues or any(packet.queue for packet in returned)
        if returned and may_be_deleted and self.options.auto_setup:
            link.declared.clear()
            returned = self._publish(link, returned)
        for packet in returned:
            if packet.queue or not self.topology.exchange:
                queue = packet.queue or ", ".join(self.topology.queues)
                raise TransportMisconfigured(
                    f"{self.address} has no queue '{queue}'. Run `messenger setup-transports`."
                )
        return returned

    def receiver(self, queue: str) -> Receiver:
        return AmqpReceiver(self, queue)

    def setup(self) -> None:
        def declare(link: Link) -> None:
            link.declared.clear()
            self.declarations.ensure_main(link)
            if not self.options.auto_setup:
                self._declare_for_later(link)

        self._use(declare)

    def prune(self) -> list[tuple[str, str]]:
        return self._use(self.declarations.prune)

    def count(self, queue: str) -> Counts:
        parts = [queue, suspects_queue(queue)] if queue in self.topology.queues else [queue]
        ready = self._use(lambda link: sum(ready_count(link, part) or 0 for part in parts))
        return Counts(ready, None, None)

    @contextmanager
    def browse(self, queue: str) -> Iterator[Listing]:
        """Takes the messages and holds them. They are back in the queue once we disconnect."""
        receiver = AmqpReceiver(self, queue, only_looking=True)

        def messages() -> Iterator[Delivery]:
            left = self.count(queue).ready
            while left and (page := receiver.receive(min(left, _PAGE), 0)):
                left -= len(page)
                yield from page

        try:
            yield Listing(messages(), receiver.ack)
        finally:
            receiver.close()

    def close(self) -> None:
        self._pool.close()

    def _use(self, work: Callable[[Link], Result]) -> Result:
        deadline = time.monotonic() + self.timeout

        def timed(link: Link) -> Result:
            link.deadline = deadline
            return work(link)

        with self.translating:
            # An idle publisher has no thread to send heartbeats, so it asks for none.
            return self._pool.use(timed, lambda: Link(self.connector, 0, deadline), deadline)

    def _declare_for_later(self, link: Link) -> None:
        """What auto_setup would declare only on the first failure, crash or delay."""
        for queue in self.topology.queues:
            self.declarations.ensure_side_queue(link, error_queue(queue))
            self.declarations.ensure_side_queue(link, suspects_queue(queue))
            self._delays.ensure(link, queue)
        if self.topology.exchange:
            self._delays.ensure(link, None)
        if self.topology.unrouted_policy == "keep":
            self.declarations.ensure_side_queue(link, self.topology.unrouted_queue)

    def _publish(self, link: Link, packets: Sequence[Packet]) -> list[Packet]:
        declared_before = len(link.declared)
        if self.options.auto_setup:
            self.declarations.ensure_main(link)
        sources, publications = [], []
        for packet in packets:
            for_exchange = packet.queue is None and self.topology.exchange
            direct = [packet.queue] if packet.queue else self.topology.queues
            for queue in [None] if for_exchange else direct:
                sources.append(packet)
                publications.append(self._publication(link, packet, queue))
                link.publish(publications[-1])
        may_be_new = len(link.declared) > declared_before and (
            self.declarations.uses_quorum or any(packet.delay for packet in packets)
        )
        returned = link.confirm(publications, may_be_new=may_be_new)
        return list(dict.fromkeys(sources[position] for position in returned))

    def _publication(self, link: Link, packet: Packet, queue: str | None) -> Publication:
        if self.options.auto_setup:
            if queue:
                self.declarations.ensure_side_queue(link, queue)
            if packet.delay:
                self._delays.ensure(link, queue, packet.delay)
        exchange = "" if queue else self.topology.exchange or ""
        steering: Headers = {}
        key = queue or packet.headers.get(ROUTING_KEY, "")
        if packet.delay:
            exchange, steering = self._delays.route(packet.delay, queue)
            key = "" if queue else key
        return Publication(exchange, key, to_message(packet, steering, link.frame_max))


def _classify(error: BaseException) -> type[TransportError]:
    is_about_message = "message size" in str(error) or "type_in_header" in str(error)
    if isinstance(error, PreconditionFailed) and is_about_message:
        return MessageRejected
    refusals = (AccessRefused, NotAllowed, PreconditionFailed, ssl.SSLCertVerificationError)
    if isinstance(error, refusals) or (isinstance(error, NotFound) and " - no " in str(error)):
        return TransportMisconfigured
    return TransportError
