"""Hypothesis strategies that make up annotations and classes, together with values for them."""

import dataclasses
from collections import deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag, IntEnum, StrEnum
from functools import reduce
from operator import or_
from pathlib import PurePosixPath
from types import new_class
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, create_model
from typing_extensions import TypedDict

from bridge import NamedMessage, NamedModel

T = TypeVar("T")
FIELD_NAMES = ["value", "unit_price", "is_gift", "gift", "line_1"]


class Shape(NamedTuple):
    annotation: Any
    values: st.SearchStrategy
    is_hashable: bool = True

    def __repr__(self):
        return f"Shape({self.annotation})"


@dataclasses.dataclass(frozen=True)
class Holder(Generic[T]):
    value: T


def _members(enum):
    return Shape(enum, st.sampled_from(list(enum)))


# Text that reads as a value of another type is what a union gets wrong.
_TEXT = st.sampled_from(["007", "1.50", "2027-01-04", "paid", "None", "true", "1.0,"]) | st.text(
    max_size=3
)
_FLOATS = st.sampled_from([10.0, 0.1 + 0.2, 1e-7, 1e22]) | st.floats(
    allow_nan=False, allow_infinity=False
)
_ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=-5, minutes=-30))])
_REPEATED_HOUR = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Warsaw"))
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | _FLOATS | _TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_TEXT, inner, max_size=2),
    max_leaves=3,
)

_KEYS = [
    Shape(str, _TEXT),
    Shape(int, st.integers() | st.just(10**30)),
    Shape(UUID, st.uuids()),
    Shape(date, st.dates()),
    _members(StrEnum("Status", {"PAID": "paid", "OPEN": "007"})),
]
_ORDINARY = [
    *_KEYS,
    Shape(bool, st.booleans()),
    Shape(float, _FLOATS),
    Shape(Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    Shape(bytes, st.binary(max_size=4)),
    Shape(datetime, st.datetimes(timezones=_ZONES) | st.just(_REPEATED_HOUR)),
    Shape(time, st.times(timezones=_ZONES)),
    Shape(timedelta, st.timedeltas()),
    Shape(Literal["a", "b"], st.sampled_from(["a", "b"])),
    Shape(Any, _JSON, is_hashable=False),
    _members(Enum("Level", {"LOW": 1, "HIGH": 2})),
    _members(IntEnum("Rank", {"FIRST": 1})),
    _members(Flag("Rights", ["READ", "WRITE"])),
]
_ORDINARY_VALUES = st.one_of(shape.values for shape in _ORDINARY)


def _is_no_stand_in(value):
    """Under `Any`, these members are meant to arrive as their equal values."""
    return not isinstance(value, IntEnum | StrEnum)


_ODD = [
    _members(Enum("Paper", {"A4": (210, 297)})),
    _members(Enum("Rate", {"FULL": Decimal("0.19")})),
    Shape(PurePosixPath, st.just(PurePosixPath("a/b"))),
    Shape(Literal[1, "1", None], st.sampled_from([1, "1", None])),
    Shape(Annotated[int, AfterValidator(lambda euros: euros * 100)], st.integers(0, 2)),
    Shape(Annotated[str, AfterValidator(str.upper)], _TEXT),
    Shape(datetime, st.just(datetime(1900, 1, 1, tzinfo=ZoneInfo("Europe/Amsterdam")))),
    Shape(float, st.floats()),
    Shape(Any, _ORDINARY_VALUES.filter(_is_no_stand_in), is_hashable=False),
    Shape(list, st.lists(st.tuples(_JSON), max_size=1), is_hashable=False),
    Shape(dict, st.dictionaries(st.none() | st.integers() | _TEXT, _JSON, max_size=2), False),
]


def _optional(inner):
    return Shape(inner.annotation | None, st.none() | inner.values, inner.is_hashable)


def _list(inner):
    return Shape(list[inner.annotation], st.lists(inner.values, max_size=2), is_hashable=False)


def _deque(inner):
    return Shape(deque[inner.annotation], _list(inner).values.map(deque), is_hashable=False)


def _tuple(inner):
    return Shape(tuple[inner.annotation, ...], _list(inner).values.map(tuple), inner.is_hashable)


def _pair(first, second):
    values = st.tuples(first.values, second.values)
    is_hashable = first.is_hashable and second.is_hashable
    return Shape(tuple[first.annotation, second.annotation], values, is_hashable)


def _set(inner):
    if not inner.is_hashable:
        return _list(inner)
    return Shape(frozenset[inner.annotation], st.frozensets(inner.values, max_size=2))


def _dict(keys, inner):
    if not keys.is_hashable:
        return _list(inner)
    values = st.dictionaries(keys.values, inner.values, max_size=2)
    return Shape(dict[keys.annotation, inner.annotation], values, is_hashable=False)


def _union(choices):
    annotation = reduce(or_, [choice.annotation for choice in choices])
    values = st.one_of(choice.values for choice in choices)
    return Shape(annotation, values, all(choice.is_hashable for choice in choices))


def _instances(build, fields):
    return st.builds(build, **{name: shape.values for name, shape in fields.items()})


def _dataclass(fields, slots=False, bases=(), namespace=None):
    annotations = [(name, shape.annotation) for name, shape in fields.items()]
    made = dataclasses.make_dataclass(
        "Made", annotations, bases=bases, namespace=namespace, frozen=True, slots=slots
    )
    is_hashable = all(shape.is_hashable for shape in fields.values())
    return Shape(made, _instances(made, fields), is_hashable)


def _model(fields, base=BaseModel):
    annotations = {name: (shape.annotation, ...) for name, shape in fields.items()}
    made = create_model("Model", __base__=base, **annotations)
    return Shape(made, _instances(made.model_construct, fields), is_hashable=False)


def _typed_dict(fields):
    made = TypedDict("Typed", {name: shape.annotation for name, shape in fields.items()})
    return Shape(made, _instances(dict, fields), is_hashable=False)


def _generic(inner):
    return Shape(Holder[inner.annotation], st.builds(Holder, inner.values), inner.is_hashable)


def _generic_child(inner):
    child = dataclasses.dataclass(frozen=True)(new_class("Child", (Holder[inner.annotation],)))
    return Shape(child, st.builds(child, inner.values), inner.is_hashable)


def _tagged_union(first, second):
    def tagged(tag, fields):
        return _dataclass(fields | {"kind": Shape(Literal[tag], st.just(tag))})

    return _union([tagged("first", first), tagged("second", second)])


def _twins(fields):
    return _union([_dataclass(fields), _dataclass(fields)])


def _base_holding_a_subclass(fields):
    base = _dataclass(fields)
    child = dataclasses.dataclass(frozen=True)(new_class("Sub", (base.annotation,)))
    return base._replace(values=base.values | _instances(child, fields))


def _fields(shapes):
    return st.dictionaries(st.sampled_from(FIELD_NAMES), shapes, min_size=1, max_size=3)


def _ordinary_around(inner):
    return st.one_of(
        *(inner.map(wrap) for wrap in (_optional, _list, _tuple, _set, _generic, _generic_child)),
        st.builds(_pair, inner, inner),
        st.builds(_dict, st.sampled_from(_KEYS), inner),
        st.builds(_dataclass, _fields(inner), st.booleans()),
        st.builds(_model, _fields(inner)),
        st.builds(_typed_dict, _fields(inner)),
        st.builds(_tagged_union, _fields(inner), _fields(inner)),
    )


def _anything_around(inner):
    unions = st.lists(inner, min_size=2, max_size=3).map(_union)
    odd = st.one_of(
        inner.map(_deque),
        st.builds(_dict, inner, inner),
        _fields(inner).map(_twins),
        _fields(inner).map(_base_holding_a_subclass),
    )
    # Each of the three is as likely as the others, however many branches it has.
    return st.sampled_from([_ordinary_around(inner), unions, odd]).flatmap(lambda shapes: shapes)


class _Named(NamedModel):
    message_name = "test.named"


def _message(fields, is_model):
    if is_model:
        shape = _model(fields, _Named)
        shape.annotation.message_name = "test.made"
        return shape
    return _dataclass(fields, bases=(NamedMessage,), namespace={"message_name": "test.made"})


def _messages(leaves, around):
    shapes = st.recursive(st.sampled_from(leaves), around, max_leaves=4)
    return st.builds(_message, _fields(shapes), st.booleans())


#: Message classes of which every value must be sent.
ORDINARY_MESSAGES = _messages(_ORDINARY, _ordinary_around)
ANY_MESSAGES = _messages(_ORDINARY + _ODD, _anything_around)
