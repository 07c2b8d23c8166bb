"""What dispatch accepts arrives equal and of the same types. The rest is refused with the fix."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, StrEnum
from http import HTTPStatus
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import marshmallow
import pytest
from django.db.models import TextChoices
from django.utils.functional import lazystr
from django.utils.safestring import SafeString
from pydantic import BaseModel, ConfigDict, Field, JsonValue, PlainSerializer, field_validator

from bridge import Envelope, InvalidMessage, NamedMessage, NamedModel
from bridge.errors import UndecodableMessage
from bridge.publish import entity_event
from bridge.serializer.fidelity import problems_of
from bridge.serializer.reading import FieldReader
from tests.support.apps import queued, stored
from tests.support.payloads import arrived, holding, read, serializer, written

T = TypeVar("T")
Level = Enum("Level", {"LOW": 1})
Paper = Enum("Paper", {"A4": (210, 297)})
Rate = Enum("Rate", {"FULL": Decimal("0.19")})
Status = StrEnum("Status", {"PAID": "paid"})


class Shipping(TextChoices):
    POST = "post"


@dataclass(frozen=True)
class Card:
    token: str


@dataclass(frozen=True)
class Voucher:
    token: str


@dataclass(frozen=True)
class GoldCard(Card):
    limit: int = 0


@dataclass(frozen=True)
class OldCard(Card):
    pass


@dataclass(frozen=True)
class Credit:
    cents: int
    kind: Literal["credit"] = "credit"


@dataclass(frozen=True)
class Debit:
    cents: int
    kind: Literal["debit"] = "debit"


#: An annotation, a value of that type, and a part of the reason to refuse it.
UNSOUND_TYPES = [
    (Card | Voucher, Voucher("x"), "would arrive as Card.*Literal"),
    (list[Card | Voucher], [Card("x"), Voucher("x")], r"value\.1: Voucher"),
    (GoldCard | Card, Card("x"), "would arrive as GoldCard.*Literal"),
    (Decimal | str, "007", r"'007' \(str\) would arrive as Decimal\('7'\)"),
    (str | Status, Status.PAID, r"would arrive as 'paid' \(str\)"),
    (list[int] | tuple[int, ...], (1,), r"would arrive as \[1\]"),
    (dict[str | None, int], {None: 1}, "None would arrive as 'None'"),
    (dict[int | str, int], {1: 1}, "would arrive as '1'"),
    (dict[tuple[int, str], int], {(1, "a"): 2}, "could not read it.*strings or ints"),
    (dict[Card, int], {Card("x"): 2}, "could not read it"),
    (Paper, Paper.A4, "could not read it"),
    (Rate, Rate.FULL, "could not read it"),
    (Sequence[int], (1,), r"would arrive as \[1\]"),
    (Iterable[int], [1], "would arrive as"),
    (Annotated[Decimal, PlainSerializer(round)], Decimal("1.5"), r"as Decimal\('2'\)"),
]
UNSOUND_VALUES = [
    (Card, OldCard("x"), "would arrive as Card"),
    (Any, Decimal("1.10"), "annotate it with the one type"),
    (Any, Card("x"), "Annotate it Card"),
    (Any, Level.LOW, "would arrive as 1"),
    (dict, {"at": [datetime(2027, 1, 4)]}, r"value\.at\.0: datetime"),
    (dict, {1: "a"}, "would arrive as '1'"),
    (list[Any], [(1, 2)], r"would arrive as \[1, 2\]"),
    (float, 2**53 + 1, "float"),
    (float, Decimal("0.1"), "float"),
    (Decimal, 0.5, r"instance of Decimal, not 0\.5 \(float\)"),
    (Level, 1, "instance of Level"),
    (Shipping, "pigeon", "instance of Shipping"),
    (Literal[1], True, "would arrive as 1"),
    (int, 10**5000, "4,300 digits"),
    (str, lazystr("Hello"), r"django\.utils\.functional\.__proxy__, so wrap it in str\(\)"),
    (Any, [lazystr("Hello")], "__proxy__"),
    (datetime, datetime(2027, 1, 4, tzinfo=timezone(timedelta(seconds=30))), "convert it to UTC"),
]


def cases(rows):
    return [pytest.param(*row, id=f"{number}-{row[0]}") for number, row in enumerate(rows)]


@pytest.mark.parametrize(("annotation", "value", "reason"), cases(UNSOUND_TYPES + UNSOUND_VALUES))
def test_a_value_that_would_change_is_refused_with_the_reason(annotation, value, reason):
    with pytest.raises(InvalidMessage, match=reason):
        written(holding(annotation)(value))


@pytest.mark.parametrize("annotation", [row[0] for row in UNSOUND_TYPES], ids=str)
def test_lint_names_a_class_whose_types_can_be_refused(annotation):
    [problem] = problems_of(holding(annotation))

    assert problem.startswith("test.holding can be refused at dispatch: ")


def test_nothing_is_stored_of_a_refused_message():
    messenger = queued()

    with pytest.raises(InvalidMessage):
        messenger.dispatch(holding(Card | Voucher)(Voucher("x")))
    assert stored(messenger) == []


@pytest.mark.parametrize(
    ("annotation", "value"),
    cases(
        [
            (Card | Voucher, Card("x")),
            (Card | GoldCard, GoldCard("x", 5)),
            (Decimal | str, "seven"),
            (Decimal | int, 0),
        ]
    ),
)
def test_a_value_that_survives_a_doubtful_type_is_sent(annotation, value):
    assert repr(arrived(holding(annotation)(value)).value) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    cases(
        [
            (Credit | Debit, Debit(500)),
            (Annotated[Credit | Debit, Field(discriminator="kind")], Debit(500)),
            (int | str | None, "7"),
            (dict[str, Any], {"a": [1, 1.5, None, {"b": True}]}),
            (dict[UUID, list[Card]], {uuid4(): [Card("x")]}),
            (tuple[Decimal, Status, float], (Decimal("1.10"), Status.PAID, 1)),
            (datetime, datetime(2027, 1, 4, tzinfo=ZoneInfo("Europe/Warsaw"))),
        ]
    ),
)
def test_an_ordinary_message_is_sent_without_being_read_back(annotation, value, monkeypatch):
    monkeypatch.delattr(FieldReader, "read")

    assert "value" in written(holding(annotation)(value))


@pytest.mark.parametrize(
    ("annotation", "stand_in", "declared", "on_the_wire"),
    cases(
        [
            (Decimal, 0, Decimal(0), "0"),
            (list[Decimal | None], [0, None], [Decimal(0), None], ["0", None]),
            (Shipping, "post", Shipping.POST, "post"),
            (dict[Shipping, float], {"post": 1}, {Shipping.POST: 1.0}, {"post": 1.0}),
            (str, Shipping.POST, "post", "post"),
            (float, 1, 1.0, 1.0),
            (Any, Status.PAID, "paid", "paid"),
            (JsonValue, [Shipping.POST], ["post"], ["post"]),
            (dict[str, Any], {"a": SafeString("b")}, {"a": "b"}, {"a": "b"}),
            (list, [OrderedDict({Status.PAID: HTTPStatus.OK})], [{"paid": 200}], [{"paid": 200}]),
        ]
    ),
)
def test_an_equal_stand_in_travels_as_the_declared_type(
    annotation, stand_in, declared, on_the_wire
):
    message = holding(annotation)(stand_in)

    assert written(message) == {"value": on_the_wire}
    assert repr(arrived(message).value) == repr(declared)


def test_the_hour_that_daylight_saving_repeats_arrives_as_the_same_instant():
    moment = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Warsaw"))

    received = arrived(holding(datetime | int)(moment)).value

    assert received == moment.astimezone(UTC)


@dataclass(frozen=True)
class Changed(NamedMessage, Generic[T]):
    value: T
    history: list[T] = field(default_factory=list)


@dataclass(frozen=True)
class ListChanged(Changed[list[T]]):
    pass


@dataclass(frozen=True)
class PriceChanged(Changed[Decimal]):
    message_name = "test.price"


@dataclass(frozen=True)
class PricesChanged(ListChanged[PriceChanged]):
    message_name = "test.prices"


@dataclass(frozen=True)
class Folder(Changed["Folder | None"]):
    message_name = "test.folder"


@pytest.mark.parametrize(
    "message",
    [
        PriceChanged(Decimal("1.10"), [Decimal("1.00")]),
        PricesChanged([PriceChanged(Decimal("1.10"))]),
        Folder(Folder(None)),
    ],
)
def test_a_field_inherited_from_a_generic_class_has_the_given_type(message):
    assert repr(arrived(message)) == repr(message)


class Box(NamedModel, Generic[T]):
    message_name = "test.box"
    value: T


def test_a_parametrized_model_arrives_if_it_is_the_class_that_is_mapped():
    message = Box[Decimal](value=Decimal("1.10"))

    assert arrived(message) == message


def test_a_parametrized_model_is_refused_if_the_mapped_class_would_change_it():
    knows_any_box = serializer(Box)

    knows_any_box.encode(Envelope(Box[int](value=1)))
    with pytest.raises(InvalidMessage, match=r"would arrive as '1\.10'"):
        knows_any_box.encode(Envelope(Box[Decimal](value=Decimal("1.10"))))


@dataclass
class InCents(NamedMessage):
    message_name = "test.in_cents"
    amount: int

    def __post_init__(self):
        self.amount *= 100


class ModelInCents(NamedModel):
    message_name = "test.model_in_cents"
    amount: int

    @field_validator("amount")
    @classmethod
    def to_cents(cls, amount):
        return amount * 100


@dataclass
class AlwaysUpgraded(NamedMessage):
    message_name = "test.always_upgraded"
    amount: int

    @classmethod
    def upgrade(cls, payload):
        return {"amount": payload["amount"] * 100}


class Excluding(NamedModel):
    message_name = "test.excluding"
    amount: int = Field(0, exclude=True)


@dataclass
class Stamped(NamedMessage):
    message_name = "test.stamped"
    key: UUID = field(init=False)

    def __post_init__(self):
        self.key = uuid4()


@dataclass
class Scaled(NamedMessage):
    message_name = "test.scaled"
    factor: InitVar[int]


class RoundingSchema(marshmallow.Schema):
    amount = marshmallow.fields.Decimal(places=0, as_string=True)


@dataclass
class Rounded(NamedMessage):
    message_name = "test.rounded"
    marshmallow_schema = RoundingSchema
    amount: Decimal
    note: str = ""


CHANGED_BY_THEIR_CLASS = [
    (InCents(1), "amount: 100 would arrive as 10000.*run again on receipt"),
    (ModelInCents(amount=1), "amount: 100 would arrive as 10000"),
    (AlwaysUpgraded(1), "amount: 1 would arrive as 100"),
    (Excluding(amount=1), "amount: 1 would arrive as 0.*remove `exclude`"),
    (Stamped(), "key: UUID.*default_factory"),
    (Scaled(2), "factor: Field required"),
    (Rounded(Decimal("1.5")), r"would arrive as Decimal\('2'\)"),
    (Rounded(Decimal(1), "fragile"), "note: 'fragile' would arrive as ''"),
]


@pytest.mark.parametrize(("message", "reason"), CHANGED_BY_THEIR_CLASS)
def test_a_message_that_its_own_class_would_change_is_refused(message, reason):
    with pytest.raises(InvalidMessage, match=reason):
        written(message)


@pytest.mark.parametrize("message", [row[0] for row in CHANGED_BY_THEIR_CLASS])
def test_lint_names_a_class_that_changes_its_messages(message):
    assert problems_of(type(message))


def test_checking_a_message_leaves_it_as_it_was():
    @dataclass
    class Counted(NamedMessage):
        message_name = "test.counted"
        words: list[str]

        def __post_init__(self):
            self.words.append("once")

    message = Counted([])

    with pytest.raises(InvalidMessage):
        written(message)
    assert message.words == ["once"]


@dataclass
class Signup(NamedMessage):
    message_name = "test.signup"
    email: str
    domain: str = field(init=False)

    def __post_init__(self):
        if "@" not in self.email:
            raise ValueError("an email has an @")
        self.email = self.email.lower()
        self.domain = self.email.partition("@")[2]


def test_a_hook_that_leaves_finished_values_alone_is_no_obstacle():
    assert arrived(Signup("Ann@Example.com")) == Signup("ann@example.com")
    assert problems_of(Signup) == []


def test_a_derived_field_is_not_logged_as_unknown(caplog):
    arrived(Signup("ann@example.com"))

    assert caplog.records == []


def test_hooks_still_check_and_normalize_what_others_send():
    assert read(Signup, {"email": "Ann@Example.com"}).email == "ann@example.com"
    with pytest.raises(UndecodableMessage, match="an email has an @"):
        read(Signup, {"email": "ann"})


def test_a_value_assigned_after_validation_is_not_changed_on_the_way():
    class Trimmed(NamedModel):
        message_name = "test.trimmed"
        model_config = ConfigDict(str_strip_whitespace=True)
        text: str

    message = Trimmed(text="a")
    message.text = " a "

    with pytest.raises(InvalidMessage, match="' a ' would arrive as 'a'"):
        written(message)


def test_a_model_that_holds_bare_enum_values_may_default_to_a_string_member():
    class Parcel(BaseModel):
        model_config = ConfigDict(use_enum_values=True)
        shipping: Shipping = Shipping.POST

    assert arrived(holding(Parcel)(Parcel())).value == Parcel()


class CardSchema(marshmallow.Schema):
    token = marshmallow.fields.String()


class Wallet(NamedMessage):
    message_name = "test.wallet"
    marshmallow_schema: ClassVar = marshmallow.Schema.from_dict(
        {"card": marshmallow.fields.Nested(CardSchema)}
    )

    def __init__(self, card):
        self.card = card


def test_a_plain_class_with_a_schema_is_compared_by_its_attributes():
    assert arrived(Wallet({"token": "x"})).card == {"token": "x"}
    with pytest.raises(InvalidMessage, match=r"card: Card.*post_load"):
        written(Wallet(Card("x")))


def test_an_entity_event_may_be_given_a_key_that_json_lacks():
    key = uuid4()

    assert arrived(entity_event("product", "update", key)).id == str(key)


class Method(Enum):
    CASH = "cash"
    CHEQUE = "cheque"


@dataclass(frozen=True)
class Cash:
    paid_by: Literal[Method.CASH] = Method.CASH


@dataclass(frozen=True)
class Cheque:
    paid_by: Literal[Method.CHEQUE] = Method.CHEQUE


WITH_PLAIN_ENUMS = [
    (Cash | Cheque, Cheque()),
    (Annotated[Cash | Cheque, Field(discriminator="paid_by")], Cheque()),
    (Literal[Level.LOW], Level.LOW),
    (dict[Level, Level], {Level.LOW: Level.LOW}),
    (dict[Literal[1, 2], int], {2: 3}),
    (dict[Literal[Level.LOW], int], {Level.LOW: 3}),
]


@pytest.mark.parametrize(("annotation", "value"), cases(WITH_PLAIN_ENUMS))
def test_plain_enums_and_literals_serve_as_tags_and_keys(annotation, value):
    assert repr(arrived(holding(annotation)(value)).value) == repr(value)
    assert problems_of(holding(annotation)) == []


def test_an_extra_field_may_hold_a_member_of_a_string_enum():
    class Open(BaseModel):
        model_config = ConfigDict(extra="allow")

    assert arrived(holding(Open)(Open(status=Status.PAID))).value == Open(status="paid")


def test_a_model_reads_bytes_in_the_encoding_in_which_it_writes_them():
    class Digest(BaseModel):
        model_config = ConfigDict(ser_json_bytes="hex")
        data: bytes

    assert arrived(holding(Digest)(Digest(data=b"\xab\xcd\xef"))).value.data == b"\xab\xcd\xef"


def test_a_setting_that_changes_a_value_is_named_in_the_refusal():
    class Timed(BaseModel):
        model_config = ConfigDict(ser_json_temporal="seconds")
        at: datetime

    with pytest.raises(InvalidMessage, match="Remove ser_json_temporal"):
        written(holding(Timed)(Timed(at=datetime(2027, 1, 4))))


def with_schema(annotation, schema_field):
    message_class = holding(annotation)
    message_class.marshmallow_schema = marshmallow.Schema.from_dict({"value": schema_field})
    return message_class


UNFIT_SCHEMAS = [
    (Card, marshmallow.fields.Nested(CardSchema), Card("x"), "post_load that builds the Card"),
    (str | None, marshmallow.fields.String(), None, "allow_none=True"),
    (list[str | None], marshmallow.fields.List(marshmallow.fields.String()), [None], "allow_none"),
    (tuple[int, ...], marshmallow.fields.List(marshmallow.fields.Int()), (1,), "loads a tuple"),
]


@pytest.mark.parametrize(("annotation", "schema_field", "value", "fix"), cases(UNFIT_SCHEMAS))
def test_dispatch_and_lint_say_what_a_schema_lacks(annotation, schema_field, value, fix):
    message_class = with_schema(annotation, schema_field)

    with pytest.raises(InvalidMessage, match=fix):
        written(message_class(value))
    assert fix in problems_of(message_class)[0]


@pytest.mark.parametrize(
    ("annotation", "schema_field"),
    cases(
        [
            (str | None, marshmallow.fields.Email(allow_none=True)),
            (int, marshmallow.fields.Int(validate=marshmallow.validate.Range(1, 9))),
            (dict[str, int], marshmallow.fields.Dict()),
        ]
    ),
)
def test_lint_passes_a_schema_that_fits_its_class(annotation, schema_field):
    assert problems_of(with_schema(annotation, schema_field)) == []
