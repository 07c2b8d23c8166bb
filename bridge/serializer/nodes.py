"""Helpers for reading and rewriting pydantic's core schemas, which are trees of dicts."""

from collections.abc import Callable
from typing import Any

from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

Node = dict[str, Any]
Rewrite = Callable[[Node], Any]

CLASSES = ("dataclass", "model")
OBJECTS = (*CLASSES, "typed-dict")
#: Their items have one schema, and may be any number.
COLLECTIONS = ("list", "set", "frozenset", "deque")
ANY: Node = {"type": "any"}
BYTES_AS_BASE64: Any = {"ser_json_bytes": "base64", "val_json_bytes": "base64"}

_USER_DATA = ("default", "metadata", "expected", "members", "config", "custom_error_context")


def validator_of(schema: Any) -> SchemaValidator:
    # A model's prebuilt validator would be used in place of our rewritten schema.
    return SchemaValidator(schema, BYTES_AS_BASE64, _use_prebuilt=False)


def writer_of(schema: Any) -> Callable[[Any], bytes]:
    config = BYTES_AS_BASE64 | {"ser_json_inf_nan": "constants"}
    to_json = SchemaSerializer(schema, config, _use_prebuilt=False).to_json

    def write(value: Any) -> bytes:
        return to_json(value, by_alias=True, round_trip=True, warnings=False, ensure_ascii=True)

    return write


def rewritten(value: Any, rewrite: Rewrite) -> Any:
    """Copy a schema, rewriting each node after its children."""
    if isinstance(value, list | tuple):
        return type(value)(rewritten(item, rewrite) for item in value)
    if not isinstance(value, dict):
        return value
    if not isinstance(value.get("type"), str):
        return {key: rewritten(item, rewrite) for key, item in value.items()}
    node = {
        key: item if key in _USER_DATA else rewritten(item, rewrite) for key, item in value.items()
    }
    return rewrite(node)


def nodes_in(schema: Any) -> list[Node]:
    """Copies of all the nodes of a schema, children first."""
    found = []

    def note(node: Node) -> Node:
        found.append(node)
        return node

    rewritten(schema, note)
    return found


def definitions_of(schema: Node) -> dict[str, Node]:
    """The nodes that a schema uses in several places, by their `ref`."""
    return {node["ref"]: node for node in schema.get("definitions", ())}


def resolved(node: Node, definitions: dict[str, Node]) -> Node:
    while node["type"] == "definition-ref":
        node = definitions[node["schema_ref"]]
    return node


def without_ref(node: Node) -> Node:
    return {key: value for key, value in node.items() if key != "ref"}


def without_default(node: Node) -> Node:
    return node["schema"] if node["type"] == "default" else node


def choices_of(union: Node) -> list[Node]:
    if union["type"] == "tagged-union":
        # A class with several tags is listed under each.
        return list({id(choice): choice for choice in union["choices"].values()}.values())
    # A tuple is a choice and its label.
    return [choice[0] if isinstance(choice, tuple) else choice for choice in union["choices"]]


def label_of(choice: Node) -> str:
    """What errors call a choice of a union."""
    while choice["type"].startswith("function-") and "schema" in choice:
        choice = choice["schema"]
    if choice["type"] == "definition-ref":
        # A reference reads "module.Class:id".
        return str(choice["schema_ref"].partition(":")[0].rpartition(".")[2])
    return str(choice["cls"].__name__ if "cls" in choice else choice["type"])


def allows_extra_fields(node: Node) -> bool:
    return bool(node.get("config", {}).get("extra_fields_behavior") == "allow")


def is_untyped(node: Node) -> bool:
    """Whether it is `Any`, or pydantic's `JsonValue`."""
    return bool(node.get("json_schema", node)["type"] == "any")


def with_extras(node: Node, extras: Any) -> Node:
    """Gives a schema to the extra fields of an object that allows any."""
    holder = node["schema"] if node["type"] == "model" else node
    if allows_extra_fields(node) and holder["type"] in ("model-fields", "typed-dict"):
        holder.setdefault("extras_schema", extras)
    return node


def fields_of(node: Node) -> list[tuple[str, Node]]:
    """The names and nodes of the fields that this very node lists."""
    if node["type"] == "dataclass-args":
        return [(field["name"], field) for field in node["fields"]]
    if node["type"] == "model-fields":
        return list(node["fields"].items())
    return []


def fields_under(node: Node) -> list[tuple[str, Node]]:
    """The fields of a class, through the validators around them."""
    while "schema" in node and (node["type"] in CLASSES or node["type"].startswith("function-")):
        node = node["schema"]
    return fields_of(node)


def before(function: Callable[[Any], Any], node: Node) -> Any:
    """The node with a function that gets each value first."""
    inner = without_ref(node)
    return core_schema.no_info_before_validator_function(function, inner, ref=node.get("ref"))
