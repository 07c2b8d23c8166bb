"""The base of configuration models: strict about keys, and helpful about mistakes."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from bridge.errors import ConfigError
from bridge.text import MILLISECOND, SECOND, duration_in, shorten, suggest

Item = TypeVar("Item")

_SECRET_KEYS = {"password", "auth", "sentinel_auth", "api_key", "targets", "dsn", "connections"}


def _seconds(value: Any) -> float:
    return duration_in(SECOND, value)


def _milliseconds(value: Any) -> float:
    return duration_in(MILLISECOND, value)


def _bytes(size: object) -> object:
    """Symfony's `128M`, in powers of 1024."""
    if not isinstance(size, str):
        return size
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]?)(?:i?b)?", size.strip().lower())
    if not match:
        raise ValueError("give bytes, or a size such as 512K, 128M or 1G")
    return int(float(match[1]) * 1024 ** " kmg".index(match[2] or " "))


Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
#: For the settings that Symfony gives in milliseconds.
Milliseconds = Annotated[float, BeforeValidator(_milliseconds), Field(ge=0)]
ByteSize = Annotated[int, BeforeValidator(_bytes), Field(gt=0)]
#: A list that may be written as its only item.
OneOrMany = Annotated[
    list[Item], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
]


class Section(BaseModel):
    """A block of the configuration. A key that is left empty takes its default."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    #: Keys that Symfony has and we do not, each with what to do instead.
    refused: ClassVar[Mapping[str, str]] = {}
    #: Valid keys that are taken out before the block is validated.
    read_elsewhere: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def expand(cls, short_form: Any) -> Any:
        """Turn a short way of writing the block into a mapping."""
        return short_form

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            return {} if value is None else cls.expand(value)
        return {k: v for k, v in value.items() if v is not None or k not in cls.model_fields}

    @classmethod
    def parse(cls, data: object, path: tuple[str | int, ...] = ()) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            # An unknown key is usually the cause of a missing one.
            first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise ConfigError(_explain(cls, first), path=(*path, *first["loc"])) from None

    def __repr_args__(self) -> Any:
        return [pair for pair in super().__repr_args__() if pair[0] not in _SECRET_KEYS]


def _explain(root: type[Section], problem: Any) -> str:
    *parents, key = problem["loc"] or ["the configuration"]
    if problem["type"] == "extra_forbidden":
        return _explain_unknown_key(_section_at(root, parents), key)
    if problem["type"] == "missing":
        return f"The key '{key}' is missing. Add it, or check its indentation."
    subject = f"'{key}'" if isinstance(key, str) else f"An item of '{parents[-1]}'"
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] in ("model_type", "dict_type"):
        reason = "it should be a block of `key: value` lines"
    value = problem["input"]
    if value is None:
        return f"{subject} is empty. Quote a value that starts with '#', or remove the line."
    if _SECRET_KEYS.intersection(problem["loc"]) or isinstance(value, Mapping | list):
        return f"{subject} is wrong: {reason[0].lower()}{reason[1:]}."
    return f"{subject} cannot be {shorten(repr(value), 80)}: {reason[0].lower()}{reason[1:]}."


def _explain_unknown_key(section: type[Section], key: str) -> str:
    if ":" in str(key):
        # What follows the colon is a value, and may be a password.
        return f"Put a space after '{key.partition(':')[0]}:'."
    if key in section.refused:
        return f"'{key}' is not supported here: {section.refused[key]}."
    homes = [
        f"'{name}:'"
        for name, field in section.model_fields.items()
        if (inner := _section_in(field.annotation)) and key in inner.model_fields
    ]
    if homes:
        return f"Unknown key '{key}' at this level. Indent it under {' or '.join(homes)}."
    known = [field.alias or name for name, field in section.model_fields.items()]
    return f"Unknown key '{key}'. {suggest(key, [*known, *section.read_elsewhere])}"


def _section_at(section: type[Section], path: list[str | int]) -> type[Section]:
    named_member = False
    for key in path:
        if named_member:
            named_member = False
        elif field := section.model_fields.get(str(key)):
            section = _section_in(field.annotation) or section
            named_member = "dict[" in str(field.annotation)
    return section


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def merge(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key. Anything else, lists included, is replaced."""
    merged = dict(base)
    for key, value in override.items():
        if isinstance(merged.get(key), Mapping) and isinstance(value, Mapping | None):
            value = merge(merged[key], value or {})
        merged[key] = value
    return merged
