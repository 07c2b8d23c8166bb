"""The codec of classes that bring a `marshmallow_schema`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from marshmallow import Schema, ValidationError, fields, validate
from pydantic.json_schema import JsonSchemaMode
from pydantic_core import SchemaValidator, to_json

from bridge.errors import UnsupportedMessage
from bridge.messages import NamedMessage
from bridge.serializer.codec import Codec, core_schema_of, parse_fields, type_checker

Rename = Callable[[Schema, dict[str, Any]], dict[str, Any]]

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
    def __init__(self, message_class: type[NamedMessage], wire_name: Callable[[str], str]) -> None:
        super().__init__(message_class, wire_name)
        schema = message_class.marshmallow_schema
        self._schema: Schema = schema() if isinstance(schema, type) else schema
        # marshmallow converts a wrong type as it dumps, so annotations are checked where they can.
        self._checker: SchemaValidator | None = None
        with suppress(UnsupportedMessage):
            self._checker = type_checker(core_schema_of(message_class))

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

    def _dump(self, message: NamedMessage) -> bytes:
        if self._checker:
            self._checker.validate_python(message, strict=True)
        dumped = self._schema.dump(message)
        try:
            self._schema.load(dumped, unknown="exclude")
        except ValidationError as error:
            raise ValueError(f"its schema refuses it: {error.messages}") from error
        return to_json(self._to_wire(self._schema, dumped), ensure_ascii=True)

    def _load(self, payload: bytes | str) -> Any:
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
            renamed[wire_key] = _inside(field, value, self._to_wire)
        return renamed

    def _from_wire(self, schema: Schema, data: dict[str, Any]) -> dict[str, Any]:
        remaining, renamed = dict(data), {}
        for name, field in schema.fields.items():
            key = field.data_key or name
            for spelling in (key, field.data_key or self._wire_name(name)):
                if spelling in remaining:
                    renamed[key] = _inside(field, remaining.pop(spelling), self._from_wire)
            if field.dump_only:
                renamed.pop(key, None)
        if schema.unknown == "include":
            return remaining | renamed
        self._report_unknown(remaining)
        return renamed


def _inside(field: fields.Field[Any] | None, value: Any, rename: Rename) -> Any:
    """Rename the fields of the objects nested in a value. The keys of dicts are left alone."""
    if isinstance(field, fields.Nested) and not isinstance(field, fields.Pluck):
        many = field.many or field.schema.many
        if many and isinstance(value, list):
            return [rename(field.schema, it) if isinstance(it, dict) else it for it in value]
        value = {} if value == [] else value
        return rename(field.schema, value) if isinstance(value, dict) else value
    if isinstance(field, fields.List) and isinstance(value, list):
        return [_inside(field.inner, item, rename) for item in value]
    if isinstance(field, fields.Mapping) and (isinstance(value, dict) or value == []):
        return {key: _inside(field.value_field, value[key], rename) for key in value}
    return value
