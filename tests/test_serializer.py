import json
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any, Literal, Optional
from uuid import UUID, uuid4

import marshmallow
import pytest
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    model_validator,
)

from bridge import (
    ConfigError,
    Envelope,
    InvalidMessage,
    NamedMessage,
    NamedModel,
    UnsupportedMessage,
)
from bridge.errors import UndecodableMessage, UnknownMessage
from bridge.serializer import BridgeSerializer, SymfonySerializer
from bridge.stamps import HeadersStamp
from tests.support.apps import Ping, queued, stored
from tests.support.payloads import read, serializer, written

CAPTURES = sorted((Path(__file__).parent / "fixtures/captures").glob("*.json"))
FORMATS = {"symfony": SymfonySerializer, "bundle": BridgeSerializer, "php": SymfonySerializer}


class Color(Enum):
    RED = "red"


@dataclass(slots=True)
class Address:
    city: str
    zip_code: str


class Buyer(BaseModel):
    model_config = ConfigDict(use_enum_values=True)

    full_name: str
    vat_id: str | None = Field(default=None, alias="VAT")
    best_color: Color = Color.RED
    other_color: Color | None = None
    extra: dict[str, Any] = {}


@dataclass(frozen=True, slots=True)
class Order(NamedMessage):
    message_name = "test.order"

    order_id: int = 1
    price: float = 1.5
    total: Decimal = Decimal("0.10")
    at: datetime = datetime(2027, 1, 2, 3, 4, 5, 6, UTC)
    day: date = date(2027, 1, 2)
    key: UUID = field(default_factory=uuid4)
    color: Color = Color.RED
    blob: bytes = b"\xff\x00"
    ship_to: Address | None = None
    buyers: list[Buyer] = field(default_factory=list)
    by_sku: dict[str, Address] = field(default_factory=dict)
    anything: Any = None


@dataclass
class Tree(NamedMessage):
    message_name = "test.tree"
    left_branch: Optional["Tree"] = None


FULL = Order(
    ship_to=Address("Łódź", "90"),
    buyers=[Buyer(full_name="A", VAT="PL1", best_color=Color.RED)],
    by_sku={"red_shirt": Address("B", "1")},
    anything={"snake_key": [1, None]},
)


@pytest.mark.parametrize("kind", [SymfonySerializer, BridgeSerializer])
@pytest.mark.parametrize("message", [FULL, Tree(Tree(Tree()))])
def test_a_message_survives_both_formats(kind, message):
    both_ways = serializer(type(message), kind=kind)

    assert both_ways.decode(*both_ways.encode(Envelope(message))).message == message


def test_fields_are_camel_case_at_every_level_and_dict_keys_are_untouched():
    fields = written(FULL)

    assert fields["shipTo"] == {"city": "Łódź", "zipCode": "90"}
    assert fields["buyers"] == [
        {"fullName": "A", "VAT": "PL1", "bestColor": "red", "otherColor": None, "extra": {}}
    ]
    assert list(fields["bySku"]) == ["red_shirt"]
    assert fields["anything"] == {"snake_key": [1, None]}
    assert Buyer(full_name="A").model_dump(by_alias=True)["full_name"] == "A"


def test_field_names_can_stay_as_declared():
    context = {"symfony_serializer": {"context": {"field_names": "as_declared"}}}
    messenger = queued(serializer=context)

    messenger.dispatch(FULL)

    assert json.loads(stored(messenger)[0].body)["ship_to"]["zip_code"] == "90"


def test_either_case_and_the_empty_arrays_of_php_are_read():
    fields = {"order_id": 9, "bySku": [], "buyers": [{"full_name": "A", "extra": []}]}

    order = read(Order, fields)

    assert order == Order(9, key=order.key, buyers=[Buyer(full_name="A")])
    assert read(Ping, []) == Ping()


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (Order(order_id="7"), "order_id: Input should be a valid integer, not '7'"),
        (Order(order_id=True), "order_id"),
        (Order(order_id=None), "order_id"),
        (Order(total=0.1), "total"),
        (Order(at="2027-01-01"), "at"),
        (Order(ship_to=Address("A", 90)), "ship_to.zip_code"),
        (Order(ship_to={"city": "A", "zip_code": "1"}), "ship_to"),
        (Order(buyers=[Buyer.model_construct(full_name=5)]), "buyers.0.full_name"),
        (Order(price=float("nan")), "NaN"),
        (Order(total=Decimal("NaN")), "finite"),
        (Order(anything={"deep": [float("inf")]}), "NaN or Infinity"),
        (Order(buyers=[Buyer(full_name="A", extra={"x": float("nan")})]), "NaN"),
        (Order(anything=object()), "serialize"),
        (Order(anything=nested(220)), "nested"),
        (Order(anything=nested(5000)), "cannot be sent"),
        (Order(anything="\ud800"), "cannot be sent"),
    ],
)
def test_what_could_not_be_read_back_is_refused_at_dispatch(message, reason):
    messenger = queued()

    with pytest.raises(InvalidMessage, match=reason):
        messenger.dispatch(message)
    assert stored(messenger) == []


def test_text_that_only_looks_like_nan_is_sent():
    assert written(Order(anything="NaN Infinity " + "[" * 300))["anything"].startswith("NaN")


def test_a_class_that_would_lose_data_is_refused():
    class Login(NamedModel):
        message_name = "test.login"
        password: SecretStr

    class Plain(NamedMessage):
        message_name = "test.plain"

    with pytest.raises(UnsupportedMessage, match="asterisks"):
        written(Login(password="x"))
    with pytest.raises(UnsupportedMessage, match="@dataclass"):
        written(Plain())


def test_unknown_fields_are_ignored_and_logged_once(caplog):
    reader = serializer(Order)

    for body in (b'{"messageName":"x"}', b'{"orderId":2,"new":1}', b'{"orderId":2,"newer":1}'):
        message = reader.decode(body, {"type": "test.order"}).message

    assert message.order_id == 2
    assert [record.args for record in caplog.records] == [("test.order", "new")]


def test_aliases_and_upgrades_read_older_payloads():
    @dataclass
    class Renamed(NamedMessage):
        message_name = "test.renamed"
        message_aliases = ("test.old",)
        cents: int

        @classmethod
        def upgrade(cls, payload):
            return {"cents": payload["euros"] * 100} if "euros" in payload else payload

    assert read(Renamed, {"euros": 2}, "test.old") == Renamed(200)
    assert read(Renamed, {"cents": 5}) == Renamed(5)
    with pytest.raises(UndecodableMessage, match="TypeError"):
        read(Renamed, {"euros": None})


def test_nothing_on_the_wire_names_a_class_to_import():
    with pytest.raises(UnknownMessage):
        serializer().decode(b"{}", {"type": "tests.support.apps.Ping"})


def test_two_classes_cannot_share_a_name():
    @dataclass
    class Twin(NamedMessage):
        message_name = "test.twin"
        message_aliases = ("test.ping",)

    with pytest.raises(ConfigError, match=r"Two classes have the name 'test\.ping'"):
        serializer(Ping, Twin)


class LineSchema(marshmallow.Schema):
    unit_price = marshmallow.fields.Decimal(as_string=True, required=True)


class CartSchema(marshmallow.Schema):
    cart_id = marshmallow.fields.Integer(required=True, validate=marshmallow.validate.Range(min=1))
    owner_name = marshmallow.fields.String(data_key="owner_name")
    cart_lines = marshmallow.fields.List(marshmallow.fields.Nested(LineSchema))
    tags = marshmallow.fields.Dict()


@dataclass
class Cart(NamedMessage):
    message_name = "test.cart"
    marshmallow_schema = CartSchema

    cart_id: int
    owner_name: str = ""
    cart_lines: list[dict] = field(default_factory=list)
    tags: dict = field(default_factory=dict)


def test_a_marshmallow_schema_decides_the_fields():
    cart = Cart(1, "A", [{"unit_price": Decimal("1.10")}], {"a_b": 1})
    fields = {"cartId": 1, "owner_name": "A", "cartLines": [{"unitPrice": "1.10"}]}

    assert written(cart) == fields | {"tags": {"a_b": 1}}
    assert read(Cart, written(cart)) == cart
    assert read(Cart, {"cart_id": 2, "tags": [], "unknown": 1}) == Cart(2)


@pytest.mark.parametrize(
    "cart", [Cart(0), Cart("1"), Cart(1, 5), Cart(1, tags={"x": float("nan")})]
)
def test_a_marshmallow_message_is_checked_at_dispatch(cart):
    with pytest.raises(InvalidMessage):
        written(cart)


@dataclass
class ForPhp(NamedMessage):
    message_name = "test.for_php"
    php_class = r"\App\Message\ForPhp"
    value: Any = None


@pytest.mark.parametrize("format_name", ["transport.symfony_serializer", "bridge.serializer"])
def test_a_symfony_peer_is_spared_integers_that_it_would_delete(format_name):
    messenger = queued(transport={"peer": "symfony", "serializer": f"messenger.{format_name}"})

    messenger.dispatch(ForPhp([2**63 - 1, -(2**63), "9" * 30]))
    with pytest.raises(InvalidMessage, match=str(2**63)):
        messenger.dispatch(ForPhp({"deep": [0, 2**63]}))


def test_a_symfony_peer_needs_a_php_class():
    messenger = queued(transport={"peer": "symfony"})

    messenger.dispatch(ForPhp())
    with pytest.raises(InvalidMessage, match="no php_class"):
        messenger.dispatch(Ping())
    assert stored(messenger)[0].headers["type"] == r"App\Message\ForPhp"


def test_a_header_that_php_would_take_for_a_stamp_is_refused():
    with pytest.raises(InvalidMessage, match="reserved"):
        queued().dispatch(Ping(), HeadersStamp({"X-Message-Stamp-Mine": "[]"}))


def test_a_message_past_the_size_limit_is_refused():
    with pytest.raises(InvalidMessage, match="max_message_bytes"):
        queued(transport={"options": {"max_message_bytes": 50}}).dispatch(ForPhp("x" * 50))


@dataclass
class Rich(NamedMessage):
    message_name = "shop.order.rich"
    php_class = r"App\Message\Rich"

    order_id: int
    price: float
    whole_price: float
    paid: bool
    coupon: str | None
    note: str
    url: str
    placed_at: datetime
    address: Address
    tags: list[str]
    empty_list: list[str]
    empty_map: dict[str, int]
    attrs: dict[str, int]


@dataclass
class OrderPlaced(NamedMessage):
    message_name = "shop.order.placed"
    php_class = r"App\Message\OrderPlaced"

    order_id: int
    note: str
    placed_at: datetime


@dataclass
class Empty(NamedMessage):
    message_name = "shop.ping"
    php_class = r"App\Message\Ping"


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.stem)
def test_what_real_symfony_wrote_is_decoded(path):
    capture = json.loads(path.read_text())
    reader = serializer(Rich, OrderPlaced, Empty, kind=FORMATS[capture["format"]])
    body, headers = capture["body"].encode(), capture["headers"] or {}
    if capture["format"] == "php":
        with pytest.raises(UndecodableMessage, match=r"native.*transport\.symfony_serializer"):
            reader.decode(body, headers)
        return

    message = reader.decode(body, headers).message

    expected = capture["expected"]["fields"]
    assert written(message) == expected | ({"emptyMap": {}} if "emptyMap" in expected else {})
    assert capture["expected"]["name"] in (message.message_name, message.php_class)
    if expected:
        assert message.placed_at.utcoffset() == timedelta(hours=1)


class Cat(BaseModel):
    pet_type: Literal["cat"]


class Dog(BaseModel):
    pet_type: Literal["dog"]


class Awkward(NamedModel):
    message_name = "test.awkward"
    model_config = ConfigDict(strict=True)

    order_id: int = Field(0, validation_alias=AliasChoices("order_id", "oid"))
    my_pet: Cat | Dog = Field(discriminator="pet_type")
    either: dict[int, str] | list[str]
    days: dict[str, date]

    def __init__(self, **fields):
        super().__init__(**fields)


class Validated(NamedModel):
    message_name = "test.validated"
    order_id: int

    @model_validator(mode="before")
    @classmethod
    def read_by_declared_name(cls, fields):
        return {"order_id": abs(fields["order_id"])}


@dataclass
class Generated(NamedMessage):
    message_name = "test.generated"
    key: UUID = field(init=False, default_factory=uuid4)


@pytest.mark.parametrize(
    "message",
    [
        Awkward(oid=5, my_pet=Dog(pet_type="dog"), either=["a"], days={"a": date(2027, 1, 2)}),
        Validated(order_id=5),
        Generated(),
    ],
)
def test_what_we_write_reads_back_the_same(message):
    assert read(type(message), written(message)) == message


def test_fields_are_never_lost_to_a_base_class_or_a_shared_name():
    @dataclass
    class Flat(Address):
        floor: int

    @dataclass
    class Lines(NamedMessage):
        message_name = "test.lines"
        line_1: str
        line1: str

    with pytest.raises(InvalidMessage, match=r"floor would be lost\. Annotate it Address \| Flat"):
        written(Order(ship_to=Flat("A", "1", 2)))
    with pytest.raises(UnsupportedMessage, match="both written 'line1'"):
        written(Lines("a", "b"))
