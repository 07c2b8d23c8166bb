"""An `upgrade` gets a payload as it was sent, and loses none of its values unnoticed."""

from decimal import Decimal
from uuid import UUID, uuid4

import pytest
from pydantic import Field

from bridge import NamedModel
from bridge.errors import UndecodableMessage
from bridge.serializer.fidelity import problems_of
from tests.support.payloads import arrived, read

LONG = "0.12345678901234567890123"


def upgraded_by(function):
    class Ordered(NamedModel):
        message_name = "test.upgraded"
        order_key: UUID = Field(default_factory=uuid4)
        discount_rate: Decimal = Decimal(0)
        unit_price: int = 500
        currency_code: str = ""
        is_gift: bool = False
        notes: dict[str, str] = Field(default_factory=dict)

        @classmethod
        def upgrade(cls, payload):
            return function(payload)

    return Ordered


def moving(old, new, convert=lambda value: value):
    def upgrade(payload):
        if old in payload:
            payload[new] = convert(payload.pop(old))
        return payload

    return upgrade


def defaulting(key, value):
    def upgrade(payload):
        payload = dict(payload)
        payload.setdefault(key, value)
        return payload

    return upgrade


def in_cents(euros):
    return euros * 100


def as_rate(percent):
    return Decimal(str(percent)) / 100


def from_nested_terms(payload):
    return {"discountRate": payload["terms"][0].get("discount_pct", 0)}


def with_trace(payload):
    payload["notes"].setdefault("trace_id", "b")
    return payload


@pytest.mark.parametrize(
    ("upgrade", "payload", "name", "expected"),
    [
        (defaulting("currency_code", "EUR"), {"currencyCode": "USD"}, "currency_code", "USD"),
        (defaulting("currency_code", "EUR"), {}, "currency_code", "EUR"),
        (defaulting("is_gift", False), {"gift": False}, "is_gift", False),
        (moving("unit_price", "unitPrice", in_cents), {"unitPrice": 500}, "unit_price", 500),
        (moving("unit_price", "unitPrice", in_cents), {"unit_price": 5}, "unit_price", 500),
        (moving("unit_price", "unitPrice"), {"unitPrice": 7}, "unit_price", 7),
        (moving("unitPrice", "unit_price", in_cents), {"unitPrice": 7}, "unit_price", 700),
        (
            lambda old: old | {"unitPrice": old["unit_price"] * 2},
            {"unit_price": 7},
            "unit_price",
            14,
        ),
        (moving("oldPrice", "unitPrice"), {"oldPrice": 7, "newField": 1}, "unit_price", 7),
        (moving("pct", "discountRate", as_rate), {"pct": 12.3}, "discount_rate", Decimal("0.123")),
        (moving("rate", "discountRate"), f'{{"rate": {LONG}}}', "discount_rate", Decimal(LONG)),
        (with_trace, {"notes": {"traceId": "a"}}, "notes", {"traceId": "a", "trace_id": "b"}),
    ],
)
def test_an_upgrade_works_on_the_keys_as_they_were_sent(upgrade, payload, name, expected):
    assert getattr(read(upgraded_by(upgrade), payload), name) == expected


def test_an_upgrade_gets_a_plain_dict():
    seen = []

    def note(payload):
        seen.append(payload)
        return payload

    read(upgraded_by(note), {"unitPrice": 1, "notes": []})

    assert seen == [{"unitPrice": 1, "notes": []}]
    assert type(seen[0]) is dict


@pytest.mark.parametrize(
    ("upgrade", "payload", "sent_key"),
    [
        (moving("discount_pct", "discount_rate"), {"discountPct": 5}, "discountPct"),
        (moving("discountPct", "discountRate"), {"discount_pct": 5}, "discount_pct"),
        (moving("price_1", "unit_price"), {"price1": 5}, "price1"),
        (from_nested_terms, {"terms": [{"discountPct": 5}]}, "discountPct"),
        (lambda old: {"unit_price": old["net_price"]}, {"netPrice": 5}, "netPrice"),
        (lambda old: {"unit_price": old.get("unit_price", 0)}, {"unitPrice": 5}, "unitPrice"),
        (defaulting("currencyCode", "EUR"), {"currency_code": "USD"}, "currency_code"),
        (defaulting("is_gift", False), {"gift": True}, "gift"),
    ],
)
def test_a_value_that_an_upgrade_would_miss_makes_a_payload_undecodable(upgrade, payload, sent_key):
    with pytest.raises(UndecodableMessage, match=f"let it look for '{sent_key}'"):
        read(upgraded_by(upgrade), payload)


def test_a_converted_value_is_not_hidden_by_the_key_that_it_came_from():
    message_class = upgraded_by(lambda old: old | {"unit_price": old["unitPrice"] * 100})

    with pytest.raises(UndecodableMessage, match="sets 'unit_price' but leaves 'unitPrice'"):
        read(message_class, {"unitPrice": 7})


def test_an_upgrade_leaves_a_message_of_today_alone():
    message = upgraded_by(moving("discountPct", "discountRate"))(discount_rate=5)

    assert arrived(message) == message


def test_an_upgrade_that_returns_nothing_is_told_so():
    with pytest.raises(UndecodableMessage, match="return payload"):
        read(upgraded_by(lambda payload: None), {})


def test_lint_names_an_upgrade_that_needs_an_old_key():
    [problem] = problems_of(upgraded_by(lambda old: {"unitPrice": old.pop("price")}))

    assert "KeyError: 'price'" in problem
