"""Messages unlike the usual one."""

from dataclasses import dataclass, make_dataclass
from datetime import date
from decimal import Decimal

from marshmallow import Schema, fields

from benchmarks.workload import Event, OrderPlaced, orders


@dataclass(frozen=True)
class Tiny(Event):
    message_name = "shop.tiny"
    order_id: int
    note: str


@dataclass(frozen=True)
class Line:
    sku: str
    unit_price: Decimal
    ships_on: date
    options: dict[str, str]


@dataclass(frozen=True)
class Nested(Event):
    message_name = "shop.nested"
    order_id: int
    lines: list[Line]


class OrderSchema(Schema):
    order_id = fields.Integer()
    customer_id = fields.UUID()
    email = fields.String()
    total = fields.Decimal(as_string=True)
    paid = fields.Boolean()
    placed_at = fields.DateTime()
    tags = fields.List(fields.String())
    note = fields.String()


@dataclass(frozen=True)
class WithSchema(OrderPlaced):
    message_name = "shop.with_schema"
    marshmallow_schema = OrderSchema


MANY = [
    make_dataclass(
        f"Kind{n}", [("order_id", int)], bases=(Event,), namespace={"message_name": f"kind.{n}"}
    )
    for n in range(1000)
]


def tiny(count):
    return (Tiny(number, "x" * 75) for number in range(count))


def sized(size):
    text = 'Zażółć "gęślą" jaźń, and some plain words to follow it on the way. '
    return lambda count: orders(count, (text * (size // len(text)))[: size * 4 // 5])


def nested(count):
    lines = [Line(f"S-{n}", Decimal("9.90"), date(2027, 1, 4), {"size": "M"}) for n in range(20)]
    return (Nested(number, lines) for number in range(count))


def with_schema(count):
    return (WithSchema(**vars(order)) for order in orders(count))


def of_many_classes(count):
    return (MANY[number % len(MANY)](number) for number in range(count))
