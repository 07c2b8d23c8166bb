"""Publishes packets: to our exchange, straight to a queue, or into the delay line."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from bridge.errors import TransportError, TransportMisconfigured
from bridge.headers import ROUTING_KEY, Headers
from bridge.transports.amqp.declarations import Declarations
from bridge.transports.amqp.delays import DelayLine
from bridge.transports.amqp.link import Link, Publication
from bridge.transports.amqp.messages import to_message
from bridge.transports.amqp.queues import gate_of
from bridge.transports.base import Packet
from bridge.transports.topology import Topology

#: A packet, and the queue that it goes straight to. None stands for our exchange.
Addressed = tuple[Packet, str | None]


class Entrance(NamedTuple):
    """Where a message enters the broker."""

    exchange: str
    #: None stands for the message's own.
    routing_key: str | None
    #: The headers that steer it through the delay line.
    directions: Headers


class Publisher:
    def __init__(self, topology: Topology, declarations: Declarations, delays: DelayLine) -> None:
        self._topology = topology
        self._declarations = declarations
        self._delays = delays
        self._may_declare = topology.options.auto_setup
        self._our_exchange = Entrance(topology.exchange or "", None, {})

    def send(self, link: Link, packets: Sequence[Packet]) -> list[Packet]:
        """Returns those that no queue binds."""
        addressed: list[Addressed] = []
        for packet in packets:
            if packet.queue or self._topology.exchange:
                addressed.append((packet, packet.queue))
            else:
                addressed += [(packet, queue) for queue in self._topology.queues]
        returned = self._publish(link, addressed)
        if not returned:
            return []
        may_be_deleted = self._topology.queues or any(map(_needs_no_binding, returned))
        if may_be_deleted and self._may_declare:
            link.forget_declarations()
            returned = self._publish(link, returned)
        if stuck := next(filter(_needs_no_binding, returned), None):
            packet, queue = stuck
            missing = "queue for this delay" if packet.delay else f"queue '{queue}'"
            raise TransportMisconfigured(
                f"RabbitMQ has no {missing}. Run `messenger setup-transports`."
            )
        return [packet for packet, _ in returned]

    def _publish(self, link: Link, addressed: Sequence[Addressed]) -> list[Addressed]:
        """Returns those that reached no queue."""
        # All declaring comes first: if it failed halfway, a second attempt would repeat messages.
        time_left = link.deadline - time.monotonic()
        entrances = self._entrances(link, addressed)
        link.allow(time_left)
        publications = []
        for (packet, queue), (exchange, key, directions) in zip(addressed, entrances, strict=True):
            message = to_message(packet, directions, link.frame_max, is_direct=queue is not None)
            if key is None:
                key = packet.headers.get(ROUTING_KEY, "")
            publications.append(Publication(exchange, key, message))
            link.publish(publications[-1])
        outcome = link.confirm(publications)
        if outcome.refused:
            raise TransportError(
                "RabbitMQ refused a message. A queue may be full, or short of a leader."
            )
        return [addressed[position] for position in outcome.returned]

    def _entrances(self, link: Link, addressed: Sequence[Addressed]) -> list[Entrance]:
        if self._may_declare:
            self._declarations.ensure_main(link)
        undelayed: dict[str | None, Entrance] = {None: self._our_exchange}
        entrances = []
        for packet, queue in addressed:
            if queue and queue not in undelayed:
                undelayed[queue] = self._into_queue(link, queue)
            if packet.delay:
                entrances.append(self._into_delay_line(link, packet, queue))
            else:
                entrances.append(undelayed[queue])
        return entrances

    def _into_queue(self, link: Link, queue: str) -> Entrance:
        declarations = self._declarations
        if queue == self._topology.unrouted_queue:
            if self._may_declare:
                declarations.ensure_unrouted(link)
            queue = declarations.unrouted_store(link)
        if self._may_declare:
            declarations.ensure_side_queue(link, queue)
        # Through its gate, since another process may be creating the queue anew at this moment.
        if declarations.queue_maker.is_quorum(queue):
            return Entrance(gate_of(queue), "", {})
        return Entrance("", queue, {})

    def _into_delay_line(self, link: Link, packet: Packet, queue: str | None) -> Entrance:
        path = self._delays.path_of(packet, queue)
        self._delays.ensure(link, path)
        directions = self._delays.headers_for(packet.delay, path.destination)
        return Entrance(self._delays.entrance(path), "" if queue else None, directions)


def _needs_no_binding(addressed: Addressed) -> bool:
    """Whether it goes straight to a queue, be that the first of the delay line."""
    packet, queue = addressed
    return bool(queue or packet.delay)
