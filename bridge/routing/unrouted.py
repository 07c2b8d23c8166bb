"""What becomes of messages that no queue binds."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from bridge.errors import MessageRejected, TransportError
from bridge.headers import ROUTING_KEY
from bridge.routing.copies import parked_copy
from bridge.text import printable
from bridge.transports.base import Packet, Transport

logger = logging.getLogger(__name__)

_MAX_WARNED_KEYS = 1000
_WORTH_A_WARNING = 1000


class Unroutable(MessageRejected):
    """No queue binds the routing key of `packets`. The others of their batch were confirmed."""

    packets: Sequence[Packet] = ()


class UnroutedKeeper:
    def __init__(self, transport_name: str, transport: Transport) -> None:
        self._transport_name = transport_name
        self._transport = transport
        self._warned_keys: set[str] = set()
        self._limit = transport.topology.options.unrouted_limit
        self._warn_at = _WORTH_A_WARNING
        self._until_count = 0
        #: The broker routes a delayed message when it falls due, and may then keep it by itself.
        self.may_fill_unseen = bool(transport.stranded_queue and transport.topology.exchange)

    def settle(self, packets: Sequence[Packet], send: Callable[[list[Packet]], object]) -> None:
        policy = self._transport.topology.unrouted_policy
        if policy == "raise":
            error = Unroutable(
                f"{self._reason(packets[0])}. Add it to a queue's binding_keys and run `messenger "
                f"setup-transports`, or set `unrouted: keep` on '{self._transport_name}'."
            )
            error.packets = packets
            raise error
        if policy == "keep":
            send([self._copy(packet) for packet in packets])
            self._until_count -= len(packets)

    def note_delays(self, packets: Sequence[Packet]) -> None:
        for packet in packets:
            if packet.delay and not packet.queue:
                self._until_count -= 1
        self.trim()

    def trim(self, *, in_background: bool = False) -> None:
        """Apply `unrouted_limit`, or warn of a growing pile. Now and then, as counting is slow.

        A caller inside a transaction must not wait for that.
        """
        if self._until_count < 0:
            self._until_count = (self._limit or self._warn_at) // 100
            if in_background:
                threading.Thread(target=self._look_at_pile, name="trim", daemon=True).start()
            else:
                self._look_at_pile()

    def _look_at_pile(self) -> None:
        queue = self._transport.topology.unrouted_queue
        with suppress(TransportError):  # The send has succeeded, and the next look makes up.
            size = self._transport.count(queue).ready
            if self._limit is None:
                self._warn_if_grown(queue, size)
            elif size > self._limit:
                logger.warning(
                    "%s is past its unrouted_limit. Dropping its %d oldest messages.",
                    queue,
                    size - self._limit,
                )
                self._transport.drop_oldest(queue, size - self._limit)

    def _warn_if_grown(self, queue: str, size: int) -> None:
        if size >= self._warn_at:
            self._warn_at = 2 * size
            logger.warning(
                "%s holds %d messages that no queue binds. Bind and replay them, or give '%s' "
                "the option `unrouted_limit: N` or `unrouted: drop`.",
                queue,
                size,
                self._transport_name,
            )
        self._until_count = self._warn_at - size - 1

    def _copy(self, packet: Packet) -> Packet:
        queue, reason = self._transport.topology.unrouted_queue, self._reason(packet)
        if reason not in self._warned_keys and len(self._warned_keys) < _MAX_WARNED_KEYS:
            self._warned_keys.add(reason)
            logger.warning(
                "%s. Such messages are kept in %s. Once a queue binds them, run "
                "`messenger failed:retry --transport %s --all`.",
                *(reason, queue, self._transport_name),
            )
        return parked_copy(packet, Unroutable(reason), self._transport_name, queue)

    def _reason(self, packet: Packet) -> str:
        key = printable(packet.headers.get(ROUTING_KEY, ""))
        return f"No queue binds '{key}' on the exchange '{self._transport.topology.exchange}'"
