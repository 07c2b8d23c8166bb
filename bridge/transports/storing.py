"""The common part of brokers that have no exchanges: we route, and they store."""

import logging
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from bridge.errors import ConfigError, TransportError, TransportMisconfigured
from bridge.headers import ROUTING_KEY
from bridge.routing.topics import Binding, Bindings
from bridge.transports.base import Delivery, Listing, Packet, Receiver, Transport
from bridge.transports.chores import Chore
from bridge.transports.pruning import PruneNotes
from bridge.transports.topology import Topology

logger = logging.getLogger(__name__)

#: A packet, and a queue that gets a copy of it.
Placement = tuple[str, Packet]


def by_packet(placements: Iterable[Placement]) -> dict[Packet, list[str]]:
    queues_of: dict[Packet, list[str]] = {}
    for queue, packet in placements:
        queues_of.setdefault(packet, []).append(queue)
    return queues_of


class StoringTransport(Transport):
    _takes_headers_exchange = False

    def __init__(self, address: str, topology: Topology) -> None:
        if topology.exchange_type == "headers" and not self._takes_headers_exchange:
            raise ConfigError(
                "A headers exchange needs RabbitMQ. Use a topic exchange, or an amqp:// DSN.",
                path=("options", "exchange", "type"),
            )
        self.address = address
        self.topology = topology
        self._known_bindings = object(), Bindings(topology.exchange_type, frozenset())
        self._prune_notes = PruneNotes(self)
        #: A receiver calls this often, and it acts about once a second.
        self.restore_bindings_if_due = Chore(self._restore_bindings).run_if_due
        self.forget_setup()

    def send(self, packets: Sequence[Packet]) -> list[Packet]:
        was_set_up = self._is_set_up
        try:
            return self._send(packets)
        except TransportMisconfigured:
            if not (was_set_up and self.topology.options.auto_setup):
                raise
        # What we once declared may have been deleted.
        self.forget_setup()
        return self._send(packets)

    def _send(self, packets: Sequence[Packet]) -> list[Packet]:
        self.ensure_setup()
        placements, unrouted = self.place(packets, self._bindings_version, self._read_bindings)
        if placements:
            self._store(placements)
        return unrouted

    def place(
        self,
        packets: Sequence[Packet],
        read_version: Callable[[], object],
        read_bindings: Callable[[], Iterable[Binding]],
    ) -> tuple[list[Placement], list[Packet]]:
        """Decide which queues get each packet. Also returns those that no queue gets."""
        topology, bindings = self.topology, None
        placements, unrouted = [], []
        for packet in packets:
            queues: Collection[str] = topology.queues
            if packet.queue is not None:
                queues = (packet.queue,)
            elif topology.exchange:
                # Checked for every send, so that a queue bound a moment ago gets this message.
                bindings = bindings or self._current_bindings(read_version(), read_bindings)
                queues = bindings.queues_for(packet.headers.get(ROUTING_KEY, ""))
            for queue in queues:
                placements.append((queue, packet))
            if not queues:
                unrouted.append(packet)
        return placements, unrouted

    def _current_bindings(self, version: object, read: Callable[[], Iterable[Binding]]) -> Bindings:
        known_version, bindings = self._known_bindings
        if version != known_version:
            current = frozenset(read())
            if self.topology.options.auto_setup:
                # Our own hold even if the broker has lost its data since we declared them.
                current |= self.topology.bindings
            if current != bindings.pairs:
                bindings = Bindings(self.topology.exchange_type, current)
            self._known_bindings = version, bindings
        return bindings

    def forget_setup(self) -> None:
        """The broker may have lost its data, so declare everything again before the next use."""
        self._is_set_up = not self.topology.options.auto_setup

    def ensure_setup(self) -> None:
        if not self._is_set_up:
            self._create()
            if lost := self._lost_bindings():
                self._bind(lost)
            self._is_set_up = True

    def setup(self) -> None:
        self._create()
        if self.topology.bindings:
            self._bind(self.topology.bindings)
        self._is_set_up = True

    def prune(self) -> list[Binding]:
        stored = set(self._read_bindings()) if self.topology.bindings else set()
        stale = sorted(b for b in stored - self.topology.bindings if b[0] in self.topology.queues)
        if stale:
            self._prune_notes.write(stale)
            self._unbind(stale)
        return stale

    def _restore_bindings(self) -> None:
        """Nothing tells a worker that its bindings were deleted. It would just get no messages."""
        if self.topology.options.auto_setup and (lost := self._lost_bindings()):
            logger.warning("Restoring the deleted bindings of %s.", self.topology.exchange)
            self._create()
            self._bind(lost)

    def _lost_bindings(self) -> set[Binding]:
        """Ours that the broker lacks, without those that a later deploy has pruned."""
        ours = self.topology.bindings
        return self._prune_notes.not_pruned(ours - {*self._read_bindings()}) if ours else set()

    @abstractmethod
    def _create(self) -> None:
        """Create the tables, folders or groups that are missing."""

    @abstractmethod
    def _store(self, placements: Sequence[Placement]) -> None:
        """Store durably. The copies of one packet are stored all together, or not at all."""

    @abstractmethod
    def _read_bindings(self) -> Iterable[Binding]:
        """Every service's bindings on our exchange."""

    def _bindings_version(self) -> object:
        """Quick to read, and changes with the bindings. Without it, each send reads them all."""
        return object()

    @abstractmethod
    def _bind(self, bindings: Collection[Binding]) -> None: ...

    @abstractmethod
    def _unbind(self, bindings: Collection[Binding]) -> None: ...


class ListingTransport(StoringTransport):
    """A broker whose queues can be read without taking anything from them."""

    @contextmanager
    def browse(self, queue: str) -> Iterator[Listing]:
        yield Listing(self._list(queue), self._remove, self._reserved)

    @contextmanager
    def _reserved(self, deliveries: Sequence[Delivery]) -> Iterator[Sequence[Delivery]]:
        options = self.topology.options
        # A replay sends its copies within the reservation, and may need its whole deadline.
        ours = self._reserve(deliveries, options.lease + options.send_timeout)
        try:
            yield ours
        finally:
            if ours:
                with suppress(TransportError):  # The reservation also ends by itself.
                    self._unreserve(ours)

    def _reserve(self, deliveries: Sequence[Delivery], seconds: float) -> Sequence[Delivery]:
        """Keep listed messages of one queue from workers and other listings, for that long.

        Returns the same objects, without those that are gone, claimed or reserved already.
        """
        return deliveries

    def _unreserve(self, deliveries: Sequence[Delivery]) -> None:
        """End our reservation of those that were not removed, and count no crash for them."""

    @abstractmethod
    def _list(self, queue: str) -> Iterator[Delivery]:
        """Yield what the queue holds now, a page at a time, and nothing that arrives later."""

    @abstractmethod
    def _remove(self, deliveries: Sequence[Delivery]) -> None: ...


class PollingReceiver(Receiver):
    """A receiver that claims with a lease, and waits between attempts."""

    def __init__(self, transport: StoringTransport, queue: str) -> None:
        self.queue = queue
        self.lease = transport.topology.options.lease
        self.renew_interval = self.lease / 3
        self._poll_interval = transport.topology.options.poll_interval
        self._storing = transport

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        if not limit:
            return []
        try:
            self._storing.ensure_setup()
            self._storing.restore_bindings_if_due()
            deliveries = self._claim(limit, timeout)
        except TransportError:
            self._storing.forget_setup()
            raise
        if not deliveries and timeout:
            self._wait(timeout)
        return deliveries

    @abstractmethod
    def _claim(self, limit: int, timeout: float) -> list[Delivery]:
        """Take what is ready. A broker that can block may do so for up to `timeout`."""

    def _wait(self, timeout: float) -> None:
        """Return when it is worth claiming again."""
        time.sleep(min(timeout, self._poll_interval))
