"""Rewrites pydantic's core schema of a message class for the wire.

A nested model keeps its own configuration, so settings on the outer class would not reach it.
Rewriting the schema reaches every level, and leaves the user's classes as they are.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic_core import core_schema

Node = dict[str, Any]
Rewrite = Callable[[Node], Any]

_CLASSES = ("dataclass", "model")
_OBJECTS = (*_CLASSES, "typed-dict")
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
        kind = node["type"]
        if kind == "is-instance" and hasattr(node["cls"], "get_secret_value"):
            raise TypeError(f"a {node['cls'].__name__} would be sent as asterisks. Use str")
        _name_fields(_fields(node), wire_name)
        if kind == "tagged-union" and not callable(node["discriminator"]):
            paths = _as_paths(node["discriminator"])
            node["discriminator"] = [*paths, [wire_name(paths[0][0])]]
        if kind in ("function-before", "function-wrap") and (fields := _fields_under(node)):
            # A validator of the whole object is written for the names that its class declares.
            declared = {wire_name(name): name for name, _ in fields}
            return _before(partial(_renamed, declared), node)
        if kind in _OBJECTS:
            config = {"ser_json_bytes": "base64", "val_json_bytes": "base64"}
            config |= node.get("config", {}) | _WIRE_CONFIG
            node["config"] = {"extra_fields_behavior": extra, **config}
            if "extra_fields_behavior" not in config:
                node.pop("extra_behavior", None)
            # It would hand the wire's names to the class's own validator, which lacks them.
            node.pop("custom_init", None)
        return node

    return _walk(schema, rewrite)


def accepting_php_arrays(schema: Any) -> Any:
    """PHP has one array type: it writes an empty map or object as `[]`, and {0: a} as `[a]`."""

    def rewrite(node: Node) -> Any:
        if node["type"] == "dict" and node.get("keys_schema", {}).get("type") == "int":
            return _before(_list_as_map, node)
        return _before(_empty_list_as_map, node) if node["type"] in ("dict", *_OBJECTS) else node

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
        if node["type"] in _CLASSES:
            node["revalidate_instances"] = "always"
            node.pop("post_init", None)
            node.pop("custom_init", None)
            return _before(partial(_without_more_fields, node["cls"]), node)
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


def _fields_under(node: Node) -> list[tuple[str, Node]]:
    inner = node["schema"]
    return _fields(inner) or (_fields(inner["schema"]) if inner["type"] in _CLASSES else [])


def _name_fields(fields: list[tuple[str, Node]], wire_name: Callable[[str], str]) -> None:
    taken: dict[str, str] = {}
    for name, field in fields:
        written = field.setdefault("serialization_alias", wire_name(name))
        if taken.setdefault(written, name) != name:
            raise TypeError(f"{taken[written]} and {name} are both written '{written}'. Rename one")
        given = field.get("validation_alias", written)
        field["validation_alias"] = written if given == written else [*_as_paths(given), [written]]
        if field["schema"]["type"] == "default" and field.get("init") is False:
            # Or a generated id would be generated anew on the other side.
            field["init"] = True


def _as_paths(alias: Any) -> list[list[Any]]:
    if isinstance(alias, str):
        return [[alias]]
    return list(alias) if isinstance(alias[0], list) else [alias]


def _before(function: Callable[[Any], Any], node: Node) -> Any:
    ref = node.pop("ref", None)
    return core_schema.no_info_before_validator_function(function, node, ref=ref)


def _renamed(names: dict[str, str], value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {names.get(key, key): item for key, item in value.items()}


def _without_more_fields(declared: type, value: Any) -> Any:
    actual = type(value)
    if actual is declared or not isinstance(value, declared):
        return value
    if lost := ", ".join(sorted(_field_names(actual) - _field_names(declared))):
        raise ValueError(
            f"{lost} would be lost. Annotate it {declared.__name__} | {actual.__name__}"
        )
    return value


def _field_names(kind: Any) -> set[str]:
    return set(
        getattr(kind, "__pydantic_fields__", None) or getattr(kind, "__dataclass_fields__", ())
    )


def _empty_list_as_map(value: Any) -> Any:
    return {} if value == [] else value


def _list_as_map(value: Any) -> Any:
    return dict(enumerate(value)) if isinstance(value, list) else value
