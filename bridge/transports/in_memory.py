"""Transports without a broker: `in-memory://` for tests, and `sync://`."""

import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from itertools import count
from typing import Any

from bridge.errors import MessageRejected
from bridge.headers import CRASHES, PRIORITY, as_count
from bridge.routing.topics import Binding
from bridge.transports.base import Counts, Delivery, Receiver, State, Transport, TransportContext
from bridge.transports.dsn import Dsn
from bridge.transports.options import Options
from bridge.transports.storing import ListingTransport, Placement, PollingReceiver, StoringTransport
from bridge.transports.topology import Topology


@dataclass
class _Queue:
    """Messages by their number. Numbers that are no longer in `messages` are skipped."""

    messages: dict[int, Delivery] = field(default_factory=dict)
    #: A heap of (due time, number).
    waiting: list[tuple[float, int]] = field(default_factory=list)
    due_at: dict[int, float] = field(default_factory=dict)
    #: (owner, end of the lease), soonest end first.
    claims: OrderedDict[int, tuple[object, float]] = field(default_factory=OrderedDict)
    #: Those that a listing has in hand.
    reserved: set[int] = field(default_factory=set)

    def state_of(self, number: int, now: float) -> State:
        if number in self.reserved or (number in self.claims and self.claims[number][1] > now):
            return "in progress"
        return "delayed" if self.due_at[number] > now else "ready"

    def delete(self, number: int) -> None:
        for table in (self.messages, self.due_at, self.claims):
            table.pop(number, None)


@dataclass
class InMemoryBroker:
    clock: Callable[[], float] = time.monotonic
    changed: threading.Condition = field(default_factory=threading.Condition)
    queues: defaultdict[str, _Queue] = field(default_factory=lambda: defaultdict(_Queue))
    bindings: dict[str | None, frozenset[Binding]] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=count)

    def due_times(self) -> list[float]:
        return [at for queue in self.queues.values() for at in queue.due_at.values()]


class InMemoryTransport(ListingTransport):
    """Transports of one messenger share a broker if their DSNs are the same."""

    #: A queue that declares `x-max-priority` orders by it, as on RabbitMQ.
    has_priorities = True

    def __init__(self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext) -> None:
        # Symfony's `serialize` is accepted: messages here always pass through the serializer.
        query = {key: value for key, value in dsn.query.items() if key != "serialize"}
        parsed = Options.combine(options, query, block=options)
        topology = Topology.of(parsed, self._default_queue(dsn, options, context))
        self._attach(repr(dsn), topology, context.shared.setdefault(repr(dsn), InMemoryBroker()))

    def _default_queue(
        self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext
    ) -> str:
        """As in Symfony, two bare in-memory transports are two queues."""
        return context.transport_name

    def _attach(self, address: str, topology: Topology, broker: InMemoryBroker) -> None:
        super().__init__(address, topology)
        self.broker = broker
        # Nothing outlives the process, so no earlier run can have bound our queues.
        self.setup()

    def receiver(self, queue: str) -> Receiver:
        return _InMemoryReceiver(self, queue)

    def count(self, queue: str) -> Counts:
        states: list[str] = [delivery.state for delivery in self._list(queue)]
        return Counts(*map(states.count, ("ready", "delayed", "in progress")))

    def age_of_oldest(self, queue: str) -> float:
        with self.broker.changed:
            now = self.broker.clock()
            return now - min([now, *self.broker.queues[queue].due_at.values()])

    def _create(self) -> None:
        pass

    def _store(self, placements: Sequence[Placement]) -> None:
        with self.broker.changed:
            for name, packet in placements:
                queue, number = self.broker.queues[name], next(self.broker.numbers)
                queue.messages[number] = Delivery(packet.body, dict(packet.headers), name, number)
                queue.due_at[number] = self.broker.clock() + packet.delay / 1000
                heappush(queue.waiting, (queue.due_at[number], number))
            self.broker.changed.notify_all()

    def _read_bindings(self) -> frozenset[Binding]:
        return self.broker.bindings.get(self.topology.exchange, frozenset())

    _bindings_version = _read_bindings

    def _bind(self, bindings: Collection[Binding]) -> None:
        self.broker.bindings[self.topology.exchange] = self._read_bindings().union(bindings)

    def _unbind(self, bindings: Collection[Binding]) -> None:
        self.broker.bindings[self.topology.exchange] = self._read_bindings().difference(bindings)

    def _list(self, queue: str) -> Iterator[Delivery]:
        with self.broker.changed:
            stored, now = self.broker.queues[queue], self.broker.clock()
            found = stored.messages.items()
            return iter([replace(it, state=stored.state_of(number, now)) for number, it in found])

    def _remove(self, deliveries: Sequence[Delivery]) -> None:
        with self.broker.changed:
            for delivery in deliveries:
                self.broker.queues[delivery.queue].delete(delivery.receipt)

    def _reserve(self, deliveries: Sequence[Delivery], seconds: float) -> list[Delivery]:
        """Without a time limit, since whoever reserves cannot die before this broker does."""
        ours = []
        with self.broker.changed:
            now = self.broker.clock()
            for delivery in deliveries:
                stored, number = self.broker.queues[delivery.queue], delivery.receipt
                if number in stored.messages and stored.state_of(number, now) != "in progress":
                    stored.reserved.add(number)
                    ours.append(delivery)
        return ours

    def _unreserve(self, deliveries: Sequence[Delivery]) -> None:
        with self.broker.changed:
            for delivery in deliveries:
                self.broker.queues[delivery.queue].reserved.discard(delivery.receipt)
            self.broker.changed.notify_all()


class SyncTransport(InMemoryTransport):
    """Never holds a message: the send middleware sees it, and has the message handled at once."""

    def _store(self, placements: Sequence[Placement]) -> None:
        """Reached by what bypasses the bus, such as a relay. No worker would ever read it."""
        raise MessageRejected("sync:// cannot hold a message. Give the transport a broker's DSN.")


class UnknownTransport(InMemoryTransport):
    """Stands for a DSN that is not set, where nothing will connect. It could be any broker."""

    is_sql = True
    _takes_headers_exchange = True

    def __init__(self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext) -> None:
        super().__init__(dsn, {**options, "keep_handled": None}, context)

    def _default_queue(
        self, dsn: Dsn, options: Mapping[str, Any], context: TransportContext
    ) -> str:
        """On a real broker, transports that have one DSN and choose no queue share the default."""
        choosing_nothing = Options.model_fields.keys() - {"exchange", "queues", "queue_name"}
        given = {name for name, value in options.items() if value is not None}
        if not given <= choosing_nothing:
            return context.transport_name
        name: str = context.shared.setdefault(("default queue", repr(dsn)), context.transport_name)
        return name


def broker_has_priorities(transport: Transport) -> bool:
    """The brokers for which we do the routing keep each queue in the order of arrival."""
    if isinstance(transport, InMemoryTransport):
        return transport.has_priorities
    return not isinstance(transport, StoringTransport)


class _InMemoryReceiver(PollingReceiver):
    def __init__(self, transport: InMemoryTransport, queue: str) -> None:
        super().__init__(transport, queue)
        self._changed = transport.broker.changed
        self._clock = transport.broker.clock
        self._stored = transport.broker.queues[queue]
        self._max_priority = 0
        if transport.has_priorities and (options := transport.topology.queues.get(queue)):
            self._max_priority = int(options.arguments.get("x-max-priority", 0))

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        # Held from the claim into the wait, so that a send between them is not slept through.
        with self._changed:
            return super().receive(limit, timeout)

    def _claim(self, limit: int, timeout: float) -> list[Delivery]:
        stored, now = self._stored, self._clock()
        taken: list[tuple[int, bool]] = []
        for number, (_, lease_end) in stored.claims.items():
            if lease_end > now or len(taken) == limit:
                break
            if number not in stored.reserved:
                taken.append((number, True))
        taken += [(number, False) for number in self._take_due(limit - len(taken), now)]
        for number, _ in taken:
            self._lease(number)
        return [replace(stored.messages[number], redelivered=again) for number, again in taken]

    def _take_due(self, limit: int, now: float) -> list[int]:
        stored = self._stored
        # With priorities, any message that is due may be the next.
        wanted = len(stored.waiting) if self._max_priority else limit
        due: list[int] = []
        passed_over = []
        while len(due) < wanted and stored.waiting and stored.waiting[0][0] <= now:
            _, number = heappop(stored.waiting)
            if number not in stored.messages:
                continue
            if number in stored.reserved:
                passed_over.append(number)
            else:
                due.append(number)
        if self._max_priority:
            due.sort(key=self._priority_of, reverse=True)
        for number in passed_over + due[limit:]:
            heappush(stored.waiting, (stored.due_at[number], number))
        return due[:limit]

    def _priority_of(self, number: int) -> int:
        priority = as_count(self._stored.messages[number].headers.get(PRIORITY))
        return min(priority, self._max_priority)

    def _wait(self, timeout: float) -> None:
        self._changed.wait(min(timeout, self._poll_interval))

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        with self._changed:
            for delivery in filter(self._owns, deliveries):
                self._stored.delete(delivery.receipt)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        with self._changed:
            for delivery in filter(self._owns, deliveries):
                number = delivery.receipt
                del self._stored.claims[number]
                heappush(self._stored.waiting, (self._stored.due_at[number], number))
            self._changed.notify_all()

    def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        with self._changed:
            for delivery in filter(self._owns, deliveries):
                self._lease(delivery.receipt)
            return [delivery for delivery in deliveries if not self._owns(delivery)]

    def record_crash(self, delivery: Delivery) -> Delivery | None:
        with self._changed:
            if not self._owns(delivery):
                return None
            delivery.headers[CRASHES] = delivery.crashes + 1
            return delivery

    def _lease(self, number: int) -> None:
        self._stored.claims[number] = (self, self._clock() + self.lease)
        self._stored.claims.move_to_end(number)

    def _owns(self, delivery: Delivery) -> bool:
        return self._stored.claims.get(delivery.receipt, (None,))[0] is self
