"""One connection, with confirmed publishing and acknowledgements in bulk."""

import struct
import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from amqp import Message, spec
from amqp.exceptions import AMQPError
from amqp.method_framing import frame_handler, frame_writer
from amqp.serialization import dumps, loads

from bridge.errors import TransportError
from bridge.transports.amqp.connecting import Connector
from bridge.transports.amqp.messages import Arrival, Outbound
from bridge.transports.amqp.wire import Wire

_HEADER_FRAME = 2
_TAG = struct.Struct(">Q?")
_GOODBYE_SECONDS = 2
_SENT_TOGETHER = 100
_ELECTION_PAUSES = (0.1, 0.3, 0.9)


class Publication(NamedTuple):
    exchange: str
    routing_key: str
    message: Outbound


class Link:
    """Used by one thread at a time. After an error, close it: nothing on it can be trusted."""

    def __init__(self, connector: Connector, heartbeat: int, deadline: float) -> None:
        #: When any wait for the broker gives up. The user moves it before each operation.
        self.deadline = deadline
        #: What has been declared through this connection.
        self.declared: set[object] = set()
        #: Messages that the broker has pushed.
        self.arrivals: list[Arrival] = []
        self._fetched: list[Arrival | None] = []
        self._returned: set[object] = set()
        self._unacked: dict[int, None] = {}
        self._published = 0
        self._unconfirmed: dict[int, None] = {}
        self._nacked: list[int] = []
        self._blocked = False
        self._timed_out = False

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

    def confirm(self, publications: Sequence[Publication], *, may_be_new: bool) -> list[int]:
        """Wait for the broker, and return the positions of those that reached no queue.

        A quorum queue that another connection is just creating refuses until it has a leader.
        """
        refused = self._refused_among(publications)
        for pause in _ELECTION_PAUSES if refused and may_be_new else ():
            time.sleep(pause)
            for publication in refused:
                self.publish(publication)
            if not (refused := self._refused_among(refused)):
                break
        if refused:
            raise TransportError(
                "RabbitMQ refused a message. A queue may be full, or short of a leader."
            )
        returned, self._returned = self._returned, set()
        if not returned:
            return []
        return [
            position
            for position, (exchange, key, message) in enumerate(publications)
            if _mark(exchange, key, message) in returned
        ]

    def fetch(self, queue: str, count: int) -> list[Arrival]:
        """Ask for up to `count` messages in one round trip."""
        for _ in range(count):
            self.channel.send_method(spec.Basic.Get, "Bsb", (0, queue, False))
        self._wait(lambda: len(self._fetched) == count)
        fetched, self._fetched = self._fetched, []
        return [arrival for arrival in fetched if arrival]

    def ack(self, tags: Sequence[int]) -> None:
        """One frame covers all tags below the oldest that is still in hand."""
        tags = [tag for tag in tags if self._unacked.pop(tag, False) is None]
        oldest_held = next(iter(self._unacked), float("inf"))
        if covered := [tag for tag in tags if tag < oldest_held]:
            self.channel.basic_ack(max(covered), multiple=True)
        for tag in tags:
            if tag > oldest_held:
                self.channel.basic_ack(tag)
        self._wait(lambda: not self._wire.unsent)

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

    def close(self) -> None:
        # A goodbye makes sure that the broker has read our last acknowledgements.
        if self._amqp.connected and not self._timed_out and not self._blocked:
            self.deadline = time.monotonic() + _GOODBYE_SECONDS
            with suppress(OSError, AMQPError):
                self._amqp.close()
        self._kombu.collect()

    def _refused_among(self, latest: Sequence[Publication]) -> list[Publication]:
        self._wait(lambda: not self._unconfirmed)
        nacked, self._nacked = sorted(self._nacked), []
        return [latest[number - self._published - 1] for number in nacked]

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
            except (ValueError, OverflowError, RecursionError, OSError, AMQPError):
                if frame[0] != _HEADER_FRAME:
                    raise
                self._on_frame((_HEADER_FRAME, frame[1], _without_properties(frame[2])))

    def _on_method(self, channel: int, method: Any, payload: bytes, content: Message) -> None:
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


def _without_properties(header_frame: bytes) -> bytes:
    """Turns properties that py-amqp cannot read into a header, so the message can be parked."""
    kept = {"X-Bridge-Raw-Properties": b64encode(header_frame[12:]).decode()}
    return header_frame[:12] + Outbound(b"", application_headers=kept).encoded_properties
