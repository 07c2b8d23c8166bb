"""Rewrites pydantic's core schema of a message class for the wire.

A nested model keeps its own configuration, so settings on the outer class would not reach it.
Rewriting the schema reaches every level, and leaves the user's classes as they are.
"""

import re
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from bridge.serializer.nodes import (
    BYTES_AS_BASE64,
    OBJECTS,
    Node,
    before,
    definitions_of,
    fields_of,
    fields_under,
    resolved,
    rewritten,
    without_default,
)

WireName = Callable[[str], str]

_INNER_UNDERSCORE = re.compile(r"(?<=[^_])_([^_])")
_GETTER = re.compile(r"(?:is|has|can)(?:_|(?=[A-Z]))(\w)(\w*)")
_WIRE_CONFIG = {
    "allow_inf_nan": False,
    # Written as NaN, and not as null, so that one under `Any` is noticed and refused.
    "ser_json_inf_nan": "constants",
    "validate_by_alias": True,
    "validate_by_name": True,
}


class JsonSchemaWriter(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Any:
        return {}


def camel_case(name: str) -> str:
    return _INNER_UNDERSCORE.sub(lambda match: match[1].upper(), name)


def for_wire(schema: Node, wire_name: WireName, *, extra: str) -> Any:
    """The schema that reads and writes JSON. `extra` says what to do with unknown fields."""
    definitions = definitions_of(schema)

    def rewrite(node: Node) -> Any:
        kind = node["type"]
        if kind == "is-instance" and hasattr(node["cls"], "get_secret_value"):
            raise TypeError(f"a {node['cls'].__name__} would be sent as asterisks. Use str")
        _name_fields(fields_of(node), wire_name)
        if kind == "literal" and (members := _plain_members(node["expected"])):
            return before(partial(_looked_up, members), node)
        if "keys_schema" in node and (keys := _int_keys(node["keys_schema"], definitions)):
            node["keys_schema"] = before(partial(_looked_up, keys), node["keys_schema"])
        if kind == "tagged-union":
            for value, member in _plain_members(node["choices"]).items():
                node["choices"].setdefault(value, node["choices"][member])
        if kind == "tagged-union" and not callable(node["discriminator"]):
            paths = as_paths(node["discriminator"])
            node["discriminator"] = [*paths, [wire_name(paths[0][0])]]
        if kind in ("function-before", "function-wrap") and (fields := fields_under(node)):
            # A validator of the whole object is written for the names that its class declares.
            declared = {wire_name(name): name for name, _ in fields}
            return before(partial(_renamed, declared), node)
        if kind in OBJECTS:
            config = BYTES_AS_BASE64 | node.get("config", {}) | _WIRE_CONFIG
            if "val_json_bytes" not in node.get("config", {}):
                config["val_json_bytes"] = config["ser_json_bytes"]
            node["config"] = {"extra_fields_behavior": extra, **config}
            if "extra_fields_behavior" not in config:
                node.pop("extra_behavior", None)
            # It would hand the wire's names to the class's own validator, which lacks them.
            node.pop("custom_init", None)
        return node

    return rewritten(schema, rewrite)


def getter_name(wire_key: str) -> str | None:
    """Symfony names a property after its getter, so `isGift()` is written as `gift`."""
    match = _GETTER.fullmatch(wire_key)
    return match[1].lower() + match[2] if match else None


def flags_by_getter_name(fields: list[tuple[str, Node]]) -> dict[str, tuple[str, Node]]:
    """The boolean fields that Symfony may spell another way, which no other field goes by."""
    taken = {name for name, _ in fields}
    for _, field in fields:
        taken.update(path[0] for path in as_paths(field["validation_alias"]))
    spellings = [getter_name(field["serialization_alias"]) for _, field in fields]
    flags = {}
    for spelling, (name, field) in zip(spellings, fields, strict=True):
        is_free = spelling not in taken and spellings.count(spelling) == 1
        if spelling and is_free and _is_boolean(field["schema"]):
            flags[spelling] = name, field
    return flags


def as_paths(alias: Any) -> list[list[Any]]:
    if isinstance(alias, str):
        return [[alias]]
    return list(alias) if isinstance(alias[0], list) else [alias]


def _is_boolean(node: Node) -> bool:
    node = without_default(node)
    while node["type"] in ("nullable", "function-before", "function-after"):
        node = node["schema"]
    return bool(node["type"] == "bool")


def _name_fields(fields: list[tuple[str, Node]], wire_name: WireName) -> None:
    taken: dict[str, str] = {}
    for name, field in fields:
        written = field.setdefault("serialization_alias", wire_name(name))
        if taken.setdefault(written, name) != name:
            raise TypeError(f"{taken[written]} and {name} are both written '{written}'. Rename one")
        given = field.get("validation_alias", written)
        field["validation_alias"] = written if given == written else [*as_paths(given), [written]]
        if field["schema"]["type"] == "default" and field.get("init") is False:
            # Or a generated id would be generated anew on the other side.
            field["init"] = True


def _plain_members(values: Iterable[Any]) -> dict[Any, Enum]:
    """The enum members that do not equal their values, which pydantic's `Literal` cannot read."""
    members = [one for one in values if isinstance(one, Enum) and one != one.value]
    return {member.value: member for member in members if type(member.value) in (str, int)}


def _int_keys(node: Node, definitions: dict[str, Node]) -> dict[str, Any]:
    """The integers among the values of an enum or a `Literal`, by their spelling as a key."""
    node = resolved(node, definitions)
    if node["type"] == "function-before":
        node = node["schema"]
    keys = {}
    for allowed in node.get("members") or node.get("expected", ()):
        value = allowed.value if isinstance(allowed, Enum) else allowed
        if type(value) is int:
            keys[str(value)] = allowed
    return keys


def _looked_up(meanings: dict[Any, Any], value: Any) -> Any:
    return meanings.get(value, value) if type(value) in (str, int) else value


def _renamed(names: dict[str, str], value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {names.get(key, key): item for key, item in value.items()}
