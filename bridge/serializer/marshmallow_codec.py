"""The codec of classes that bring a `marshmallow_schema`."""

from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from marshmallow import Schema, ValidationError, fields, validate
from pydantic.json_schema import JsonSchemaMode
from pydantic_core import to_json

from bridge.errors import UnsupportedMessage
from bridge.messages import NamedMessage
from bridge.serializer.class_schema import core_schema_of
from bridge.serializer.codec import Codec
from bridge.serializer.comparing import Difference, field_names, is_same_class
from bridge.serializer.declared import as_declared
from bridge.serializer.numbers import (
    as_int_if_whole,
    parse_fields,
    unmarked,
    with_all_digits,
    with_long_decimals_marked,
)
from bridge.serializer.reading import list_without_gaps
from bridge.serializer.schemas import WireName, getter_name

Rename = Callable[[Schema, dict[str, Any]], dict[str, Any]]
Convert = Callable[[Any, Any], Any]

# Subclasses come before their bases.
_JSON_TYPES: dict[type, dict[str, str]] = {
    fields.UUID: {"type": "string", "format": "uuid"},
    fields.Email: {"type": "string", "format": "email"},
    fields.Url: {"type": "string", "format": "uri"},
    fields.Date: {"type": "string", "format": "date"},
    fields.Time: {"type": "string", "format": "time"},
    fields.DateTime: {"type": "string", "format": "date-time"},
    fields.String: {"type": "string"},
    fields.Boolean: {"type": "boolean"},
    fields.Integer: {"type": "integer"},
    fields.Float: {"type": "number"},
    fields.Decimal: {"type": "string", "format": "decimal"},
}


class MarshmallowCodec(Codec):
    _unreadable_advice = (
        "Its marshmallow_schema and its upgrade must accept what the schema dumps, and a field "
        "that may be None needs allow_none=True"
    )

    def __init__(self, message_class: type[NamedMessage], wire_name: WireName) -> None:
        super().__init__(message_class, wire_name)
        schema = message_class.marshmallow_schema
        self._schema: Schema = schema() if isinstance(schema, type) else schema
        # A class that pydantic cannot describe is compared with what arrives, and nothing else.
        self._checker: Callable[[Any], Any] | None = None
        with suppress(UnsupportedMessage):
            self._checker = as_declared(core_schema_of(message_class))

    def json_schema(self, mode: JsonSchemaMode, ref_template: str = "") -> Any:
        return self._describe(self._schema, ())

    def _describe(self, schema: Schema, outer: tuple[type, ...]) -> dict[str, Any]:
        if type(schema) in outer:
            return {"type": "object"}
        by_key = {it.data_key or self._wire_name(name): it for name, it in schema.fields.items()}
        inside = (*outer, type(schema))
        return {
            "type": "object",
            "properties": {key: self._describe_field(it, inside) for key, it in by_key.items()},
            "required": [key for key, field in by_key.items() if field.required],
        }

    def _describe_field(self, field: Any, outer: tuple[type, ...]) -> dict[str, Any]:
        known = (it for kind, it in _JSON_TYPES.items() if isinstance(field, kind))
        described: dict[str, Any] = dict(next(known, {}))
        if isinstance(field, fields.Nested) and not isinstance(field, fields.Pluck):
            described = self._describe(field.schema, outer)
            if field.many or field.schema.many:
                described = {"type": "array", "items": described}
        elif isinstance(field, fields.List):
            described = {"type": "array", "items": self._describe_field(field.inner, outer)}
        elif isinstance(field, fields.Mapping):
            values = field.value_field and self._describe_field(field.value_field, outer)
            described = {"type": "object", "additionalProperties": values or True}
        elif isinstance(field, fields.Enum):
            described = {"enum": [it.value if field.by_value else it.name for it in field.enum]}
        for validator in field.validators:
            if isinstance(validator, validate.OneOf):
                described = {"enum": list(validator.choices)}
        return {"anyOf": [described, {"type": "null"}]} if field.allow_none else described

    def _is_plain(self, message: NamedMessage) -> bool:
        return False  # Each field of a schema may convert its value in any way.

    def _as_declared(self, message: NamedMessage) -> Any:
        return self._checker(message) if self._checker else message

    def _advice(self, found: Difference) -> str:
        kind = type(found.sent)
        if is_same_class(kind, type(found.received)) or found.received is None:
            return f"Its marshmallow_schema must dump and load all of it. {found.advice()}"
        if field_names(kind):
            return f"Give its nested schema a post_load that builds the {kind.__name__}"
        return (
            f"In its marshmallow_schema, give it a field that loads a {kind.__name__}, as "
            "fields.Enum and fields.Tuple do for theirs, or convert it in post_load"
        )

    def _field_names(self) -> list[str]:
        return [field.data_key or name for name, field in self._schema.fields.items()]

    def _write(self, message: NamedMessage) -> bytes:
        try:
            dumped = self._schema.dump(message)
        except (AttributeError, ArithmeticError, ValidationError) as error:
            raise ValueError(f"its schema cannot dump it: {error}") from error
        return unmarked(to_json(self._to_wire(self._schema, dumped), ensure_ascii=True))

    def read(self, payload: bytes) -> Any:
        data = parse_fields(payload)
        if not isinstance(data, dict):
            raise ValueError("the payload is not a JSON object")
        loaded = self._schema.load(self._from_wire(self._schema, data))
        return self.message_class(**loaded) if isinstance(loaded, dict) else loaded

    def _to_wire(self, schema: Schema, data: dict[str, Any]) -> dict[str, Any]:
        by_key = {field.data_key or name: field for name, field in schema.fields.items()}
        renamed = {}
        for key, value in data.items():
            field = by_key.get(key)
            wire_key = self._wire_name(key) if field and not field.data_key else key
            renamed[wire_key] = _inside(field, value, self._to_wire, _as_dumped)
        return renamed

    def _from_wire(self, schema: Schema, data: dict[str, Any]) -> dict[str, Any]:
        remaining, renamed = dict(data), {}
        for name, field in schema.fields.items():
            key = field.data_key or name
            for spelling in (key, field.data_key or self._wire_name(name)):
                if spelling in remaining:
                    value = remaining.pop(spelling)
                    renamed[key] = _inside(field, value, self._from_wire, _as_received)
        for name, field in schema.fields.items():
            key = field.data_key or name
            if isinstance(field, fields.Boolean) and key not in renamed:
                getter = getter_name(field.data_key or self._wire_name(name))
                if getter and isinstance(remaining.get(getter), bool):
                    renamed[key] = remaining.pop(getter)
            if field.dump_only:
                renamed.pop(key, None)
        if schema.unknown == "include":
            return dict(with_all_digits(remaining)) | renamed
        self._report_unknown(remaining)
        return renamed


def _inside(field: fields.Field[Any] | None, value: Any, rename: Rename, convert: Convert) -> Any:
    """Rename the fields of the objects nested in a value. The keys of dicts are left alone."""
    value = convert(field, value)
    if isinstance(field, fields.Nested) and not isinstance(field, fields.Pluck):
        if _is_list(field) and isinstance(value, list):
            return [rename(field.schema, one) if isinstance(one, dict) else one for one in value]
        return rename(field.schema, value) if isinstance(value, dict) else value
    if isinstance(field, fields.List) and isinstance(value, list):
        return [_inside(field.inner, item, rename, convert) for item in value]
    if isinstance(field, fields.Tuple) and isinstance(value, list | tuple):
        members = zip_longest(field.tuple_fields[: len(value)], value)
        return [_inside(member, item, rename, convert) for member, item in members]
    if isinstance(field, fields.Mapping) and isinstance(value, dict):
        return {key: _inside(field.value_field, value[key], rename, convert) for key in value}
    return value


def _as_dumped(field: Any, value: Any) -> Any:
    has_untyped_values = isinstance(field, fields.Mapping) and field.value_field is None
    is_untyped = field is None or isinstance(field, fields.Raw) or has_untyped_values
    return with_long_decimals_marked(value) if is_untyped else value


def _as_received(field: Any, value: Any) -> Any:
    """Undoes PHP's spelling of an array, or gives a number the type that keeps its digits."""
    if _is_list(field):
        return list_without_gaps(value)
    if isinstance(field, fields.Nested | fields.Mapping):
        return {} if value == [] else value
    if isinstance(field, fields.Integer):
        return _whole_number(field, value)
    if isinstance(field, fields.Number | fields.Tuple):
        return value
    return with_all_digits(value)


def _whole_number(field: Any, value: Any) -> Any:
    """marshmallow would cut a fraction off."""
    with suppress(ValueError):
        number = as_int_if_whole(value)
        if not isinstance(number, float) or number.is_integer():
            return number
    raise ValueError(f"{field.name}: Input should be a whole number, not {value!r}")


def _is_list(field: Any) -> bool:
    if isinstance(field, fields.Nested):
        return bool(field.many or field.schema.many)
    return isinstance(field, fields.List)
