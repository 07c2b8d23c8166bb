"""A transport as dispatching sees it: envelopes in, confirmed packets out."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from bridge import headers as names
from bridge.awaiting import is_on_loop, wait_for
from bridge.correlation import correlation_of
from bridge.envelope import Envelope
from bridge.errors import ConfigError, InvalidMessage
from bridge.forking import cached_property
from bridge.routing.courier import Courier
from bridge.routing.resolvers import RoutingKeyResolver
from bridge.routing.unrouted import UnroutedKeeper
from bridge.serializer import Serializer
from bridge.serializer.php import require_readable_by_php
from bridge.stamps import (
    DelayStamp,
    HeadersStamp,
    MessageIdStamp,
    PriorityStamp,
    RoutingKeyStamp,
    StampKinds,
)
from bridge.text import shorten
from bridge.transports.base import Packet, Transport
from bridge.transports.in_memory import broker_has_priorities
from bridge.transports.options import MAX_ROUTING_KEY_BYTES

_MAX_HEADER_BYTES = 32 * 1024
_TRAVELLING = StampKinds(MessageIdStamp, RoutingKeyStamp, DelayStamp, PriorityStamp, HeadersStamp)
_RESERVED_HEADERS = (names.ANY_STAMP_PREFIX, names.OWN_PREFIX)


class Sender:
    def __init__(
        self,
        name: str,
        transport: Transport,
        serializer: Serializer,
        resolver: RoutingKeyResolver,
        *,
        peer_is_symfony: bool = False,
        requires_transaction: bool = False,
    ) -> None:
        self.name = name
        self.transport = transport
        self.serializer = serializer
        self.requires_transaction = requires_transaction
        #: The SQL transport in which dispatched messages wait for the relay.
        self.outbox: Sender | None = None
        self._resolver = resolver
        self._peer_is_symfony = peer_is_symfony
        self._max_bytes = transport.topology.options.max_message_bytes
        self._unrouted = UnroutedKeeper(name, transport)
        self._courier = Courier(self.deliver)

    @property
    def first_stop(self) -> "Sender":
        return self.outbox or self

    @property
    def bare_serializer(self) -> Any:
        """The one that writes the bytes, without any that wrap it."""
        serializer = self.serializer
        while inner := getattr(serializer, "serializer", None):
            serializer = inner
        return serializer

    @cached_property
    def has_priorities(self) -> bool:
        """Whether a message from here may reach a queue that orders by priority."""
        topology = self.transport.topology
        if not broker_has_priorities(self.transport):
            return False
        if topology.exchange or not topology.options.auto_setup:
            return True  # Others declare queues, which cannot be seen from here.
        # Since RabbitMQ 4, a quorum queue has priorities without asking for them.
        return any(
            "x-max-priority" in queue.arguments or queue.arguments.get("x-queue-type") == "quorum"
            for queue in topology.queues.values()
        )

    def pack(self, envelope: Envelope) -> Packet:
        """The packet for `first_stop`. Raises `InvalidMessage` rather than make a bad one."""
        body, headers = self.serializer.encode(envelope)
        packet = Packet(body, headers)
        name = envelope.message.message_name
        key = None
        stamp: Any
        for stamp in envelope.stamps:
            kind = _TRAVELLING[type(stamp)]
            if kind is None:
                continue
            if kind is MessageIdStamp:
                headers[names.MESSAGE_ID] = _short(stamp.message_id, "message id")
            elif kind is RoutingKeyStamp:
                key = _short(stamp.routing_key, "routing key")
            elif kind is DelayStamp:
                packet.delay = stamp.delay
            elif kind is PriorityStamp:
                headers[names.PRIORITY] = stamp.priority
            elif kind is HeadersStamp:
                headers |= _plain_headers(stamp.headers)
        if correlation := correlation_of(envelope):
            headers[names.CORRELATION_ID] = _short(correlation.correlation_id, "correlation id")
            if correlation.causation_id:
                headers[names.CAUSATION_ID] = _short(correlation.causation_id, "causation id")
        if key is None and (key := self.default_key(envelope.message)):
            _short(key, "routing key")
        if key:
            headers[names.ROUTING_KEY] = key
        if len(body) > self._max_bytes:
            raise InvalidMessage(
                f"{name} has {len(body)} bytes, and '{self.name}' takes {self._max_bytes}. Send a "
                "reference to the data instead, or raise the option max_message_bytes."
            )
        if self._peer_is_symfony:
            require_readable_by_php(envelope.message, body, headers)
        if self.outbox:
            headers[names.OUTBOX_TARGET] = self.name
            packet.queue = next(iter(self.outbox.transport.topology.queues))
        return packet

    def pack_new(self, message: Any) -> Packet:
        """For a message of our own, which needs no bus."""
        return self.pack(Envelope(message, [MessageIdStamp(new_message_id())]))

    def default_key(self, message: Any) -> str:
        topology = self.transport.topology
        key = topology.exchange_options.default_publish_routing_key
        if key is None and topology.exchange_type == "topic":
            return self._resolver.resolve(message)
        return key or ""

    def send(self, packets: Sequence[Packet]) -> None:
        """`deliver`, but without blocking the loop if the caller is on one."""
        if is_on_loop():
            wait_for(self._courier.send_async(packets))
        else:
            self.deliver(packets)

    def deliver(self, packets: Sequence[Packet]) -> None:
        """Return once the broker has confirmed every packet."""
        if unrouted := self.transport.send(packets):
            self._unrouted.settle(unrouted, self.transport.send)
            self._unrouted.trim()
        elif self._unrouted.may_fill_unseen:
            self._unrouted.note_delays(packets)

    def deliver_within(self, connection: Any, packets: Sequence[Packet]) -> None:
        send = partial(self.transport.send_within, connection)
        if unrouted := send(packets):
            self._unrouted.settle(unrouted, send)
            self._unrouted.trim(in_background=True)

    def can_join(self, database_url: Any) -> bool:
        return self.transport.can_join(database_url)

    def require_no_transaction(self) -> None:
        if self.requires_transaction:
            raise ConfigError(
                f"The transport '{self.name}' sets require_transaction. Dispatch with a "
                "TransactionStamp(session), or from a handler under the transaction middleware "
                "on the same database."
            )

    def close(self) -> None:
        self._courier.close()
        self.transport.close()


def new_message_id() -> str:
    return os.urandom(16).hex()


def _short(text: str, what: str) -> str:
    if (
        not isinstance(text, str)
        or not text.isprintable()
        or len(text.encode()) > MAX_ROUTING_KEY_BYTES
    ):
        raise InvalidMessage(
            f"The {what} {shorten(repr(text), 80)} must be printable text of at most "
            f"{MAX_ROUTING_KEY_BYTES} bytes."
        )
    return text


def _plain_headers(headers: Mapping[str, Any]) -> Mapping[str, Any]:
    for name, value in headers.items():
        if _short(name, "header name").startswith(_RESERVED_HEADERS) or name == names.TYPE:
            raise InvalidMessage(f"The header '{name}' is reserved. Choose another name.")
        if (
            not isinstance(value, str | int | float)
            or value in (math.inf, -math.inf)
            or value != value
        ):
            raise InvalidMessage(f"The header '{name}' must be text or a number, not {value!r}.")
    if len(repr(headers)) > _MAX_HEADER_BYTES:
        raise InvalidMessage("The headers pass 32 KiB. Put large data in the message itself.")
    return headers
