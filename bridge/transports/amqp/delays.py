"""The delay line: delays of any length from one fixed set of queues.

Stage n holds a message for 50 ms x 2**n. A message passes the stages that match the binary digits
of its delay, longest first. All messages in a stage wait equally long, so a short delay never waits
behind a long one. Headers do the steering, so the routing key is untouched.

    wait.400ms -> wait.200ms -> wait.100ms -> wait.50ms -> to.DESTINATION -> out -> DESTINATION
                \\-- what any of these steps finds no way for --> stranded

Each is a quorum queue that hands a message on at least once, and keeps it until that is confirmed.
After 32 refusals such a queue hands on nothing more, so each destination has its own last queue.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from amqp.exceptions import AccessRefused, NotFound, PreconditionFailed

from bridge.errors import ConfigError, TransportMisconfigured
from bridge.headers import PRIORITY, Headers, as_count
from bridge.stamps import MAX_DELAY_MS
from bridge.transports.amqp import steering
from bridge.transports.amqp.declarations import Declarations
from bridge.transports.amqp.link import Link
from bridge.transports.amqp.queues import (
    HANDING_ON,
    QUEUE_TYPE,
    QUORUM,
    STEP_SECONDS,
    Queue,
    declare_exchange,
    gate_of,
    has_exchange,
    replicated,
)
from bridge.transports.amqp.steering import Destination
from bridge.transports.base import Packet
from bridge.transports.options import DelayOptions
from bridge.transports.topology import Topology

_LEVELS = range(steering.top_level(MAX_DELAY_MS) + 1)
# RabbitMQ 4 moves a message of a higher priority to a quorum queue's head, and expires only the
# head. Such messages would hold the others up, so they get stages of their own.
_HIGHEST_USUAL_PRIORITY = 4
_USUAL, _URGENT = "wait", "wait-urgent"
_CHECK_INTERVAL = 1
_LONGEST_NAME = 240


class Path(NamedTuple):
    """The part of the line that a message needs."""

    lane: str
    top_level: int
    destination: Destination


class DelayLine:
    def __init__(
        self, topology: Topology, options: DelayOptions, declarations: Declarations
    ) -> None:
        self._topology = topology
        self._declarations = declarations
        self._prefix = options.exchange_name
        self._due = f"{self._prefix}.due-now"
        self._out = f"{self._prefix}.out"
        self._sink = Queue(f"{self._prefix}.dropped", QUORUM | {"x-message-ttl": 0})
        self.stranded = f"{self._prefix}.stranded"
        # Classic queues lose what they are handing on in a kill, so that wish is left to PHP's.
        wants_classic = options.arguments.get(QUEUE_TYPE) == "classic"
        self._arguments = {} if wants_classic else dict(options.arguments)
        self._arguments.pop("x-expires", None)
        #: Where the messages come out that were delayed in the stored format 1.
        self._former_exit = f"{self._prefix}{'.classic' if wants_classic else ''}.due"
        self.is_known_to_exist = False
        self._drops_unrouted = topology.unrouted_policy == "drop"
        self.destinations = [Destination(queue) for queue in topology.queues]
        if topology.exchange:
            self.destinations.append(Destination(topology.exchange, is_exchange=True))
        for name in map(self._last_queue, self.destinations):
            if len(name.encode()) > _LONGEST_NAME:
                raise ConfigError(
                    f"The queue name '{name}' is too long for RabbitMQ. Shorten its parts.",
                    path=("options", "delay"),
                )

    def path_of(self, packet: Packet, queue: str | None) -> Path:
        """To a queue, or else to our exchange."""
        is_urgent = as_count(packet.headers.get(PRIORITY)) > _HIGHEST_USUAL_PRIORITY
        destination = Destination(queue) if queue else self.destinations[-1]
        return Path(_URGENT if is_urgent else _USUAL, steering.top_level(packet.delay), destination)

    def entrance(self, path: Path) -> str:
        """The exchange to publish to. It vanishes with its stage, so a send notices that."""
        return gate_of(self._stage(path.lane, path.top_level))

    def headers_for(self, delay: int, destination: Destination) -> Headers:
        headers = steering.steer(delay, destination)
        if destination.is_exchange:
            headers |= self._fallback(destination)
        return headers

    def ensure(self, link: Link, path: Path) -> None:
        """Declare the path if a part of it is missing. A busy sender looks once a second."""
        if time.monotonic() < link.checked_until.get(path, 0):
            return
        is_whole = self._is_whole(link, path)
        if not self._topology.options.auto_setup:
            if not is_whole:
                raise TransportMisconfigured(
                    f"RabbitMQ lacks some of the queues {self._prefix}.* that a delay for "
                    f"'{path.destination.name}' needs. Run `messenger setup-transports`."
                )
        elif is_whole:
            self._bind_destination(link, path.destination)
        else:
            self.declare(link, [path.lane], [path.destination])
        self.is_known_to_exist = True
        link.checked_until[path] = time.monotonic() + _CHECK_INTERVAL

    def setup(self, link: Link) -> None:
        # The urgent stages are seldom needed, so they wait for their first use if they may.
        lanes = [_USUAL] if self._topology.options.auto_setup else [_USUAL, _URGENT]
        self.declare(link, lanes, self.destinations)

    def declare(self, link: Link, lanes: list[str], destinations: list[Destination]) -> None:
        """All stages at once, so that no longer delay has to wait for its own later."""
        queues = [Queue(self.stranded, replicated(link), may_differ=True)]
        queues += [self._stage_queue(lane, level) for lane in lanes for level in _LEVELS]
        queues += [self._holding(self._last_queue(each), 0, self._out) for each in destinations]
        if self._drops_unrouted:
            queues.append(self._sink)
        try:
            self._declarations.queue_maker.declare(link, queues)
        except PreconditionFailed as error:
            raise TransportMisconfigured(
                f"{error}. All who share the queues {self._prefix}.* need the same "
                "delay.arguments. For queues of its own, give this transport a delay.exchange_name."
            ) from error
        self._declare_junctions(link, [self._due, self._out])
        for lane in lanes:
            self._connect_stages(link, lane)
        for destination in destinations:
            self._bind_destination(link, destination)
        self._adopt_former_exit(link, destinations)

    def restore_exits(self, link: Link, queue: str) -> None:
        """Bind a worker's queue and exchange to the line: deleting them undoes that."""
        self._declare_junctions(link, [self._out])
        for destination in self.destinations:
            if destination.is_exchange or destination.name == queue:
                self._bind_exit(link, destination)

    def has_all_junctions(self, link: Link) -> bool:
        """A stage whose exchange is missing keeps its messages, where AMQP cannot see them."""
        try:
            link.require_exchanges([self._after(_USUAL, level) for level in _LEVELS])
        except NotFound:
            return False
        return True

    def _stage(self, lane: str, level: int) -> str:
        return f"{self._prefix}.{lane}.{steering.UNIT_MS << level}ms"

    def _after(self, lane: str, level: int) -> str:
        """The exchange that a stage hands its messages to."""
        return f"{self._stage(lane, level)}.next" if level else self._due

    def _last_queue(self, destination: Destination) -> str:
        kind = "to-exchange" if destination.is_exchange else "to"
        return f"{self._prefix}.{kind}.{destination.name}"

    def _stage_queue(self, lane: str, level: int) -> Queue:
        milliseconds = steering.UNIT_MS << level
        return self._holding(self._stage(lane, level), milliseconds, self._after(lane, level))

    def _holding(self, name: str, milliseconds: int, onward: str) -> Queue:
        timing = {"x-message-ttl": milliseconds, "x-dead-letter-exchange": onward}
        return Queue(name, self._arguments | HANDING_ON | timing)

    def _fallback(self, exchange: Destination) -> Headers:
        """A due message must reach some queue, or it would stay and block those behind it."""
        return {steering.OR_DROP if self._drops_unrouted else steering.OR_KEEP: exchange.name}

    def _is_whole(self, link: Link, path: Path) -> bool:
        """Bindings cannot be seen, but a message that misses one is stranded and not lost."""
        levels = range(path.top_level + 1)
        queues = [self.stranded, self._last_queue(path.destination)]
        queues += [self._stage(path.lane, level) for level in levels]
        exchanges = [self._out, *map(gate_of, queues)]
        exchanges += [self._after(path.lane, level) for level in levels]
        try:
            link.require_exchanges(exchanges)
        except NotFound:
            return False
        except AccessRefused:
            # Newer servers let only those look who have some right on the exchange.
            return not self._topology.options.auto_setup
        return True

    def _declare_junctions(self, link: Link, names: Iterable[str]) -> None:
        for name in names:
            declare_exchange(link, name, "headers", {"alternate-exchange": gate_of(self.stranded)})

    def _connect_stages(self, link: Link, lane: str) -> None:
        """A digit of 0 has its own binding, so a missing stage is never just skipped."""
        for level in _LEVELS[:-1]:
            link.allow(STEP_SECONDS)
            junction = self._after(lane, level + 1)
            self._declare_junctions(link, [junction])
            waiting, skipping = steering.digit(level, True), steering.digit(level, False)
            link.admin.queue_bind(self._stage(lane, level), junction, arguments=waiting)
            link.admin.exchange_bind(self._after(lane, level), junction, arguments=skipping)

    def _bind_destination(self, link: Link, destination: Destination) -> None:
        if destination.is_exchange and self._drops_unrouted:
            link.admin.queue_bind(self._sink.name, self._out, arguments=self._fallback(destination))
        elif destination.is_exchange:
            self._declarations.ensure_unrouted(link)
        self._bind_exit(link, destination)
        last_queue = self._last_queue(destination)
        link.admin.queue_bind(last_queue, self._due, arguments=destination.header)

    def _bind_exit(self, link: Link, destination: Destination) -> None:
        if not destination.is_exchange:
            link.admin.queue_bind(destination.name, self._out, arguments=destination.header)
            return
        link.admin.exchange_bind(destination.name, self._out, arguments=destination.header)
        keeping = {steering.OR_KEEP: destination.name}
        link.admin.exchange_bind(self._declarations.twin, self._out, arguments=keeping)

    def _adopt_former_exit(self, link: Link, destinations: list[Destination]) -> None:
        """Messages of format 1 finish their own line, and then find their way as ours do."""
        if not has_exchange(link, self._former_exit):
            return
        for destination in destinations:
            onward = [self._out]
            if destination.is_exchange and not self._drops_unrouted:
                onward.append(f"{self._declarations.twin}")
            for exchange in onward:
                link.admin.exchange_bind(exchange, self._former_exit, arguments=destination.header)
        # That line sends every message to a queue of length 0 as well. A policy can make that
        # queue refuse them, which stops the line. One where they expire at once refuses none.
        self._declarations.queue_maker.declare(link, [self._sink])
        link.admin.queue_bind(self._sink.name, self._former_exit)
        with suppress(NotFound):
            link.admin.queue_unbind(self._former_exit, self._former_exit)
