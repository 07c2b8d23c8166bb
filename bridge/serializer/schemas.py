"""Rewrites pydantic's core schema of a message class for the wire.

A nested model keeps its own configuration, so settings on the outer class would not reach it.
Rewriting the schema reaches every level, and leaves the user's classes as they are.
"""

import re
from collections.abc import Callable
from typing import Any

from pydantic_core import core_schema

Node = dict[str, Any]
Rewrite = Callable[[Node], Any]

_OBJECTS = ("dataclass", "model", "typed-dict")
_USER_DATA = ("default", "metadata", "expected", "members", "config", "custom_error_context")
_INNER_UNDERSCORE = re.compile(r"(?<=[^_])_([^_])")
_WIRE_CONFIG = {
    "allow_inf_nan": False,
    # Written as NaN, and not as null, so that one under `Any` is noticed and refused.
    "ser_json_inf_nan": "constants",
    "validate_by_alias": True,
    "validate_by_name": True,
}


def camel_case(name: str) -> str:
    return _INNER_UNDERSCORE.sub(lambda match: match[1].upper(), name)


def for_wire(schema: Any, wire_name: Callable[[str], str], *, extra: str) -> Any:
    """The schema that reads and writes JSON. `extra` says what to do with unknown fields."""

    def rewrite(node: Node) -> Any:
        if node["type"] == "is-instance" and hasattr(node["cls"], "get_secret_value"):
            raise TypeError(f"a {node['cls'].__name__} would be sent as asterisks")
        if node["type"] == "dict":
            numbered = node.get("keys_schema", {}).get("type") == "int"
            return _accepting_php_arrays(node, _list_as_map if numbered else _empty_list_as_map)
        for name, field in _fields(node):
            if "serialization_alias" not in field:
                field["serialization_alias"] = wire_name(name)
            if "validation_alias" not in field:
                field["validation_alias"] = field["serialization_alias"]
        if node["type"] in _OBJECTS:
            config = {"ser_json_bytes": "base64", "val_json_bytes": "base64"}
            config |= node.get("config", {}) | _WIRE_CONFIG
            node["config"] = {"extra_fields_behavior": extra, **config}
            if "extra_fields_behavior" not in config:
                node.pop("extra_behavior", None)
            if _may_be_empty(node):
                return _accepting_php_arrays(node, _empty_list_as_map)
        return node

    return _walk(schema, rewrite)


def for_checking(schema: Any) -> Any:
    """The schema that checks the types in an existing message without running its hooks."""

    def rewrite(node: Node) -> Any:
        if node["type"] == "function-before":
            return {**node["schema"], "ref": node["ref"]} if "ref" in node else node["schema"]
        for _, field in _fields(node):
            field.pop("validation_alias", None)
        if node["type"] == "function-after" and node["schema"]["type"] == "enum":
            # A model with `use_enum_values` holds the bare value.
            members = node["schema"]["members"]
            return core_schema.literal_schema([*members, *(member.value for member in members)])
        if node["type"] in ("dataclass", "model"):
            node["revalidate_instances"] = "always"
            node.pop("post_init", None)
            node.pop("custom_init", None)
        return node

    return _walk(schema, rewrite)


def _walk(value: Any, rewrite: Rewrite) -> Any:
    """Copy a schema, rewriting each node after its children."""
    if isinstance(value, list | tuple):
        return type(value)(_walk(item, rewrite) for item in value)
    if not isinstance(value, dict):
        return value
    if not isinstance(value.get("type"), str):
        return {key: _walk(item, rewrite) for key, item in value.items()}
    return rewrite(
        {key: item if key in _USER_DATA else _walk(item, rewrite) for key, item in value.items()}
    )


def _fields(node: Node) -> list[tuple[str, Node]]:
    if node["type"] == "dataclass-args":
        return [(field["name"], field) for field in node["fields"]]
    if node["type"] == "model-fields":
        return list(node["fields"].items())
    return []


def _may_be_empty(node: Node) -> bool:
    inner = node.get("schema", node)
    if inner["type"] == "typed-dict":
        return not any(field.get("required") for field in inner["fields"].values())
    return inner["type"] in ("dataclass-args", "model-fields") and all(
        field["schema"]["type"] == "default" for _, field in _fields(inner)
    )


def _accepting_php_arrays(node: Node, convert: Callable[[Any], Any]) -> Any:
    """PHP has one array type, and writes an empty map or object as `[]`."""
    ref = node.pop("ref", None)
    return core_schema.no_info_before_validator_function(convert, node, ref=ref)


def _empty_list_as_map(value: Any) -> Any:
    return {} if value == [] else value


def _list_as_map(value: Any) -> Any:
    return dict(enumerate(value)) if isinstance(value, list) else value
