"""What becomes of messages that no queue binds."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

from bridge.errors import MessageRejected, TransportError
from bridge.headers import ROUTING_KEY
from bridge.routing.copies import parked_copy
from bridge.text import printable
from bridge.transports import topology
from bridge.transports.base import Packet, Transport

logger = logging.getLogger(__name__)

_MAX_WARNED_KEYS = 1000


class Unroutable(MessageRejected):
    """No queue binds the routing key of `packets`. The others of their batch were confirmed."""

    packets: Sequence[Packet] = ()


class UnroutedKeeper:
    def __init__(self, transport_name: str, transport: Transport) -> None:
        self._transport_name = transport_name
        self._transport = transport
        self._warned_keys: set[str] = set()
        self._until_trim = 0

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
            self._until_trim -= len(packets)

    def trim(self, *, in_background: bool = False) -> None:
        """Now and then, as counting is slow. A caller inside a transaction must not wait for it."""
        if self._until_trim < 0:
            self._until_trim = topology.MAX_UNROUTED // 100
            if in_background:
                threading.Thread(target=self._try_dropping, name="trim", daemon=True).start()
            else:
                self._try_dropping()

    def _try_dropping(self) -> None:
        with suppress(TransportError):  # The send has succeeded, and the next trim makes up.
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        queue = self._transport.topology.unrouted_queue
        excess = self._transport.count(queue).ready - topology.MAX_UNROUTED
        if excess > 0:
            logger.warning("%s is full. Dropping its %d oldest messages.", queue, excess)
            with self._transport.browse(queue) as listing:
                oldest = islice(listing.messages, excess)
                while chunk := list(islice(oldest, 500)):
                    listing.remove(chunk)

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
