"""Turns the fields of one message class into JSON, and back."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import SchemaSerializer, SchemaValidator, from_json, to_json

from bridge.errors import InvalidMessage, UndecodableMessage, UnsupportedMessage
from bridge.messages import NamedMessage, name_of
from bridge.serializer.catalog import php_class_of
from bridge.serializer.schemas import accepting_php_arrays, for_checking, for_wire
from bridge.text import describe, printable, shorten

logger = logging.getLogger(__name__)

# A little under the JSON reader's limit, which is the one that decides.
_SAFE_NESTING = 190
_UNKNOWN_FIELD = ("unexpected_keyword_argument", "extra_forbidden")
# The PHP bundle's serializer writes the getter of the name as if it were a field.
_BUNDLE_FIELD = "messageName"


class Codec(ABC):
    def __init__(self, message_class: type[NamedMessage], wire_name: Callable[[str], str]) -> None:
        self.message_class = message_class
        self.name = name_of(message_class)
        self.php_class = php_class_of(message_class)
        self._wire_name = wire_name
        self._upgrade = getattr(message_class, "upgrade", None)
        self._reported_unknown_fields = False

    def dump(self, message: NamedMessage) -> bytes:
        try:
            payload = self._dump(message)
            if _may_be_unreadable(payload):
                _require_readable(payload)
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidMessage(f"{self.name} cannot be sent: {_explain(error)}") from error
        return payload

    def load(self, payload: bytes | str) -> NamedMessage:
        try:
            if callable(self._upgrade):
                payload = to_json(self._upgrade(parse_fields(payload)))
            return self._load(payload)
        except Exception as error:  # Upgrades and validators are users' code, and raise anything.
            raise UndecodableMessage(f"{self.name} cannot be read: {_explain(error)}") from error

    def _report_unknown(self, fields: Iterable[str]) -> None:
        unknown = sorted(set(fields) - {_BUNDLE_FIELD})
        if unknown and not self._reported_unknown_fields:
            self._reported_unknown_fields = True
            names = printable(shorten(", ".join(unknown), 300))
            logger.warning("Ignoring fields of %s that its class lacks: %s", self.name, names)

    @abstractmethod
    def json_schema(self, mode: JsonSchemaMode, ref_template: str = "#/$defs/{model}") -> Any:
        """What it writes (`serialization`) or is sure to read (`validation`)."""

    @abstractmethod
    def _dump(self, message: NamedMessage) -> bytes: ...

    @abstractmethod
    def _load(self, payload: bytes | str) -> NamedMessage: ...


class PydanticCodec(Codec):
    """For dataclasses and pydantic models."""

    def __init__(self, message_class: type[NamedMessage], wire_name: Callable[[str], str]) -> None:
        super().__init__(message_class, wire_name)
        self._schema = core_schema_of(message_class)
        try:
            self._lenient_schema = for_wire(self._schema, wire_name, extra="ignore")
        except TypeError as error:
            raise UnsupportedMessage(f"{self.name} cannot be sent: {error}.") from None

    @cached_property
    def _checker(self) -> SchemaValidator:
        return type_checker(self._schema)

    @cached_property
    def _writer(self) -> SchemaSerializer:
        config: Any = {"ser_json_inf_nan": "constants"}
        return SchemaSerializer(self._lenient_schema, config, _use_prebuilt=False)

    @cached_property
    def _lenient_reader(self) -> SchemaValidator:
        return SchemaValidator(self._lenient_schema, _use_prebuilt=False)

    @cached_property
    def _php_reader(self) -> SchemaValidator:
        return SchemaValidator(accepting_php_arrays(self._lenient_schema), _use_prebuilt=False)

    @cached_property
    def _picky_reader(self) -> SchemaValidator:
        schema = for_wire(self._schema, self._wire_name, extra="forbid")
        return SchemaValidator(schema, _use_prebuilt=False)

    def json_schema(self, mode: JsonSchemaMode, ref_template: str = "#/$defs/{model}") -> Any:
        return _SchemaWriter(ref_template=ref_template).generate(self._lenient_schema, mode)

    def _dump(self, message: NamedMessage) -> bytes:
        self._checker.validate_python(message, strict=True)
        return self._writer.to_json(
            message, by_alias=True, round_trip=True, warnings=False, ensure_ascii=True
        )

    def _load(self, payload: bytes | str) -> Any:
        # Unknown fields are found for free by a reader that forbids them, until one is reported.
        if not self._reported_unknown_fields:
            try:
                return self._picky_reader.validate_json(payload)
            except ValidationError as error:
                problems = error.errors(include_url=False, include_input=False)
                self._report_unknown(_path(p) for p in problems if p["type"] in _UNKNOWN_FIELD)
        try:
            return self._lenient_reader.validate_json(payload)
        except ValidationError as error:
            if not any(isinstance(problem["input"], list) for problem in error.errors()):
                raise
        return self._php_reader.validate_json(payload)


class _SchemaWriter(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Any:
        return {}


def core_schema_of(message_class: type) -> Any:
    title = message_class.__qualname__
    if not is_dataclass(message_class) and not issubclass(message_class, BaseModel):
        raise UnsupportedMessage(
            f"{title} cannot be sent. Make it a @dataclass or a NamedModel, or give it a "
            "marshmallow_schema."
        )
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(message_class)
        adapter.rebuild(raise_errors=True)
    except (PydanticUserError, NameError) as error:
        reason = str(error).split(". ")[0].splitlines()[0]
        raise UnsupportedMessage(
            f"{title} cannot be sent: {reason}. Use a type that JSON can carry, or give the "
            "class a marshmallow_schema."
        ) from error
    return adapter.core_schema


def type_checker(schema: Any) -> SchemaValidator:
    return SchemaValidator(for_checking(schema), _use_prebuilt=False)


def parse_fields(payload: bytes | str) -> Any:
    fields = from_json(payload, allow_inf_nan=False)
    return {} if fields == [] else fields


def _may_be_unreadable(payload: bytes) -> bool:
    """A quick look that spares nearly every message from being parsed again."""
    return (
        b"NaN" in payload
        or b"Infinity" in payload
        or payload.count(b"[") + payload.count(b"{") > _SAFE_NESTING
    )


def _require_readable(payload: bytes) -> None:
    try:
        from_json(payload, allow_inf_nan=False)
    except ValueError as error:
        if "recursion" in str(error):
            raise ValueError("it is nested more than 200 levels deep") from None
        raise ValueError("it holds NaN or Infinity, which JSON lacks. Use None instead.") from None


def _path(problem: Any) -> str:
    return ".".join(map(str, problem["loc"]))


def _explain(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error) if type(error) is ValueError else describe(error)
    reasons = []
    for problem in error.errors(include_url=False)[:5]:
        reason = f"{_path(problem)}: {problem['msg']}" if problem["loc"] else problem["msg"]
        if problem["loc"] and problem["type"] != "missing":
            reason += f", not {shorten(repr(problem['input']), 80)}"
        reasons.append(reason)
    return printable(shorten("; ".join(reasons), 900))
