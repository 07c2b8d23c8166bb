"""Payloads that PHP, another service or an older version wrote."""

import gzip
from collections import deque
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Any

import pytest
from marshmallow import Schema, fields
from pydantic import BaseModel, ConfigDict, Json, JsonValue

from bridge import NamedMessage
from bridge.errors import UndecodableMessage
from bridge.serializer import BridgeSerializer, SymfonySerializer
from tests.support.apps import Ping
from tests.support.payloads import arrived, holding, read, serializer, written

LONG = "0.12345678901234567890123"


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    amounts: tuple[Decimal, ...]
    count: int = 0


def value_read(annotation, text):
    return read(holding(annotation), f'{{"value": {text}}}').value


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (Decimal, LONG, Decimal(LONG)),
        (Decimal, "19.90", Decimal("19.90")),
        (Decimal, "10.0", Decimal("10.0")),
        (Decimal, "1e400", Decimal("1e400")),
        (list[Decimal], "[10.5, 10.50]", [Decimal("10.5"), Decimal("10.50")]),
        (Decimal | float, LONG, Decimal(LONG)),
        (Json[dict[str, Decimal]], f'"{{\\"a\\": {LONG}}}"', {"a": Decimal(LONG)}),
        (Json[Decimal], f'"{LONG}"', Decimal(LONG)),
        (Decimal | str, "19.90", Decimal("19.90")),
        (int, "9" * 40, int("9" * 40)),
        (int, "9007199254740993.0", 9007199254740993),
        (int | float, "1.0e+25", 1e25),
        (Any, "9" * 40, int("9" * 40)),
        (Any, "19.90", 19.9),
        (Any, "0.10000000000000001", 0.1),
        (Any, "1e-400", Decimal("1e-400")),
        (dict, f'{{"a": [{LONG}, 1.50]}}', {"a": [Decimal(LONG), 1.5]}),
        (Open, f'{{"a": {LONG}}}', Open(a=Decimal(LONG))),
        (tuple[float, Decimal], f"[1.50, {LONG}]", (1.5, Decimal(LONG))),
        (
            Strict,
            '{"day": "2027-01-04", "amounts": [1.50]}',
            Strict(day=date(2027, 1, 4), amounts=(Decimal("1.50"),)),
        ),
    ],
)
def test_a_number_keeps_its_digits(annotation, text, expected):
    assert repr(value_read(annotation, text)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        (int, "9007199254740993.5"),
        (int, "1.0e999999999"),
        (int, "1e-400"),
        (int, "1e-999999999"),
        (Strict, '{"day": "2027-01-04", "amounts": [1.50], "count": "7"}'),
        (list[str], '{"color": "red"}'),
        (tuple[str, str], '{"0": "a", "2": "c"}'),
    ],
)
def test_a_value_that_does_not_fit_its_field_is_undecodable(annotation, text):
    with pytest.raises(UndecodableMessage, match="value"):
        value_read(annotation, text)


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (list[str], '{"0": "red", "2": "sale"}', ["red", "sale"]),
        (list[str], '{"2": "a", "0": "b"}', ["a", "b"]),
        (deque[int], '{"1": 5}', deque([5])),
        (set[int], '{"1": 5}', {5}),
        (tuple[int, ...] | None, '{"1": 5}', (5,)),
        (dict[str, list[int]], '{"a": {"3": 1}}', {"a": [1]}),
        (dict[int, str], '["a"]', {0: "a"}),
        (tuple[list[int] | dict[str, int], list[int]], '[{"3": 1}, {"3": 1}]', ({"3": 1}, [1])),
    ],
)
def test_an_array_of_php_is_read_as_its_field_declares(annotation, text, expected):
    assert value_read(annotation, text) == expected


@dataclass
class Ordered(NamedMessage):
    message_name = "test.ordered"
    is_gift: bool = False
    has_gift_wrap: bool | None = None
    can_ship: bool = False
    ship: str = ""


class FlagSchema(Schema):
    is_gift = fields.Boolean()
    tags = fields.List(fields.String())
    total = fields.Decimal()
    count = fields.Integer()
    anything = fields.Dict()


@dataclass
class WithSchema(NamedMessage):
    message_name = "test.with_schema"
    marshmallow_schema = FlagSchema
    is_gift: bool = False
    tags: list[str] = field(default_factory=list)
    total: Decimal = Decimal(0)
    count: int = 0
    anything: dict = field(default_factory=dict)


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        ({"gift": True, "giftWrap": False}, Ordered(is_gift=True, has_gift_wrap=False)),
        ({"gift": True, "isGift": False}, Ordered()),
        ({"gift": True, "is_gift": False}, Ordered()),
        ({"gift": {"note": "Enjoy"}, "giftWrap": True}, Ordered(has_gift_wrap=True)),
        ({"ship": "yes"}, Ordered(ship="yes")),
    ],
)
def test_a_flag_is_also_read_by_the_name_that_symfony_takes_from_its_getter(payload, expected):
    assert read(Ordered, payload) == expected


def test_a_marshmallow_schema_reads_the_same_spellings_and_digits():
    payload = f"""{{"gift": true, "tags": {{"2": "a"}}, "total": 19.90,
        "count": 9007199254740993.0, "anything": {{"a": {LONG}, "b": 1.50}}}}"""

    anything = {"a": Decimal(LONG), "b": 1.5}
    expected = WithSchema(True, ["a"], Decimal("19.90"), 9007199254740993, anything)
    assert repr(read(WithSchema, payload)) == repr(expected)


def test_a_marshmallow_integer_does_not_drop_a_fraction():
    with pytest.raises(UndecodableMessage, match=r"count: .* whole number, not 1\.5"):
        read(WithSchema, {"count": 1.5})


@pytest.mark.parametrize("text", [LONG, "1e400", "1.2345678901234567891e19"])
@pytest.mark.parametrize(
    ("annotation", "shape"),
    [
        (Any, "%s"),
        (JsonValue, "[%s]"),
        (dict, '{"a": [%s]}'),
        (dict[str, Any] | None, '{"a": %s}'),
        (Open, '{"a": %s}'),
        (Json[Any], '"[%s]"'),
    ],
)
def test_a_long_number_that_was_received_can_be_sent_on(annotation, shape, text):
    message = read(holding(annotation), f'{{"value": {shape % text}}}')

    assert repr(Decimal(text)) in repr(arrived(message))


def test_only_the_untyped_one_of_equal_long_numbers_is_written_as_a_number():
    message = holding(tuple[Any, Any, Decimal])((Decimal(LONG), LONG, Decimal(LONG)))

    assert written(message) == {"value": [float(LONG), LONG, LONG]}


@pytest.mark.parametrize("untyped", [fields.Raw(), fields.Dict()])
def test_a_long_number_can_be_sent_on_through_a_marshmallow_schema(untyped):
    message_class = holding(Any)
    message_class.marshmallow_schema = Schema.from_dict({"value": untyped})
    message = read(message_class, f'{{"value": {{"a": {LONG}}}}}')

    assert arrived(message).value == {"a": Decimal(LONG)}


@pytest.mark.parametrize("digits", range(1, 20))
@pytest.mark.parametrize("fraction", ["{}1", "9{}"])
def test_an_int_field_refuses_a_fraction_however_small(digits, fraction):
    for length in range(25):
        filler = ("9" if fraction.startswith("9") else "0") * length
        with pytest.raises(UndecodableMessage):
            value_read(int, f"{'9' * digits}.{fraction.format(filler)}")


def test_the_reason_for_a_union_names_its_choices():
    with pytest.raises(UndecodableMessage, match=r"value\.Strict\.day: .* value\.int: "):
        value_read(Strict | int, "{}")


@pytest.mark.parametrize("kind", [SymfonySerializer, BridgeSerializer])
@pytest.mark.parametrize(
    ("body", "headers", "encoding"),
    [
        (gzip.compress(b"{}", mtime=0), {}, "gzip"),
        (b"\x0b\x02\x80", {"X-Amqp-Content-Encoding": "br"}, "br"),
    ],
)
def test_the_reason_for_a_compressed_body_names_its_encoding(kind, body, headers, encoding):
    with pytest.raises(UndecodableMessage, match=f"encoded as {encoding},"):
        serializer(Ping, kind=kind).decode(body, headers | {"type": "test.ping"})


def test_an_encoding_is_not_blamed_for_a_wrong_field():
    headers = {"type": "test.ping", "X-Amqp-Content-Encoding": "ascii"}

    with pytest.raises(UndecodableMessage, match="number: Input should be a valid integer"):
        serializer(Ping).decode(b'{"number": "x"}', headers)
