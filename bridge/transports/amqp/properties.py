"""Reads a message's properties one by one, for when py-amqp fails on one of them.

Other clients write a timestamp in milliseconds, or a correlation id that is not text.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from amqp import Message
from amqp.exceptions import FrameSyntaxError
from amqp.serialization import loads

_FIRST_FLAG = 1 << 15
_PROPERTY_SIZES = {"o": 1, "L": 8}
_VALUE_SIZES = {"V": 0, "D": 5}
for _size, _kinds in {1: "tbB", 2: "sUu", 4: "Iif", 8: "LldT"}.items():
    _VALUE_SIZES |= dict.fromkeys(_kinds, _size)
_UNREADABLE = (ValueError, OverflowError, RecursionError, OSError, FrameSyntaxError, struct.error)


def read_properties(data: bytes) -> dict[str, Any]:
    """What cannot be read as its type says is kept as a number or as bytes."""
    properties: dict[str, Any] = {}
    flags, position = int.from_bytes(data[:2]), 2
    for index, (name, kind) in enumerate(Message.PROPERTIES):
        if not flags & (_FIRST_FLAG >> index):
            continue
        if kind == "s":
            raw, position = _counted(data, position, 1)
            properties[name] = _text_or_bytes(raw)
        elif kind == "F":
            raw, position = _counted(data, position, 4)
            properties[name] = dict(_entries(raw))
        else:
            end = position + _PROPERTY_SIZES[kind]
            properties[name], position = int.from_bytes(data[position:end]), end
    return properties


def _entries(table: bytes) -> Iterator[tuple[str, Any]]:
    position = 0
    while position < len(table):
        name, position = _counted(table, position, 1)
        kind, start = table[position : position + 1].decode("latin-1"), position
        if kind in _VALUE_SIZES:
            position += 1 + _VALUE_SIZES[kind]
        else:
            _, position = _counted(table, position + 1, 4)
        yield name.decode(errors="backslashreplace"), _value(table[start:position])


def _value(encoded: bytes) -> Any:
    with suppress(*_UNREADABLE):
        [[value]], _ = loads("A", len(encoded).to_bytes(4) + encoded, 0)
        return value
    return int.from_bytes(encoded[1:]) if encoded.startswith(b"T") else encoded


def _counted(data: bytes, position: int, length_size: int) -> tuple[bytes, int]:
    """Bytes that follow their length, and the position after them."""
    start = position + length_size
    end = start + int.from_bytes(data[position:start])
    return data[start:end], end


def _text_or_bytes(raw: bytes) -> str | bytes:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw
