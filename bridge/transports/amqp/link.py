"""One connection, with confirmed publishing and acknowledgements in bulk."""

import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from amqp import Message, spec
from amqp.exceptions import AMQPError
from amqp.method_framing import frame_handler, frame_writer
from amqp.serialization import dumps, loads

from bridge.transports.amqp.connecting import Connector
from bridge.transports.amqp.messages import Arrival, Outbound
from bridge.transports.amqp.properties import read_properties
from bridge.transports.amqp.wire import Wire

_HEADER_FRAME = 2
_PROPERTIES_AT = 12
_NO_PROPERTIES = b"\0\0"
_TAG = struct.Struct(">Q?")
_GOODBYE_SECONDS = 2
_SENT_TOGETHER = 100
_HEARTBEAT_TICK = 0.25
_ACKS_PASSED_ON_AT_ONCE = 30
_ACK_SECONDS = 0.5
_LULL_SECONDS = 2
_UNREADABLE = (ValueError, OverflowError, RecursionError, OSError, AMQPError, struct.error)


class Publication(NamedTuple):
    exchange: str
    routing_key: str
    message: Outbound


class Outcome(NamedTuple):
    """The positions of the publications that the broker did not store."""

    #: They reached no queue.
    returned: list[int]
    #: A queue was full, or short of a leader.
    refused: list[int]


class Link:
    """Used by one thread at a time. After an error, close it: nothing on it can be trusted."""

    def __init__(self, connector: Connector, heartbeat: int, deadline: float) -> None:
        #: When any wait for the broker gives up. The user moves it before each operation.
        self.deadline = deadline
        #: What has been declared through this connection.
        self.declared: set[object] = set()
        #: Until when we trust what was last found in place.
        self.checked_until: dict[object, float] = {}
        #: Messages that the broker has pushed.
        self.arrivals: list[Arrival] = []
        self._fetched: list[Arrival | None] = []
        self._returned: set[object] = set()
        self._unacked: dict[int, None] = {}
        self._acked = 0
        self._published = 0
        self._unconfirmed: dict[int, None] = {}
        self._nacked: list[int] = []
        self._blocked = False
        self._timed_out = False
        self._odd_properties: dict[int, dict[str, Any]] = {}

        self._connector = connector
        self._kombu = connector.connect(heartbeat, deadline)
        self._amqp = self._kombu.connection
        self.frame_max: int = self._amqp.frame_max
        self._wire = Wire(self._amqp.sock)
        self._on_frame = frame_handler(self._amqp, self._on_method)
        self._amqp.frame_writer = frame_writer(self._amqp, self._wire)
        self._amqp.drain_events = lambda timeout=None: self._step()
        self._amqp.on_blocked = lambda reason: setattr(self, "_blocked", True)
        self._amqp.on_unblocked = lambda: setattr(self, "_blocked", False)
        #: For declarations. A refusal closes their channel, which must not hold deliveries.
        self.admin = self._amqp.channel()
        self.channel = self._amqp.channel()
        self.channel.events["basic_ack"].add(self._on_confirm)
        self.channel.events["basic_nack"].add(self._on_nack)
        self.channel.confirm_select()

    @property
    def major_version(self) -> int:
        return int(self._amqp.server_properties.get("version", "0").partition(".")[0])

    def open_another(self, seconds: float) -> "Link":
        """A second connection to the broker, for work that may take that long."""
        return Link(self._connector, 0, time.monotonic() + seconds)

    def allow(self, seconds: float) -> None:
        """Let the next step take this long, even if that passes the deadline."""
        self.deadline = max(self.deadline, time.monotonic() + seconds)

    def require_open_for_publishing(self) -> None:
        """Raise unless we may publish, and no alarm would have our messages stored too late."""
        # An alarm lets the first message of a connection through.
        for _ in range(2):
            self.publish_all([Publication("", "", Outbound(b""))])

    def forget_declarations(self) -> None:
        self.declared.clear()
        self.checked_until.clear()

    def require_exchanges(self, names: Sequence[str]) -> None:
        """Raise `NotFound` unless all exist, in one round trip."""
        for name in names[:-1]:
            self.admin.exchange_declare(name, "", passive=True, nowait=True)
        self.admin.exchange_declare(names[-1], "", passive=True)

    def publish_all(self, publications: Sequence[Publication]) -> Outcome:
        for publication in publications:
            self.publish(publication)
        return self.confirm(publications)

    def publish(self, publication: Publication) -> None:
        """Write without waiting. `confirm` must follow."""
        exchange, routing_key, message = publication
        arguments = _mandatory(exchange, routing_key)
        self._amqp.frame_writer(1, self.channel.channel_id, spec.Basic.Publish, arguments, message)
        self._published += 1
        self._unconfirmed[self._published] = None
        if len(self._unconfirmed) % _SENT_TOGETHER == 0:
            # The broker can work on these while we encode the rest.
            self._wire.send()

    def confirm(self, publications: Sequence[Publication]) -> Outcome:
        """Wait for the broker's word on these, which are all that were published since the last."""
        self._wait(lambda: not self._unconfirmed)
        first = self._published - len(publications) + 1
        refused = sorted(number - first for number in self._nacked)
        marks, self._returned, self._nacked = self._returned, set(), []
        if not marks:
            return Outcome([], refused)
        returned = [
            position
            for position, (exchange, key, message) in enumerate(publications)
            if _mark(exchange, key, message) in marks
        ]
        return Outcome(returned, refused)

    def fetch(self, queue: str, count: int) -> list[Arrival]:
        """Ask for up to `count` messages in one round trip."""
        for _ in range(count):
            self.channel.send_method(spec.Basic.Get, "Bsb", (0, queue, False))
        self._wait(lambda: len(self._fetched) == count)
        fetched, self._fetched = self._fetched, []
        return [arrival for arrival in fetched if arrival]

    def drain(self, queue: str, count: int) -> list[Arrival]:
        """Like `fetch`, for many: a quorum queue writes to disk for each single request."""
        earlier, self.arrivals = self.arrivals, []
        self.channel.basic_qos(0, count, False)
        consumer = self.channel.basic_consume(queue)
        arrived: list[Arrival] = []
        while len(arrived) < count:
            self.listen(_LULL_SECONDS)
            if not self.arrivals:
                break
            arrived, self.arrivals = arrived + self.arrivals, []
        self.channel.basic_cancel(consumer)
        arrived, self.arrivals = arrived + self.arrivals, earlier
        return arrived

    def holds(self, tag: int) -> bool:
        return tag in self._unacked

    def ack(self, tags: Sequence[int]) -> None:
        """One frame covers all tags below the oldest that is still in hand."""
        tags = [tag for tag in tags if self._unacked.pop(tag, False) is None]
        self._acked += len(tags)
        oldest_held = next(iter(self._unacked), float("inf"))
        if covered := [tag for tag in tags if tag < oldest_held]:
            self.channel.basic_ack(max(covered), multiple=True)
        for tag in tags:
            if tag > oldest_held:
                self.channel.basic_ack(tag)
        self._wait(lambda: not self._wire.unsent)

    def await_acks(self) -> None:
        """Give a quorum queue our acks before we close. AMQP has no way to confirm them.

        The channel passes a burst on in two steps, and drops the second if it closes first.
        """
        if self._acked > _ACKS_PASSED_ON_AT_ONCE:
            # Any request serves here: its answer shows that the channel has read what came before.
            self.channel.basic_qos(0, 1, False)
            self.pause(_ACK_SECONDS)
            self.channel.basic_qos(0, 1, False)

    def requeue(self, tags: Sequence[int]) -> None:
        for tag in sorted(tags):
            if self._unacked.pop(tag, False) is None:
                self.channel.basic_reject(tag, requeue=True)
        self._wait(lambda: not self._wire.unsent)

    def listen(self, timeout: float) -> None:
        """Read what the broker has sent, waiting up to `timeout` for an arrival."""
        until = time.monotonic() + timeout
        while True:
            left = 0 if self.arrivals else until - time.monotonic()
            self._process(left)
            if self.arrivals or left <= 0:
                break
        self._amqp.heartbeat_tick()
        self._wait(lambda: not self._wire.unsent)

    def pause(self, seconds: float) -> None:
        """Sleep, but keep the heartbeat going. That time does not count towards the deadline."""
        self.deadline += seconds
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self._process(min(left, _HEARTBEAT_TICK))
            self._amqp.heartbeat_tick()

    def close(self) -> None:
        # A goodbye makes sure that the broker has read our last acknowledgements.
        if self._amqp.connected and not self._timed_out and not self._blocked:
            self.deadline = time.monotonic() + _GOODBYE_SECONDS
            with suppress(OSError, AMQPError):
                self._amqp.close()
        self._kombu.collect()

    def _wait(self, is_done: Callable[[], bool]) -> None:
        if self._wire.unsent:
            self._process(0)
        while not is_done():
            self._step()

    def _step(self) -> None:
        left = self.deadline - time.monotonic()
        if left <= 0:
            self._timed_out = True
            raise TimeoutError(
                "RabbitMQ blocks publishers, as it is short of memory or disk"
                if self._blocked
                else "RabbitMQ did not answer in time"
            )
        self._process(left)

    def _process(self, timeout: float) -> None:
        frames = self._wire.frames
        if not frames:
            self._wire.transfer(timeout)
        while frames:
            frame = frames.popleft()
            try:
                self._on_frame(frame)
            except _UNREADABLE:
                kind, channel, payload = frame
                if kind != _HEADER_FRAME:
                    raise
                self._odd_properties[channel] = read_properties(payload[_PROPERTIES_AT:])
                self._on_frame((kind, channel, payload[:_PROPERTIES_AT] + _NO_PROPERTIES))

    def _on_method(self, channel: int, method: Any, payload: bytes, content: Message) -> None:
        if self._odd_properties and channel in self._odd_properties:
            content.properties = self._odd_properties.pop(channel)
        if method == spec.Basic.Deliver:
            self.arrivals.append(self._arrival(payload, 5 + payload[4], content))
        elif method == spec.Basic.GetOk:
            self._fetched.append(self._arrival(payload, 4, content))
        elif method == spec.Basic.GetEmpty:
            self._fetched.append(None)
        elif method == spec.Basic.Return:
            (_, _, exchange, key), _ = loads("Bsss", payload, 4)
            self._returned.add(_mark(exchange, key, content))
        else:
            self._amqp.on_inbound_method(channel, method, payload, content)

    def _arrival(self, payload: bytes, offset: int, content: Message) -> Arrival:
        """Read by hand, because py-amqp fails on a routing key that is not UTF-8."""
        tag, redelivered = _TAG.unpack_from(payload, offset)
        exchange_size = payload[offset + 9]
        key_at = offset + 11 + exchange_size
        key = payload[key_at : key_at + payload[key_at - 1]] if exchange_size else b""
        self._unacked[tag] = None
        return Arrival(tag, redelivered, key.decode(errors="replace"), content)

    def _on_confirm(self, number: int, multiple: bool) -> None:
        for confirmed in self._up_to(number) if multiple else [number]:
            self._unconfirmed.pop(confirmed, None)

    def _on_nack(self, number: int, multiple: bool) -> None:
        self._nacked += self._up_to(number) if multiple else [number]
        self._on_confirm(number, multiple)

    def _up_to(self, number: int) -> list[int]:
        return [*takewhile(number.__ge__, self._unconfirmed)]


@lru_cache(maxsize=1024)
def _mandatory(exchange: str, routing_key: str) -> bytes:
    return bytes(dumps("Bssbb", (0, exchange, routing_key, True, False)))


def _mark(exchange: str, routing_key: str, message: Message) -> object:
    """A returned message has no sequence number, so it is recognized by what it holds."""
    return exchange, routing_key, message.properties.get("message_id"), message.body or b""
