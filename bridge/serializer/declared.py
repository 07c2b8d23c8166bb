"""Checks a message against its annotations, and says what it should arrive as.

That is the message itself, except for stand-ins: values that equal one of the declared type, such
as `0` for a Decimal or "paid" for a member of a string enum. They arrive as the declared type.
None of the class's own hooks runs here.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

from pydantic_core import SchemaValidator, core_schema, to_json

from bridge.serializer.comparing import field_names, fields_in, is_same_class
from bridge.serializer.nodes import (
    ANY,
    CLASSES,
    COLLECTIONS,
    Node,
    before,
    choices_of,
    definitions_of,
    fields_under,
    is_untyped,
    label_of,
    resolved,
    validator_of,
    without_ref,
)

_TIMES = ("date", "time", "datetime", "timedelta")
_SCALARS = ("bool", "int", "float", "str", "decimal", "uuid", "enum", "literal", *_TIMES)
_CHANGING_TEXT = ("strip_whitespace", "to_lower", "to_upper")


def as_declared(schema: Node) -> Callable[[Any], Any]:
    """A function that copies a message with its stand-ins replaced, or raises ValidationError."""
    builder = _Builder(definitions_of(schema))
    root = builder.build(schema["schema"] if schema["type"] == "definitions" else schema)
    shared = [{**builder.build(node), "ref": ref} for ref, node in builder.definitions.items()]
    validator = validator_of({"type": "definitions", "schema": root, "definitions": shared})
    return partial(validator.validate_python, strict=True)


class _Builder:
    def __init__(self, definitions: dict[str, Node]) -> None:
        self.definitions = definitions

    def build(self, node: Node, *, in_union: bool = False) -> Any:
        target = resolved(node, self.definitions)
        if node["type"] == "definition-ref" and target["type"] not in _SCALARS:
            return {"type": "definition-ref", "schema_ref": node["schema_ref"]}
        node = without_ref(target)
        kind = node["type"]
        build = partial(self.build, in_union=in_union)
        if kind in _SCALARS:
            # In a union, a value of another type is no stand-in: it may be of another choice.
            return _scalar(node, takes_stand_ins=not in_union)
        if is_untyped(node) and not in_union:
            return core_schema.no_info_plain_validator_function(_in_types_of_json)
        if kind in ("none", "bytes"):
            return node
        if kind in CLASSES:
            return self._build_class(node)
        if kind in ("default", "function-before"):
            return build(node["schema"])
        if kind in ("function-after", "function-wrap"):
            return self._build_validated(node)
        if kind == "nullable":
            return core_schema.nullable_schema(build(node["schema"]))
        if kind in ("union", "tagged-union"):
            return core_schema.union_schema([self._build_choice(one) for one in choices_of(node)])
        if kind in COLLECTIONS:
            return {**node, "items_schema": build(node.get("items_schema", ANY))}
        if kind == "tuple":
            return {**node, "items_schema": [build(item) for item in node["items_schema"]]}
        if kind == "dict":
            keys, values = node.get("keys_schema", ANY), node.get("values_schema", ANY)
            return {**node, "keys_schema": build(keys), "values_schema": build(values)}
        if kind == "typed-dict":
            fields = {
                name: core_schema.typed_dict_field(build(field["schema"]), required=False)
                for name, field in node["fields"].items()
            }
            return core_schema.typed_dict_schema(fields, extra_behavior="allow")
        return ANY

    def _build_choice(self, choice: Node) -> tuple[Any, str]:
        """The choice with its label, which errors show."""
        return self.build(choice, in_union=True), label_of(resolved(choice, self.definitions))

    def _build_validated(self, node: Node) -> Any:
        """A validator of a field may return any type, and one of a class returns that class."""
        inner = resolved(node["schema"], self.definitions)
        if fields_under(inner):
            return self.build(node["schema"])
        if inner["type"] == "enum":
            # A model with `use_enum_values` holds the bare value.
            values = core_schema.literal_schema([member.value for member in inner["members"]])
            return before(partial(_replace_stand_in, validator_of(values)), ANY)
        return ANY

    def _build_class(self, node: Node) -> Any:
        if node.get("root_model"):
            checks = {"root": node["schema"]}
        else:
            checks = {name: field["schema"] for name, field in fields_under(node)}
        fields = {
            name: core_schema.typed_dict_field(self.build(check), required=False)
            for name, check in checks.items()
        }
        return core_schema.no_info_wrap_validator_function(
            partial(_copy_with_checked_fields, node["cls"]), core_schema.typed_dict_schema(fields)
        )


def _scalar(node: Node, *, takes_stand_ins: bool) -> Any:
    checked: Any = {key: value for key, value in node.items() if key not in _CHANGING_TEXT}
    lenient_reader = validator_of(checked | {"strict": False})
    if node["type"] == "float":
        # Pydantic's strict float would round a Decimal or a long int.
        checked = core_schema.chain_schema([core_schema.is_instance_schema(float), checked])
    if node["type"] == "literal":
        checked = core_schema.no_info_wrap_validator_function(_checked_but_unchanged, checked)
    if takes_stand_ins:
        return before(partial(_replace_stand_in, lenient_reader), checked)
    return checked


def _checked_but_unchanged(value: Any, check: Callable[[Any], Any]) -> Any:
    check(value)
    return value


def _replace_stand_in(reader: SchemaValidator, value: Any) -> Any:
    """A float is no stand-in for a Decimal, since only some floats equal the one that is meant."""
    if not isinstance(value, bool):
        with suppress(ValueError):
            declared = reader.validate_json(to_json(value))
            if isinstance(value, int | str | type(declared)) and declared == value:
                return declared
    return value


def _in_types_of_json(value: Any) -> Any:
    """An untyped value, with each instance of a subclass of JSON's types as the type itself."""
    if isinstance(value, dict):
        return {_in_types_of_json(key): _in_types_of_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_in_types_of_json(item) for item in value]
    if isinstance(value, str):
        return str.__str__(value)  # A subclass may print as something else.
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value)
    return value


def _copy_with_checked_fields(declared: type, value: Any, check: Callable[[Any], Any]) -> Any:
    actual = type(value)
    if not is_same_class(actual, declared):
        raise ValueError(_why_not_of(declared, actual))
    checked = copy(value)
    for name, field in check(fields_in(value)).items():
        object.__setattr__(checked, name, field)  # The class may be frozen.
    if extras := getattr(value, "__pydantic_extra__", None):
        object.__setattr__(checked, "__pydantic_extra__", _in_types_of_json(extras))
    return checked


def _why_not_of(declared: type, actual: type) -> str:
    if not issubclass(actual, declared):
        return f"Input should be an instance of {declared.__name__}"
    union = f"{declared.__name__} | {actual.__name__}"
    if lost := sorted(set(field_names(actual)) - set(field_names(declared))):
        return f"{', '.join(lost)} would be lost. Annotate it {union}"
    return f"it would arrive as {declared.__name__}. Annotate it {union}, and tag each by a Literal"
