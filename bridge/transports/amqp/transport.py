"""Sending to RabbitMQ, and counting and listing its queues."""

import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from amqp.exceptions import AccessRefused, AMQPError, NotAllowed, NotFound, PreconditionFailed

from bridge.errors import ConfigError, MessageRejected, TransportError, TransportMisconfigured
from bridge.transports.amqp import stranded
from bridge.transports.amqp.connecting import Connector
from bridge.transports.amqp.declarations import Declarations, overflow_queue, suspects_queue
from bridge.transports.amqp.delays import DelayLine
from bridge.transports.amqp.link import Link
from bridge.transports.amqp.listing import Lister
from bridge.transports.amqp.queues import ready_count
from bridge.transports.amqp.receiver import AmqpReceiver
from bridge.transports.amqp.returning import PAGE
from bridge.transports.amqp.sending import Publisher
from bridge.transports.base import Counts, Listing, Packet, Receiver, Transport, TransportContext
from bridge.transports.drivers import Pool, Translating
from bridge.transports.dsn import Dsn
from bridge.transports.options import AmqpOptions
from bridge.transports.topology import Topology, error_queue

Result = TypeVar("Result")

#: What Symfony calls its exchange and its queue by default.
_SYMFONYS_NAME = "messages"


class AmqpTransport(Transport):
    def __init__(self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext) -> None:
        self.name = context.transport_name
        self.peer_is_symfony = context.peer_is_symfony
        self.options = AmqpOptions.combine(options, dsn.query, block=options)
        self.topology, symfonys_exchange = _topology_of(dsn, self.options, self.peer_is_symfony)
        self.connector = Connector(dsn, self.options, context.root)
        self.address = self.connector.address
        self.timeout = self.options.confirm_timeout or self.options.send_timeout
        self.declarations = Declarations(
            self.topology, symfonys_exchange, peer_is_symfony=self.peer_is_symfony
        )
        self.delays = DelayLine(self.topology, self.options.delay, self.declarations)
        self.stranded_queue = self.delays.stranded
        self._publisher = Publisher(self.topology, self.declarations, self.delays)
        self.translating = Translating(self.address, (OSError, AMQPError), _classify)
        self._pool: Pool[Link] = Pool()

    def send(self, packets: Sequence[Packet]) -> list[Packet]:
        return self._use(lambda link: self._publisher.send(link, packets))

    def receiver(self, queue: str) -> Receiver:
        return AmqpReceiver(self, queue)

    def setup(self) -> None:
        self._use(partial(self._declare_all, insists=True))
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
                if name == queue and queue != self.stranded_queue:
                    raise
        return counts

    def is_known_as_quorum(self, queue: str) -> bool:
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

    def _declare_all(self, link: Link, *, insists: bool = False) -> None:
        """With what auto_setup would declare only on the first failure, crash or delay."""
        link.forget_declarations()
        self.declarations.ensure_main(link, insists=insists)
        for queue in self.topology.queues:
            self.declarations.ensure_side_queue(link, error_queue(queue))
            self.declarations.ensure_side_queue(link, suspects_queue(queue))
        self.delays.setup(link)


def _topology_of(
    dsn: Dsn, options: AmqpOptions, peer_is_symfony: bool
) -> tuple[Topology, str | None]:
    """Also returns Symfony's default exchange, where we use its default queue without it."""
    if len(dsn.segments) > 2:
        raise ConfigError("The path of an AMQP DSN is /VHOST/EXCHANGE. Write '/' as %2f.")
    default_name = next(iter(dsn.segments[1:]), options.queue_name or _SYMFONYS_NAME)
    as_in_symfony = Topology.of(options, default_name, default_name)
    is_named = len(dsn.segments) == 2 or (options.exchange and options.exchange.name is not None)
    if peer_is_symfony or is_named or as_in_symfony.is_selective or not as_in_symfony.queues:
        return as_in_symfony, None
    topology = Topology.of(options, default_name)
    return topology, _SYMFONYS_NAME if [*topology.queues] == [_SYMFONYS_NAME] else None


def _classify(error: BaseException) -> type[TransportError]:
    is_about_message = "message size" in str(error) or "type_in_header" in str(error)
    if isinstance(error, PreconditionFailed) and is_about_message:
        return MessageRejected
    refusals = (AccessRefused, NotAllowed, PreconditionFailed, ssl.SSLCertVerificationError)
    if isinstance(error, refusals) or (isinstance(error, NotFound) and " - no " in str(error)):
        return TransportMisconfigured
    return TransportError
