"""Recognizes the messages that are sure to arrive as they were sent.

The schema built here accepts only values whose way through JSON is known. It runs in pydantic's
compiled code, and is the whole check for an ordinary message. A message that it rejects may still
be fine, which the codec finds out by reading it back.
"""

from collections.abc import Callable
from datetime import UTC, datetime, time, timedelta
from functools import partial
from typing import Any

from pydantic_core import core_schema

from bridge.serializer.nodes import (
    ANY,
    CLASSES,
    COLLECTIONS,
    Node,
    before,
    choices_of,
    definitions_of,
    fields_of,
    resolved,
    validator_of,
    without_default,
    without_ref,
)

_NEVER: Node = {"type": "is-instance", "cls": type("Never", (), {})}
_JSON_SCALARS = [{"type": kind} for kind in ("none", "bool", "int", "float", "str")]
_UNCHANGED = ("none", "bool", "int", "str", "bytes", "decimal", "uuid", "date", "timedelta")
_KEYS = ("str", "int", "uuid", "date")
#: Settings of a node, a field or a class with which a value is written or read in another way.
_CHANGING_SETTINGS = {
    "serialization",
    "serialization_exclude",
    "serialization_exclude_if",
    "post_init",
    "init_only",
    "strip_whitespace",
    "to_lower",
    "to_upper",
    "str_strip_whitespace",
    "str_to_lower",
    "str_to_upper",
    "ser_json_bytes",
    "ser_json_temporal",
    "ser_json_timedelta",
    "val_json_bytes",
}
_SCALAR_TYPES = frozenset([type(None), bool, int, float, str])
_MINUTE = timedelta(minutes=1)


def plain_test(schema: Node) -> Callable[[Any], bool]:
    """A function that says whether a message of this schema is sure to arrive as it is."""
    builder = _Builder(definitions_of(schema))
    root = schema["schema"] if schema["type"] == "definitions" else schema
    # The codec was chosen by the message's own class, so that class needs no check.
    plain = builder.build_class(root) if root["type"] in CLASSES else builder.build(root)
    shared: Any = [{**builder.build(node), "ref": ref} for ref, node in builder.definitions.items()]
    validator = validator_of({"type": "definitions", "schema": plain, "definitions": shared})
    return partial(validator.isinstance_python, strict=True)


class _Builder:
    def __init__(self, definitions: dict[str, Node]) -> None:
        self.definitions = definitions

    def build(self, node: Node) -> Any:
        node = without_ref(node)
        kind = node["type"]
        if _changes_values(node):
            return _NEVER
        if kind in _UNCHANGED or kind == "definition-ref":
            return node
        if kind == "any":
            return core_schema.no_info_plain_validator_function(_require_json)
        if kind == "float":
            return _exact_float(node)
        if kind in ("datetime", "time"):
            return core_schema.no_info_after_validator_function(_require_whole_minutes, node)
        if kind == "enum":
            return node if _are_alike([member.value for member in node["members"]]) else _NEVER
        if kind == "literal":
            return _exact_literal(node)
        if kind == "default":
            return self.build(node["schema"])
        if kind == "nullable":
            return {**node, "schema": self.build(node["schema"])}
        if kind in CLASSES:
            return before(partial(_require_class, node["cls"]), self.build_class(node))
        if kind in ("union", "tagged-union"):
            return self._build_union(node)
        return self._build_container(node)

    def build_class(self, node: Node) -> Node:
        fields = fields_of(node["schema"])
        config = node.get("config", {})
        # A field with init=False and no default is not in the schema, and so not in the payload.
        has_unsent_field = len(node.get("fields", fields)) != len(fields)
        has_extra_fields = config.get("extra_fields_behavior") == "allow"
        if _changes_values(node) or has_unsent_field or has_extra_fields:
            return _NEVER
        if node.get("root_model"):
            inner = self.build(node["schema"])
        elif node["schema"]["type"] == "dataclass-args":
            plain_fields = [{**self._build_field(field), "init": True} for _, field in fields]
            inner = {**node["schema"], "fields": plain_fields}
        elif node["schema"]["type"] == "model-fields":
            by_name = {name: self._build_field(field) for name, field in fields}
            inner = {**node["schema"], "fields": by_name}
        else:
            return _NEVER
        checked = {"schema": inner, "revalidate_instances": "always", "custom_init": False}
        return without_ref(node) | checked

    def _build_field(self, field: Node) -> Node:
        plain = dict(field)
        alias = plain.pop("validation_alias", None)
        is_read_elsewhere = alias is not None and alias != field.get("serialization_alias")
        is_changed = is_read_elsewhere or _changes_values(field)
        plain["schema"] = _NEVER if is_changed else self.build(field["schema"])
        return plain

    def _build_container(self, node: Node) -> Node:
        kind = node["type"]
        if kind in COLLECTIONS:
            return {**node, "items_schema": self.build(node.get("items_schema", ANY))}
        if kind == "tuple":
            return {**node, "items_schema": [self.build(item) for item in node["items_schema"]]}
        if kind == "dict":
            keys = self._build_key(node.get("keys_schema", ANY))
            values = self.build(node.get("values_schema", ANY))
            return {**node, "keys_schema": keys, "values_schema": values}
        if kind == "typed-dict" and "extras_schema" not in node:
            fields = {name: self._build_field(field) for name, field in node["fields"].items()}
            return {**node, "fields": fields, "extra_behavior": "forbid"}
        return _NEVER

    def _build_key(self, node: Node) -> Any:
        key = resolved(node, self.definitions)
        if key["type"] == "any":
            return core_schema.no_info_plain_validator_function(partial(_require_class, str))
        values = [member.value for member in key.get("members", ())] or key.get("expected", ())
        has_text_values = bool(values) and all(isinstance(value, str) for value in values)
        return self.build(node) if key["type"] in _KEYS or has_text_values else _NEVER

    def _build_union(self, node: Node) -> Node:
        choices = choices_of(node)
        is_tagged = self._have_distinct_tags(choices) and not callable(node.get("discriminator"))
        # Tried from left to right, `int | str` would read "7" as an int.
        picks_best_fit = node["type"] == "union" and node.get("mode") != "left_to_right"
        are_scalars = all(choice in _JSON_SCALARS for choice in choices)
        if is_tagged or (are_scalars and picks_best_fit):
            return {"type": "union", "choices": [self.build(choice) for choice in choices]}
        return _NEVER

    def _have_distinct_tags(self, choices: list[Node]) -> bool:
        """Whether all are classes with a Literal field whose value tells them apart."""
        tags = [self._tags_of(resolved(choice, self.definitions)) for choice in choices]
        for name in tags[0]:
            if all(name in own for own in tags):
                values = [value for own in tags for value in own[name]]
                if len(set(values)) == len(values):
                    return True
        return False

    def _tags_of(self, node: Node) -> dict[tuple[str, str | None], list[Any]]:
        tags = {}
        if node["type"] in CLASSES:
            for name, field in fields_of(node["schema"]):
                tag = without_default(field["schema"])
                if tag["type"] == "literal":
                    tags[name, field.get("serialization_alias")] = tag["expected"]
        return tags


def _changes_values(node: Node) -> bool:
    settings = node | node.get("config", {})
    return any(settings.get(name) for name in _CHANGING_SETTINGS)


def _are_alike(values: list[Any]) -> bool:
    return {type(value) for value in values} in ({str}, {int})


def _exact_float(node: Node) -> Any:
    """Pydantic's strict float also takes a Decimal, and an int that it would round."""
    small_int = core_schema.int_schema(ge=-(2**53), le=2**53)
    exact = core_schema.union_schema([core_schema.is_instance_schema(float), small_int])
    return core_schema.chain_schema([exact, node])


def _exact_literal(node: Node) -> Any:
    """Pydantic's `Literal[1]` also takes True and 1.0."""
    if all(isinstance(value, str) for value in node["expected"]):
        return node
    if _are_alike(node["expected"]):
        return core_schema.chain_schema([core_schema.int_schema(), node])
    return _NEVER


def _require_class(expected: type, value: Any) -> Any:
    if type(value) is not expected:
        raise ValueError("it is of another class")
    return value


def _require_whole_minutes(value: datetime | time) -> datetime | time:
    """JSON's offsets have no seconds, and a subclass may count nanoseconds."""
    if type(value) is not datetime and type(value) is not time:
        raise ValueError("it is of a subclass")
    if value.tzinfo is not None and value.tzinfo is not UTC:
        offset = value.utcoffset()
        if offset is None or offset % _MINUTE:
            raise ValueError("its offset cannot be written")
    return value


def _require_json(value: Any) -> Any:
    kind = type(value)
    if kind in _SCALAR_TYPES:
        return value
    if kind is dict and set(map(type, value)) <= {str}:
        members = value.values()
    elif kind is list:
        members = value
    else:
        raise ValueError("JSON has no such type")
    if not _SCALAR_TYPES.issuperset(map(type, members)):
        for member in members:
            _require_json(member)
    return value
