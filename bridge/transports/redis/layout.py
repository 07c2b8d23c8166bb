"""The keys of a queue, the form of an entry, and the names of consumers."""

import re
import secrets
from typing import NamedTuple

from bridge.transports.base import Delivery
from bridge.transports.wrapping import unwrap

#: The consumer that holds released entries until another claims them.
RELEASED = "bridge-released"

_PHP_STRING = re.compile(rb's:\d+:"')
_OUR_CONSUMER = re.compile(r"bridge-(\d+)-")


class Keys(NamedTuple):
    stream: str
    #: A sorted set of messages, by due time.
    delayed: str
    #: A hash of crash counts.
    crashes: str
    #: A sorted set of what listings have reserved, by the end of the reservation.
    reserved: str


def keys_of(queue: str) -> Keys:
    return Keys(queue, f"{queue}__queue", f"{queue}__crashes", f"{queue}__reserved")


def consumer_name(lease: float) -> str:
    """It carries the lease, so that others know when its claims have expired."""
    return f"bridge-{round(lease * 1000)}-{secrets.token_hex(8)}"


def lease_of(consumer: str, foreign_ms: int) -> int:
    ours = _OUR_CONSUMER.match(consumer)
    return 0 if consumer == RELEASED else int(ours[1]) if ours else foreign_ms


def as_php_string(data: bytes) -> bytes:
    """phpredis stores a value so, unless its serializer is off."""
    return b's:%d:"%b";' % (len(data), data)


def read_entry(queue: str, entry_id: bytes, fields: list[bytes]) -> Delivery:
    if fields[:1] == [b"message"]:
        data = fields[1]
    else:
        # Some other program's entry. All of it becomes the body, and is parked.
        data = dict(zip(fields[::2], fields[1::2], strict=True)).get(b"message") or b"\n".join(
            fields
        )
    if opening := _PHP_STRING.match(data):
        data = data[opening.end() : -2]
    return Delivery(*unwrap(data), queue, entry_id.decode())


def position(entry_id: str) -> tuple[int, ...]:
    return tuple(map(int, entry_id.split("-")))
