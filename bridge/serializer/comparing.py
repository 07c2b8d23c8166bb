"""Finds where a message that was read back differs from the one that was written."""

import dataclasses
from collections import deque
from collections.abc import Iterable
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

from pydantic import BaseModel

from bridge.messages import generic_origin
from bridge.text import shorten

TAG_ADVICE = 'Give each class of the union a tag, such as kind: Literal["card"] = "card"'

_SIMPLE_TYPES = frozenset([type(None), bool, int, float, str, bytes])


class _Nothing:
    def __repr__(self) -> str:
        return "nothing"


_NOTHING = _Nothing()


class Difference(NamedTuple):
    sent: Any
    received: Any
    path: tuple[Any, ...] = ()

    def change(self) -> str:
        if self.received is _NOTHING:
            return f"{shown(self.sent)} would be lost"
        if self.sent is _NOTHING:
            return f"{shown(self.received)} would be added"
        if is_same_class(type(self.sent), type(self.received)):
            return f"{shown(self.sent)} would arrive as {shown(self.received)}"
        return f"{shown_with_type(self.sent)} would arrive as {shown_with_type(self.received)}"

    def advice(self) -> str:
        sent, received = self.sent, self.received
        if isinstance(sent, datetime | time) and _has_seconds_in_offset(sent):
            return "JSON has no seconds in an offset, so convert it to UTC"
        is_absent = sent is _NOTHING or received is _NOTHING or received is None
        if is_absent or is_same_class(type(sent), type(received)):
            return (
                "Every field must be sent, and __post_init__, validators and upgrade run again on "
                "receipt, so they must leave a finished value as it is. Convert in a classmethod "
                "that builds the message, and generate values with default_factory"
            )
        if field_names(sent) and field_names(received):
            return TAG_ADVICE
        if field_names(sent):
            return f"Annotate it {type(sent).__name__}"
        return (
            "JSON does not tell them apart, so annotate it with the one type that it holds, or "
            "convert the value. For several types, use a union of classes with a Literal tag"
        )


def difference(sent: Any, received: Any) -> Difference | None:
    """The first place where the two are unequal or of different types."""
    kind = type(sent)
    if kind is not type(received) and not is_same_class(kind, type(received)):
        return Difference(sent, received)
    if kind in _SIMPLE_TYPES:
        return None if sent == received else Difference(sent, received)
    if isinstance(sent, list | tuple | deque):
        return _in_sequences(sent, received)
    if isinstance(sent, dict):
        return _in_keys(sent, received) or _in_fields(sent, received)
    if isinstance(sent, set | frozenset):
        return _in_keys(sent, received)
    if _is_compared_by_fields(sent):
        return _in_fields(fields_in(sent), fields_in(received))
    return None if _are_equal(sent, received) else Difference(sent, received)


def is_same_class(one: type, other: type) -> bool:
    """To pydantic, `Box[int]` and `Box` are two classes whose instances compare equal."""
    return one is other or generic_origin(one) is generic_origin(other)


def field_names(value: Any) -> list[str]:
    """Those of a dataclass or model, or of an instance of one."""
    kind = value if isinstance(value, type) else type(value)
    if issubclass(kind, BaseModel):
        return list(kind.model_fields)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return []


def fields_in(value: Any) -> dict[str, Any]:
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        names: Iterable[str] = field_names(value)
    else:
        slots = [name for base in type(value).__mro__ for name in getattr(base, "__slots__", ())]
        attributes = [*getattr(value, "__dict__", ()), *slots]
        names = [name for name in attributes if not name.startswith("_")]
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return fields | (value.model_extra or {}) if isinstance(value, BaseModel) else fields


def shown(value: Any) -> str:
    return shorten(repr(value), 80)


def shown_with_type(value: Any) -> str:
    kind = type(value)
    if kind.__name__ == "__proxy__":
        return f"{shown(value)} (a lazy {kind.__module__}.__proxy__, so wrap it in str())"
    is_obvious = value is None or kind.__name__ in repr(value)
    return shown(value) if is_obvious else f"{shown(value)} ({kind.__name__})"


def _in_sequences(sent: Any, received: Any) -> Difference | None:
    if len(sent) != len(received):
        return Difference(sent, received)
    if _are_simple_and_alike(sent, received):
        return None
    for index, item in enumerate(sent):
        if found := difference(item, received[index]):
            return found._replace(path=(index, *found.path))
    return None


def _in_keys(sent: Any, received: Any) -> Difference | None:
    """Compares the keys of two dicts, or the members of two sets."""
    if _are_simple_and_alike(list(sent), list(received)):
        return None
    arrived = {key: key for key in received}
    strangers = (key for key in received if key not in sent)
    for key in sent:
        twin = arrived[key] if key in arrived else next(strangers, _NOTHING)
        if found := difference(key, twin):
            return found._replace(path=())
        if key not in arrived:
            return Difference(key, twin)
    return Difference(_NOTHING, next(strangers)) if len(received) > len(sent) else None


def _in_fields(sent: dict[Any, Any], received: dict[Any, Any]) -> Difference | None:
    for key in sent | received:
        if found := difference(sent.get(key, _NOTHING), received.get(key, _NOTHING)):
            return found._replace(path=(key, *found.path))
    return None


def _are_simple_and_alike(sent: Any, received: Any) -> bool:
    """Settles a long run of strings and numbers without a Python call for each."""
    kinds = list(map(type, sent))
    is_simple = _SIMPLE_TYPES.issuperset(kinds)
    return is_simple and kinds == list(map(type, received)) and bool(sent == received)


def _is_compared_by_fields(value: Any) -> bool:
    if isinstance(value, Enum | type):
        return False
    kind: Any = type(value)
    lacks_equality = kind.__eq__ is object.__eq__
    return lacks_equality or isinstance(value, BaseModel) or dataclasses.is_dataclass(value)


def _are_equal(sent: Any, received: Any) -> bool:
    if isinstance(sent, datetime):
        # In the hour that daylight saving repeats, `==` is false between any two time zones.
        same_clock = sent.replace(tzinfo=None) == received.replace(tzinfo=None)
        return bool(same_clock and sent.utcoffset() == received.utcoffset())
    if isinstance(sent, Decimal) and sent.is_nan():
        return bool(received.is_nan())
    return bool(sent == received)


def _has_seconds_in_offset(value: datetime | time) -> bool:
    offset = value.utcoffset()
    return offset is not None and offset.total_seconds() % 60 != 0
