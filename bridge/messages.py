"""The base classes of messages."""

import dataclasses
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

from bridge.errors import UnsupportedMessage
from bridge.text import qualified_name, suggest

_KEYS = ("ordering_key", "idempotency_key")


class NamedMessage:
    """A dataclass that other services know by its `message_name`.

    Each class declares its own name. Besides the attributes below, it may define a classmethod
    `upgrade(payload)` that turns an older payload into today's, and an `ordering_key` and an
    `idempotency_key`. A key is a field, a property, or a string that names a field.
    """

    __slots__ = ()

    message_name: ClassVar[str]
    message_aliases: ClassVar[tuple[str, ...] | list[str]] = ()
    php_class: ClassVar[str | None] = None
    marshmallow_schema: ClassVar[Any] = None


class NamedModel(BaseModel, NamedMessage):
    """A message that is a pydantic model."""

    if not TYPE_CHECKING:
        # Pydantic allows `ordering_key = "order_id"` only if a base declares it a ClassVar.
        ordering_key: ClassVar[Any]
        idempotency_key: ClassVar[Any]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        # A key that is a field is no ClassVar, or it could not be assigned.
        cls.__class_vars__.difference_update(cls.model_fields)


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
    if not has_own_name(message_class):
        raise UnsupportedMessage(
            f"{title} inherits the name '{name}', so it would arrive as the class that declares "
            "it. Give it a message_name of its own."
        )
    if rival := _other_class_named_by_mixin(message_class):
        raise UnsupportedMessage(
            f"{title} and {rival.__qualname__} both take the name '{name}' from a mixin, so one "
            "would arrive as the other. Give each a message_name of its own."
        )
    for key in _KEYS:
        _attribute_with(key, message_class)
    return name


def has_own_name(message_class: type) -> bool:
    """Whether its name is none of its bases'. A base may compute one for each subclass."""
    declared = generic_origin(message_class)
    if declares_name(declared):
        return True
    name = getattr(declared, "message_name", None)
    inherited = [getattr(base, "message_name", None) for base in declared.__bases__]
    return name is not None and name not in inherited


def declares_name(message_class: type) -> bool:
    """Whether it sets `message_name` itself, or through a mixin that is no message."""
    return "message_name" in vars(message_class) or _naming_mixin(message_class) is not None


def _naming_mixin(message_class: type) -> type | None:
    """The plain class that gives it its name, unless the name comes by way of another message."""
    owner = next((base for base in message_class.__mro__ if "message_name" in vars(base)), None)
    if owner is None or is_message_class(owner):
        return None
    parents = filter(is_message_class, message_class.__bases__)
    return None if any(issubclass(parent, owner) for parent in parents) else owner


def _other_class_named_by_mixin(message_class: type) -> type | None:
    declared: Any = generic_origin(message_class)
    mixin = _naming_mixin(declared)
    if mixin is None:
        return None
    for other in descendants(mixin):
        is_other = is_message_class(other) and qualified_name(other) != qualified_name(declared)
        if is_other and _naming_mixin(other) and other.message_name == declared.message_name:
            return other
    return None


def descendants(base: type[Any]) -> Iterator[type[NamedMessage]]:
    # `slots=True` makes a second class, and the first lingers until it is collected.
    latest = {
        (qualified_name(child), str(getattr(child, "message_name", ""))): child
        for child in base.__subclasses__()
    }
    for child in latest.values():
        yield child
        yield from descendants(child)


def generic_origin(kind: type) -> type:
    """`Box` for the subclass that pydantic makes for `Box[int]`, and any other class itself."""
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


def key_of(message: NamedMessage, key: str) -> str | None:
    """The value of an optional key such as `ordering_key`."""
    message_class: type = type(message)
    value = getattr(message, _attribute_with(key, message_class), None)
    if callable(value):
        value = value()
    if value == "" and key == "idempotency_key":
        return None  # A blank field identifies nothing, and all such messages would count as one.
    return None if value is None else str(value)


@lru_cache(maxsize=4096)
def _attribute_with(key: str, message_class: type) -> str:
    """The attribute that holds a key. A constant is refused: all messages would count as one."""
    title = message_class.__qualname__
    defaults = _fields_with_defaults(message_class)
    if key in defaults:
        if isinstance(defaults[key], str) and defaults[key] in defaults:
            raise UnsupportedMessage(
                f"{title}.{key} is a field with the default '{defaults[key]}', so every message "
                f"would have that key. To name the field {defaults[key]}, remove the annotation."
            )
        return key
    declared = getattr(message_class, key, None)
    if declared is None or _is_computed(declared):
        return key
    if not isinstance(declared, str):
        raise UnsupportedMessage(
            f"{title}.{key} is the constant {declared!r}, so every message would have that key. "
            "Set it to the name of one field, or make it a property."
        )
    if declared not in defaults and not _is_computed(getattr(message_class, declared, None)):
        raise UnsupportedMessage(
            f"{title}.{key} is '{declared}', which names no field. {suggest(declared, defaults)} "
            "For any other key, make it a property."
        )
    return declared


def _is_computed(attribute: Any) -> bool:
    return callable(attribute) or hasattr(attribute, "__get__")


def _fields_with_defaults(message_class: type) -> dict[str, Any]:
    if issubclass(message_class, BaseModel):
        return {name: field.default for name, field in message_class.model_fields.items()}
    if dataclasses.is_dataclass(message_class):
        return {field.name: field.default for field in dataclasses.fields(message_class)}
    schema = getattr(message_class, "marshmallow_schema", None)
    if schema is None:
        return {}
    schema = schema() if isinstance(schema, type) else schema
    return {field.attribute or name: None for name, field in schema.fields.items()}
