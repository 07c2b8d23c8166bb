"""The base classes of messages."""

from typing import Any, ClassVar

from pydantic import BaseModel

from bridge.errors import UnsupportedMessage


class NamedMessage:
    """A dataclass that other services know by its `message_name`.

    Besides the attributes below, a message may define `ordering_key`, `idempotency_key`, and a
    classmethod `upgrade(payload)` that turns an older payload into today's.
    """

    __slots__ = ()

    message_name: ClassVar[str]
    message_aliases: ClassVar[tuple[str, ...] | list[str]] = ()
    php_class: ClassVar[str | None] = None
    marshmallow_schema: ClassVar[Any] = None


class NamedModel(BaseModel, NamedMessage):
    """A message that is a pydantic model."""


def is_message_class(candidate: object) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, NamedMessage)


def name_of(message_class: type) -> str:
    """The class's message name. Raises `UnsupportedMessage` if it is no usable message class."""
    title = message_class.__qualname__
    if not is_message_class(message_class):
        raise UnsupportedMessage(
            f"{title} is not a message. Dispatch an instance of a class that inherits "
            "bridge.NamedMessage or bridge.NamedModel and sets message_name."
        )
    name = getattr(message_class, "message_name", None)
    if not isinstance(name, str) or not name:
        raise UnsupportedMessage(
            f'{title} has no name. Add a line such as message_name = "shop.order.placed" to it, '
            "without a type annotation."
        )
    return name


def key_of(message: NamedMessage, attribute: str) -> str | None:
    """An optional key such as `ordering_key`, be it a field, a property or a method."""
    key = getattr(message, attribute, None)
    if callable(key):
        key = key()
    return None if key is None else str(key)
