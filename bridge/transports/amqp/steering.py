"""The headers that lead a delayed message through the delay line, and to its destination."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from bridge.headers import Headers, as_count

PREFIX = "Bridge-Delay-"
DUE_AT = f"{PREFIX}Due-At"
OR_DROP = f"{PREFIX}Or-Drop"
OR_KEEP = f"{PREFIX}Or-Keep"
_LENGTH = f"{PREFIX}Length"
_TO_QUEUE = f"{PREFIX}Queue"
_TO_EXCHANGE = f"{PREFIX}Exchange"

UNIT_MS = 50


class Destination(NamedTuple):
    name: str
    is_exchange: bool = False

    @property
    def header(self) -> Headers:
        return {_TO_EXCHANGE if self.is_exchange else _TO_QUEUE: self.name}

    @classmethod
    def of(cls, headers: Mapping[str, Any]) -> "Destination":
        if _TO_EXCHANGE in headers:
            return cls(headers[_TO_EXCHANGE], is_exchange=True)
        return cls(headers.get(_TO_QUEUE, ""))


def top_level(delay: int) -> int:
    """The longest stage that a delay passes."""
    return _units(delay).bit_length() - 1


def digit(level: int, is_set: bool) -> Headers:
    return {f"{PREFIX}{level}": "1" if is_set else "0"}


def steer(delay: int, destination: Destination) -> Headers:
    headers = {DUE_AT: _now_ms() + delay, _LENGTH: delay, **destination.header}
    units = _units(delay)
    for level in range(top_level(delay)):
        headers |= digit(level, bool(units >> level & 1))
    return headers


def remaining_delay(headers: Mapping[str, Any]) -> int:
    """Milliseconds. If the sender's clock is ahead of ours, it is at most the whole delay."""
    by_the_clocks = as_count(headers.get(DUE_AT)) - _now_ms()
    return max(min(by_the_clocks, as_count(headers.get(_LENGTH))), 0)


def _units(delay: int) -> int:
    return -(-delay // UNIT_MS)


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
