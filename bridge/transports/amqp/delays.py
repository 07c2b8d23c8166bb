"""Delays of any length from one fixed set of queues.

Queue n holds a message for 50 ms x 2**n. A message passes through the queues that match the
binary digits of its delay, longest first, steered by headers. All messages in a queue wait
equally long, so a short delay never waits behind a long one, and the routing key is untouched.

They are quorum queues, whatever the others are: a classic queue forgets a message before the next
has stored it, and a broker that is killed just then loses it.
"""

from bridge.headers import Headers
from bridge.stamps import MAX_DELAY_MS
from bridge.transports.amqp.declarations import (
    QUORUM,
    Declarations,
    declare_exchange,
    declare_queue,
)
from bridge.transports.amqp.link import Link
from bridge.transports.amqp.messages import DELAY_PREFIX
from bridge.transports.options import DelayOptions
from bridge.transports.topology import Topology

_UNIT_MS = 50
_TO_QUEUE = f"{DELAY_PREFIX}Queue"
_TO_EXCHANGE = f"{DELAY_PREFIX}Exchange"
_OR_KEEP = f"{DELAY_PREFIX}Or-Keep"
_SAFE_HANDOVER = QUORUM | {
    "x-dead-letter-strategy": "at-least-once",
    "x-overflow": "reject-publish",
}


class DelayLine:
    def __init__(
        self, topology: Topology, options: DelayOptions, declarations: Declarations
    ) -> None:
        self._topology = topology
        self._declarations = declarations
        self._arguments = options.arguments
        self._quorum = self._arguments.get("x-queue-type") != "classic"
        self._prefix = options.exchange_name + ("" if self._quorum else ".classic")
        self._exit = f"{self._prefix}.due"
        self._keeps_unrouted = bool(declarations.twin) and topology.unrouted_policy != "drop"

    def route(self, delay: int, queue: str | None) -> tuple[str, Headers]:
        """The exchange to publish to, and the headers that steer to a queue or our exchange."""
        units = _units(delay)
        steering = {_digit(n): "1" for n in range(units.bit_length()) if units >> n & 1}
        if queue is not None:
            steering[_TO_QUEUE] = queue
        elif self._topology.exchange:
            steering[_TO_EXCHANGE] = self._topology.exchange
            if self._keeps_unrouted:
                steering[_OR_KEEP] = self._topology.exchange
        return self._stage(units.bit_length() - 1), steering

    def ensure(self, link: Link, queue: str | None, delay: int = MAX_DELAY_MS) -> None:
        for level in range(-1, _units(delay).bit_length()):
            if (self, level) not in link.declared:
                self._declare_stage(link, level)
                link.declared.add((self, level))
        if (self, queue) not in link.declared:
            self._bind_destination(link, queue)
            link.declared.add((self, queue))

    def _stage(self, level: int) -> str:
        return f"{self._prefix}.{_UNIT_MS << level}ms" if level >= 0 else self._exit

    def _declare_stage(self, link: Link, level: int) -> None:
        name, onward = self._stage(level), self._stage(level - 1)
        if level >= 0:
            declare_exchange(link, name, "headers", {"alternate-exchange": onward})
            arguments = {"x-message-ttl": _UNIT_MS << level, "x-dead-letter-exchange": onward}
            arguments |= _SAFE_HANDOVER if self._quorum else {}
            declare_queue(link, name, self._arguments | arguments)
            link.admin.queue_bind(name, name, arguments={_digit(level): "1"})
            return
        declare_exchange(link, name, "headers")
        if self._quorum:
            # A quorum queue holds back what reaches no queue, and then everything behind it.
            declare_queue(link, name, {"x-max-length": 0})
            link.admin.queue_bind(name, name)

    def _bind_destination(self, link: Link, queue: str | None) -> None:
        exchange = self._topology.exchange
        if queue is not None:
            link.admin.queue_bind(queue, self._exit, arguments={_TO_QUEUE: queue})
            return
        link.admin.exchange_bind(exchange, self._exit, arguments={_TO_EXCHANGE: exchange})
        if self._keeps_unrouted:
            self._declarations.ensure_unrouted_catch(link)
            twin = self._declarations.twin
            link.admin.exchange_bind(twin, self._exit, arguments={_OR_KEEP: exchange})


def _units(delay: int) -> int:
    return -(-delay // _UNIT_MS)


def _digit(level: int) -> str:
    return f"{DELAY_PREFIX}{level}"
