"""Between our bytes and headers, and AMQP's messages with their properties."""

import math
import struct
import time
from typing import Any, NamedTuple

from amqp import Message
from amqp.exceptions import FrameSyntaxError

from bridge import headers as names
from bridge.errors import MessageRejected
from bridge.headers import Headers
from bridge.transports.amqp import steering
from bridge.transports.base import Packet
from bridge.transports.wrapping import unwrap, wrap

_PERSISTENT = 2
_WRAPPED = "X-Bridge-Wrapped"
_PROPERTY_HEADERS = {
    "content_type": names.CONTENT_TYPE,
    "message_id": names.MESSAGE_ID,
    "priority": names.PRIORITY,
    "content_encoding": "X-Amqp-Content-Encoding",
    "correlation_id": "X-Amqp-Correlation-Id",
    "reply_to": "X-Amqp-Reply-To",
    "type": "X-Amqp-Type",
    "app_id": "X-Amqp-App-Id",
}
_HEADER_PROPERTIES = {header: name for name, header in _PROPERTY_HEADERS.items()}
_DELIVERY_COUNT = "x-delivery-count"
_BROKERS_OWN = (
    steering.PREFIX,
    "x-death",
    "x-first-death-",
    "x-last-death-",
    "x-acquired-count",
    _DELIVERY_COUNT,
)
# One of these comes with any of the above.
_SIGNS_OF_THE_BROKER = {"x-death", "x-acquired-count", _DELIVERY_COUNT, steering.DUE_AT}
_UNWRITABLE = (
    struct.error,
    FrameSyntaxError,
    TypeError,
    AttributeError,
    ValueError,
    RecursionError,
)
# RabbitMQ adds a record to the headers at each delay queue, and all must fit in one frame.
_SHARE_OF_A_FRAME_IF_DELAYED = 0.75
_SHARE_OF_A_FRAME = 0.95


class Outbound(Message):  # type: ignore[misc]
    """Encodes its properties at once, so that bad ones are found before anything is written."""

    def __init__(self, body: bytes, **properties: Any) -> None:
        super().__init__(body, **properties)
        self.encoded_properties: bytes = super()._serialize_properties()

    def _serialize_properties(self) -> bytes:
        return self.encoded_properties


class Arrival(NamedTuple):
    tag: int
    redelivered: bool
    #: Empty if it came through the default exchange, where the key is just the queue's name.
    routing_key: str
    message: Message

    @property
    def headers(self) -> Headers:
        """As they came, with those of the broker and of the delay line."""
        return self.message.properties.get("application_headers") or {}

    @property
    def delivery_count(self) -> int:
        """How often a quorum queue has delivered it before."""
        return names.as_count(self.headers.get(_DELIVERY_COUNT))

    @property
    def is_counted(self) -> bool:
        """A quorum queue says so from the second delivery, and before RabbitMQ 4 from the first."""
        return _DELIVERY_COUNT in self.headers

    @property
    def steering(self) -> Headers:
        headers = self.headers.items()
        return {name: value for name, value in headers if str(name).startswith(steering.PREFIX)}

    def unpack(self) -> tuple[bytes, Headers]:
        properties, body = self.message.properties, self.message.body or b""
        headers = properties.get("application_headers") or {}
        if _WRAPPED in headers:
            return unwrap(body)
        if not _SIGNS_OF_THE_BROKER.isdisjoint(headers):
            headers = {k: v for k, v in headers.items() if not str(k).startswith(_BROKERS_OWN)}
        for name, value in properties.items():
            if name in _PROPERTY_HEADERS and value:
                headers[_PROPERTY_HEADERS[name]] = value
        if self.routing_key:
            headers.setdefault(names.ROUTING_KEY, self.routing_key)
        return body, headers


def to_message(packet: Packet, directions: Headers, frame_max: int, *, is_direct: bool) -> Outbound:
    """`directions` steer it through the delay line. A direct message bypasses our exchange."""
    table, properties = dict(directions), {}
    for name, value in packet.headers.items():
        if name in _HEADER_PROPERTIES:
            properties[_HEADER_PROPERTIES[name]] = value
        elif str(name).startswith(_BROKERS_OWN):
            continue  # RabbitMQ trusts them to be its own.
        elif not is_direct:
            # An inlet's queue passes a delayed message on under another key.
            if name != names.ROUTING_KEY or directions:
                table[name] = value
        else:
            # RabbitMQ reads these as more routing keys, and a copy is for one queue only.
            table[f"X-Amqp-{name}" if name in ("CC", "BCC") else name] = value
    try:
        _require_finite(table)
        message = _persistent(packet.body, table, **properties)
        share = _SHARE_OF_A_FRAME_IF_DELAYED if directions else _SHARE_OF_A_FRAME
        if len(message.encoded_properties) < frame_max * share:
            return message
    except _UNWRITABLE:
        pass
    if packet.queue is None:
        raise MessageRejected("The message's headers do not fit in an AMQP frame. Send fewer.")
    return _persistent(wrap(packet.body, packet.headers), {**directions, _WRAPPED: True})


def _require_finite(values: Any) -> None:
    """RabbitMQ ends the connection over NaN or infinity, which would look like an outage."""
    for value in values.values() if isinstance(values, dict) else values:
        if type(value) is str:
            continue
        if isinstance(value, dict | list | tuple):
            _require_finite(value)
        elif isinstance(value, float) and not math.isfinite(value):
            raise ValueError


def _persistent(body: bytes, table: Headers, **properties: Any) -> Outbound:
    return Outbound(
        body,
        application_headers=table or None,
        delivery_mode=_PERSISTENT,
        timestamp=int(time.time()),
        **properties,
    )
