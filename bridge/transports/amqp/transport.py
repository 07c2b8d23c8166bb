"""Sending to RabbitMQ, and counting and listing its queues."""

import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from amqp.exceptions import AccessRefused, AMQPError, NotAllowed, NotFound, PreconditionFailed

from bridge.errors import ConfigError, MessageRejected, TransportError, TransportMisconfigured
from bridge.headers import ROUTING_KEY, Headers
from bridge.transports.amqp import stranded
from bridge.transports.amqp.connecting import Connector
from bridge.transports.amqp.declarations import Declarations, overflow_queue, suspects_queue
from bridge.transports.amqp.delays import DelayLine
from bridge.transports.amqp.link import Link, Publication
from bridge.transports.amqp.listing import Lister
from bridge.transports.amqp.messages import to_message
from bridge.transports.amqp.queues import gate_of, ready_count
from bridge.transports.amqp.receiver import AmqpReceiver
from bridge.transports.amqp.returning import PAGE
from bridge.transports.base import Counts, Listing, Packet, Receiver, Transport, TransportContext
from bridge.transports.drivers import Pool, Translating
from bridge.transports.dsn import Dsn
from bridge.transports.options import AmqpOptions
from bridge.transports.topology import Topology, error_queue

Result = TypeVar("Result")
#: A packet, and the queue that it goes straight to. None stands for our exchange.
Addressed = tuple[Packet, str | None]


class AmqpTransport(Transport):
    def __init__(self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext) -> None:
        self.name = context.transport_name
        self.peer_is_symfony = context.peer_is_symfony
        self.options = AmqpOptions.combine(options, dsn.query, block=options)
        self.topology, symfonys_exchange = _topology_of(dsn, self.options, self.peer_is_symfony)
        self.connector = Connector(dsn, self.options, context.root)
        self.address = self.connector.address
        self.timeout = self.options.confirm_timeout or self.options.send_timeout
        self.declarations = Declarations(self.topology, symfonys_exchange)
        self.delays = DelayLine(self.topology, self.options.delay, self.declarations)
        self.stranded_queue = self.delays.stranded
        #: It has sent through the delay line, so the line exists.
        self.has_delayed = False
        self.translating = Translating(self.address, (OSError, AMQPError), _classify)
        self._pool: Pool[Link] = Pool()

    def send(self, packets: Sequence[Packet]) -> list[Packet]:
        addressed: list[Addressed] = []
        for packet in packets:
            if packet.queue or self.topology.exchange:
                addressed.append((packet, packet.queue))
            else:
                addressed += [(packet, queue) for queue in self.topology.queues]
        return self._use(lambda link: self._send_on(link, addressed))

    def receiver(self, queue: str) -> Receiver:
        return AmqpReceiver(self, queue)

    def setup(self) -> None:
        self._use(self._declare_all)
        if self.count(self.delays.stranded).ready:
            self.send_on_stranded()

    def prune(self) -> list[tuple[str, str]]:
        return self._use(self.declarations.prune)

    def count(self, queue: str) -> Counts:
        return Counts(self._use(lambda link: sum(self.parts_of(link, queue).values())), None, None)

    @contextmanager
    def browse(self, queue: str) -> Iterator[Listing]:
        """Holds the messages that it has listed, so nobody else gets them until the end."""
        with closing(Lister(self, queue)) as lister:
            if queue == self.stranded_queue:
                messages = stranded.as_failures(self, lister)
            elif queue == self.topology.unrouted_queue:
                messages = stranded.with_reasons(self, lister)
            else:
                messages = lister.messages()
            yield Listing(messages, lister.remove)

    def drop_oldest(self, queue: str, count: int) -> None:
        """Takes exactly that many. A listing takes more, and would have to give some back."""

        def drop(link: Link) -> None:
            nonlocal count
            for part, ready in self.parts_of(link, queue).items():
                while ready and count and (page := link.fetch(part, min(count, PAGE))):
                    link.ack([arrival.tag for arrival in page])
                    count -= len(page)

        self._use(drop)

    def close(self) -> None:
        self._pool.close()

    def parts_of(self, link: Link, queue: str) -> dict[str, int]:
        """The broker's queues that together hold one of ours, each with its ready messages."""
        names = [queue]
        if queue in self.topology.queues:
            names.append(suspects_queue(queue))
        elif queue == self.topology.unrouted_queue:
            names.append(overflow_queue(queue))
        counts = {}
        for name in names:
            try:
                counts[name] = ready_count(link, name) or 0
            except AccessRefused:
                # A user who was given no rights on a queue of our making has put nothing there.
                if name == queue != self.stranded_queue:
                    raise
        return counts

    def may_be_quorum(self, queue: str) -> bool:
        return self.declarations.uses_quorum or queue == self.stranded_queue

    def send_on_stranded(self) -> int:
        return stranded.send_on(self)

    def mend_delay_line(self) -> None:
        if self.options.auto_setup:
            self._use(self._declare_all)

    def _use(self, work: Callable[[Link], Result]) -> Result:
        deadline = time.monotonic() + self.timeout

        def timed(link: Link) -> Result:
            link.deadline = deadline
            return work(link)

        with self.translating:
            # An idle publisher has no thread to send heartbeats, so it asks for none.
            return self._pool.use(timed, lambda: Link(self.connector, 0, deadline), deadline)

    def _declare_all(self, link: Link) -> None:
        """With what auto_setup would declare only on the first failure, crash or delay."""
        link.forget_declarations()
        self.declarations.ensure_main(link)
        for queue in self.topology.queues:
            self.declarations.ensure_side_queue(link, error_queue(queue))
            self.declarations.ensure_side_queue(link, suspects_queue(queue))
        self.delays.setup(link)

    def _send_on(self, link: Link, addressed: Sequence[Addressed]) -> list[Packet]:
        returned = self._publish(link, addressed)
        if not returned:
            return []
        may_be_deleted = self.topology.queues or any(map(_needs_no_binding, returned))
        if may_be_deleted and self.options.auto_setup:
            link.forget_declarations()
            returned = self._publish(link, returned)
        for _, queue in filter(_needs_no_binding, returned):
            raise TransportMisconfigured(
                f"{self.address} has no queue '{queue or self.options.delay.exchange_name + '.*'}'."
                " Run `messenger setup-transports`."
            )
        return [packet for packet, _ in returned]

    def _publish(self, link: Link, addressed: Sequence[Addressed]) -> list[Addressed]:
        """Returns those that reached no queue."""
        if self.options.auto_setup:
            self.declarations.ensure_main(link)
        # All declaring comes first: if it failed halfway, a second attempt would repeat messages.
        entrances = self._prepare(link, addressed)
        publications = []
        for (packet, queue), entrance in zip(addressed, entrances, strict=True):
            publications.append(_publication(packet, queue, *entrance, link.frame_max))
            link.publish(publications[-1])
        outcome = link.confirm(publications)
        if outcome.refused:
            raise TransportError(
                "RabbitMQ refused a message. A queue may be full, or short of a leader."
            )
        return [addressed[position] for position in outcome.returned]

    def _prepare(
        self, link: Link, addressed: Sequence[Addressed]
    ) -> list[tuple[str, str | None, Headers]]:
        """For each: the exchange to publish to, a routing key to use, and the delay's headers."""
        exchange: tuple[str, str | None, Headers] = (self.topology.exchange or "", None, {})
        direct = {
            queue: self._way_to(link, queue) for queue in {queue for _, queue in addressed} if queue
        }
        entrances = []
        for packet, queue in addressed:
            if packet.delay:
                path = self.delays.path_of(packet, queue)
                self.delays.ensure(link, path)
                self.has_delayed = True
                directions = self.delays.headers_for(packet.delay, path.destination)
                entrances.append((self.delays.entrance(path), "" if queue else None, directions))
            else:
                entrances.append(direct[queue] if queue else exchange)
        return entrances

    def _way_to(self, link: Link, queue: str) -> tuple[str, str | None, Headers]:
        declarations = self.declarations
        if queue == self.topology.unrouted_queue:
            if self.options.auto_setup:
                declarations.ensure_unrouted(link)
            queue = declarations.unrouted_store(link)
        if not self.options.auto_setup:
            return "", queue, {}
        declarations.ensure_side_queue(link, queue)
        # Through its gate, since another process may be creating the queue anew at this moment.
        if declarations.queue_maker.is_quorum(queue):
            return gate_of(queue), "", {}
        return "", queue, {}


def _topology_of(
    dsn: Dsn, options: AmqpOptions, peer_is_symfony: bool
) -> tuple[Topology, str | None]:
    """Also returns the exchange that Symfony would use, where we use none."""
    if len(dsn.segments) > 2:
        raise ConfigError("The path of an AMQP DSN is /VHOST/EXCHANGE. Write '/' as %2f.")
    default_name = next(iter(dsn.segments[1:]), options.queue_name or "messages")
    as_in_symfony = Topology.of(options, default_name, default_name)
    is_named = len(dsn.segments) == 2 or (options.exchange and options.exchange.name is not None)
    if peer_is_symfony or is_named or as_in_symfony.is_selective or not as_in_symfony.queues:
        return as_in_symfony, None
    return Topology.of(options, default_name), as_in_symfony.exchange


def _publication(
    packet: Packet,
    queue: str | None,
    exchange: str,
    key: str | None,
    directions: Headers,
    frame_max: int,
) -> Publication:
    message = to_message(packet, directions, frame_max, is_direct=queue is not None)
    if key is None:
        key = packet.headers.get(ROUTING_KEY, "")
    return Publication(exchange, key, message)


def _needs_no_binding(addressed: Addressed) -> bool:
    """Whether it goes straight to a queue, be that the first of the delay line."""
    packet, queue = addressed
    return bool(queue or packet.delay)


def _classify(error: BaseException) -> type[TransportError]:
    is_about_message = "message size" in str(error) or "type_in_header" in str(error)
    if isinstance(error, PreconditionFailed) and is_about_message:
        return MessageRejected
    refusals = (AccessRefused, NotAllowed, PreconditionFailed, ssl.SSLCertVerificationError)
    if isinstance(error, refusals) or (isinstance(error, NotFound) and " - no " in str(error)):
        return TransportMisconfigured
    return TransportError
