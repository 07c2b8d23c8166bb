"""The name and the keys that a message class declares."""

from dataclasses import dataclass, make_dataclass
from typing import Generic, TypeVar

import pytest

from bridge import ConfigError, Messenger, NamedMessage, NamedModel, UnsupportedMessage
from bridge.messages import key_of, name_of
from bridge.serializer import MessageCatalog
from tests.support.apps import queued
from tests.support.payloads import arrived

T = TypeVar("T")
KEYS = pytest.mark.parametrize("key", ["ordering_key", "idempotency_key"])


@dataclass(frozen=True, slots=True)
class Charge(NamedMessage):
    message_name = "test.charge"
    order_id: int


@dataclass(frozen=True, slots=True)
class Refund(Charge):
    pass


@dataclass(frozen=True, slots=True)
class Correction(Charge):
    """Only a base."""


@dataclass(frozen=True, slots=True)
class Chargeback(Correction):
    message_name = "test.chargeback"


class Box(NamedModel, Generic[T]):
    message_name = "test.generic_box"
    value: T


class IntBox(Box[int]):
    pass


@pytest.mark.parametrize("message", [Refund(1), IntBox(value=1)])
def test_a_class_that_inherits_its_name_is_refused_at_dispatch(message):
    with pytest.raises(UnsupportedMessage, match=r"inherits the name .* message_name of its own"):
        queued().dispatch(message)


def test_a_class_that_inherits_its_name_cannot_be_received():
    with pytest.raises(ConfigError, match="Refund inherits the name"):
        MessageCatalog().add_family(Refund)


def test_a_base_without_a_name_of_its_own_stands_for_its_subclasses():
    catalog = MessageCatalog()

    catalog.add_family(Correction)

    assert catalog.classes == {"test.chargeback": Chargeback}


def test_a_parametrized_model_has_the_name_of_its_class():
    assert name_of(Box[int]) == "test.generic_box"


def test_a_base_may_compute_a_name_for_each_subclass():
    class NameOfClass:
        def __get__(self, instance, owner):
            return owner.__name__

    class Event(NamedMessage):
        message_name = NameOfClass()

    class Opened(Event):
        pass

    assert name_of(Opened) == "Opened"


def dataclass_with(fields=(), **attributes):
    namespace = {"message_name": "test.keyed", **attributes}
    fields = [("order_id", int), *fields]
    return make_dataclass("Keyed", fields, bases=(NamedMessage,), namespace=namespace, slots=True)


@KEYS
@pytest.mark.parametrize(
    "declared", ["order_id", property(lambda self: self.order_id), lambda self: self.order_id]
)
def test_a_key_is_the_name_of_a_field_or_a_property_or_a_method(key, declared):
    assert key_of(dataclass_with(**{key: declared})(7), key) == "7"


@KEYS
def test_a_key_that_is_a_field_is_never_taken_for_a_name(key):
    assert key_of(dataclass_with([(key, str, "none")])(7, "order_id"), key) == "order_id"


@pytest.mark.filterwarnings("error")
def test_a_model_may_name_a_field_as_one_key_and_have_the_other_as_a_field():
    class Keyed(NamedModel):
        message_name = "test.keyed_model"
        idempotency_key = "order_id"
        ordering_key: str
        order_id: int

    message = Keyed(order_id=7, ordering_key="a")
    message.ordering_key = "b"

    assert key_of(message, "idempotency_key") == "7"
    assert key_of(message, "ordering_key") == "b"


@KEYS
@pytest.mark.parametrize(
    ("declared", "reason"),
    [("orderid", "names no field. Did you mean 'order_id'"), (("order_id",), "is the constant")],
)
def test_a_key_that_is_the_same_for_all_messages_is_refused(key, declared, reason):
    with pytest.raises(UnsupportedMessage, match=reason):
        queued().dispatch(dataclass_with(**{key: declared})(7))


@KEYS
def test_the_name_of_a_field_with_an_annotation_is_refused(key):
    with pytest.raises(UnsupportedMessage, match="remove the annotation"):
        queued().dispatch(dataclass_with([(key, str, "order_id")])(7))


def test_the_inbox_skips_only_the_messages_whose_named_field_repeats(tmp_path):
    keyed, charged = dataclass_with(idempotency_key="order_id"), []

    def charge(message: keyed) -> None:
        charged.append(message.order_id)

    dsn = f"sqlite:///{tmp_path}/app.db"
    config = {
        "subscribers": [charge],
        "connections": {"default": dsn},
        "buses": {"main": {"middleware": ["transaction"]}},
        "transports": {"work": {"dsn": dsn, "inbox": True}},
        "routing": {"*": "work"},
    }
    with Messenger.from_dict({"messenger": config}) as messenger:
        messenger.dispatch_many(map(keyed, [1, 2, 1, 3]))
        messenger.consume("work", until_empty=True)

    assert charged == [1, 2, 3]


def test_an_empty_idempotency_key_is_no_key():
    message = dataclass_with([("idempotency_key", str)])(7, "")

    assert key_of(message, "idempotency_key") is None


def named_by(mixin, title, base=NamedMessage):
    return make_dataclass(title, [("order_id", int)], bases=(mixin, base), slots=True)


@pytest.fixture
def mixin():
    return type("Naming", (), {"message_name": "test.mixed_in"})


def test_a_class_may_take_its_name_from_a_plain_mixin(mixin):
    message = named_by(mixin, "Opened")(7)

    assert arrived(message) == message


def test_a_class_named_by_a_mixin_belongs_to_the_family_of_its_base(mixin):
    base, catalog = type("Event", (NamedMessage,), {}), MessageCatalog()
    opened = named_by(mixin, "Opened", base)

    catalog.add_family(base)

    assert catalog.classes == {"test.mixed_in": opened}


def test_two_classes_cannot_take_one_name_from_a_mixin(mixin):
    classes = [named_by(mixin, "Opened"), named_by(mixin, "Closed")]

    with pytest.raises(UnsupportedMessage, match="Opened and Closed both take the name"):
        queued().dispatch(classes[0](7))


def test_a_subclass_does_not_inherit_the_name_of_a_mixin(mixin):
    reopened = type("Reopened", (named_by(mixin, "Opened"),), {})

    with pytest.raises(UnsupportedMessage, match="inherits the name"):
        name_of(reopened)
