"""What is sent is what arrives, for classes that are made up along with their values."""

import dataclasses
from collections import Counter, deque
from datetime import datetime
from decimal import Decimal
from typing import Any

from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from bridge import Envelope, InvalidMessage, NamedMessage
from bridge.serializer import BridgeSerializer, SymfonySerializer
from bridge.serializer.fidelity import problems_of
from tests.support.payloads import read, serializer
from tests.support.shapes import ANY_MESSAGES, ORDINARY_MESSAGES
from tests.test_properties import seeded

FORMATS = st.sampled_from([SymfonySerializer, BridgeSerializer])
FIELD_NAMES = st.sampled_from(["camel_case", "as_declared"])
VALUES_PER_CLASS = 4


def spelled_out(value):
    """The value with its type at every depth, so that `==` tells 1 from True and from 1.0."""
    if dataclasses.is_dataclass(value):
        parts = [spelled_out(getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, BaseModel):
        parts = [spelled_out(field) for _, field in value]
    elif isinstance(value, dict):
        return dict, frozenset((spelled_out(key), spelled_out(value[key])) for key in value)
    elif isinstance(value, frozenset):
        return frozenset, frozenset(map(spelled_out, value))
    elif isinstance(value, list | tuple | deque):
        parts = map(spelled_out, value)
    elif isinstance(value, datetime):
        parts = [value.isoformat()]
    elif isinstance(value, Decimal):
        parts = [value.as_tuple()]
    else:
        parts = [value]
    return type(value), tuple(parts)


def both_ends(message_class, kind, field_names):
    """Two serializers, as a sender and a worker share none."""
    return [serializer(message_class, kind=kind, field_names=field_names) for _ in range(2)]


def test_a_message_of_any_class_arrives_unchanged_or_is_refused():
    outcomes = Counter()

    @seeded(400)
    @given(ANY_MESSAGES, FORMATS, FIELD_NAMES, st.data())
    def check(shape, kind, field_names, data):
        sender, worker = both_ends(shape.annotation, kind, field_names)
        for _ in range(VALUES_PER_CLASS):
            message = data.draw(shape.values)
            try:
                body, headers = sender.encode(Envelope(message))
            except InvalidMessage:
                outcomes["refused"] += 1
                continue
            outcomes["sent"] += 1
            assert spelled_out(worker.decode(body, headers).message) == spelled_out(message)

    check()

    assert outcomes["sent"] > outcomes["refused"] > 50


@seeded(200)
@given(ORDINARY_MESSAGES, FORMATS, FIELD_NAMES, st.data())
def test_a_message_of_an_ordinary_class_always_arrives(shape, kind, field_names, data):
    sender, worker = both_ends(shape.annotation, kind, field_names)

    for _ in range(VALUES_PER_CLASS):
        message = data.draw(shape.values)
        received = worker.decode(*sender.encode(Envelope(message))).message

        assert spelled_out(received) == spelled_out(message)


@seeded(60)
@given(ORDINARY_MESSAGES)
def test_lint_has_nothing_against_an_ordinary_class(shape):
    assert problems_of(shape.annotation) == []


@dataclasses.dataclass
class Numbers(NamedMessage):
    message_name = "test.numbers"
    exact: Decimal = Decimal(0)


@dataclasses.dataclass
class Untyped(NamedMessage):
    message_name = "test.untyped"
    value: Any = None


JSON_NUMBERS = st.from_regex(
    r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,24})?([eE][-+]?[0-9]{1,3})?", fullmatch=True
)


@seeded(300)
@given(JSON_NUMBERS)
def test_any_json_number_is_the_same_decimal(number):
    assert read(Numbers, f'{{"exact": {number}}}').exact == Decimal(number)


@seeded(300)
@given(JSON_NUMBERS)
def test_any_json_number_keeps_its_digits_in_an_untyped_field(number):
    [value] = read(Untyped, f'{{"value": [{number}]}}').value

    spellings = [str(value), f"{value:.17g}"] if isinstance(value, float) else [value]
    assert Decimal(number) in map(Decimal, spellings)
