"""Finds, ahead of any dispatch, why messages of a class might not arrive as they were sent.

It tries sample values, so each problem comes with a value that dispatch would refuse.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from bridge.errors import InvalidMessage, UnsupportedMessage
from bridge.serializer.catalog import MessageCatalog
from bridge.serializer.class_schema import core_schema_of
from bridge.serializer.codec import UNREADABLE_ADVICE, Codec
from bridge.serializer.comparing import difference, field_names, fields_in, shown
from bridge.serializer.formats import SymfonySerializer
from bridge.serializer.nodes import (
    ANY,
    OBJECTS,
    Node,
    choices_of,
    definitions_of,
    fields_under,
    nodes_in,
    resolved,
    validator_of,
    without_ref,
    writer_of,
)
from bridge.serializer.pydantic_codec import PydanticCodec
from bridge.serializer.samples import samples_of
from bridge.serializer.schemas import JsonSchemaWriter

_MAX_SAMPLES = 200


def problems_of(message_class: type) -> list[str]:
    """A sentence with the fix for each part of the class that can be refused at dispatch."""
    try:
        codec = SymfonySerializer(MessageCatalog()).codec(message_class)
    except UnsupportedMessage:
        return []  # It cannot be sent at all, which is an error wherever it is routed.
    if isinstance(codec, PydanticCodec):
        reasons = list(dict.fromkeys(_FieldTrials(codec.wire_schema).failures()))
    else:
        reasons = list(_fields_without_schema(message_class))
    if not reasons and (refusal := _first_refusal(codec)):
        reasons.append(refusal)
    return [f"{codec.name} can be refused at dispatch: {reason}" for reason in reasons]


def _first_refusal(codec: Codec) -> str | None:
    """Finds the hooks that change a value again, and the fields that are not sent."""
    samples = samples_of(codec.json_schema("validation"))[:_MAX_SAMPLES]
    payloads = [to_json(sample) for sample in samples]
    # If no payload of today's shape gets through the upgrade, dispatch will say why.
    messages = _accepted(codec.load, payloads) or _accepted(codec.read, payloads)
    if not isinstance(codec, PydanticCodec):
        messages += _as_annotated(codec.message_class, messages)
    for message in messages:
        try:
            codec.dump(message)
        except InvalidMessage as error:
            return str(error.__cause__)
    return None


def _as_annotated(message_class: type, loaded: list[Any]) -> list[Any]:
    """What a marshmallow schema loaded, in the types that the class's annotations ask for."""
    try:
        validator = validator_of(core_schema_of(message_class))
    except UnsupportedMessage:
        return []
    variants = [fields_in(message) for message in loaded]
    if variants:
        variants += _with_one_none(variants[0])
    return _accepted(validator.validate_python, variants)


def _with_one_none(value: Any) -> Iterator[Any]:
    """Copies of a value, each with None in another place."""
    if field_names(value):
        value = fields_in(value)
    if isinstance(value, dict):
        for name, member in value.items():
            for variant in [None, *_with_one_none(member)]:
                yield value | {name: variant}
    elif isinstance(value, list) and value:
        for variant in [None, *_with_one_none(value[0])]:
            yield [variant, *value[1:]]


def _fields_without_schema(message_class: Any) -> Iterator[str]:
    schema = message_class.marshmallow_schema
    schema = schema() if isinstance(schema, type) else schema
    carried = {
        field.attribute or name
        for name, field in schema.fields.items()
        if not field.load_only and not field.dump_only
    }
    for name in field_names(message_class):
        if name not in carried:
            yield f"{name} would be lost. Let its marshmallow_schema dump and load it."


class _FieldTrials:
    """Sends the values of unions, enums and keys through JSON, each apart from its message."""

    def __init__(self, schema: Node) -> None:
        self._schema = schema
        self._definitions = definitions_of(schema)

    def failures(self) -> Iterator[str]:
        for owner in nodes_in(self._schema):
            if owner["type"] in OBJECTS:
                is_typed_dict = owner["type"] == "typed-dict"
                fields = owner["fields"].items() if is_typed_dict else fields_under(owner)
                for name, field in fields:
                    if failure := self._first_failure(field["schema"]):
                        yield f"in {owner['cls'].__name__}.{name}, {failure}."

    def _first_failure(self, field_type: Node) -> str | None:
        for node in self._parts_of(field_type):
            if node["type"] == "generator":
                return "an Iterable would arrive as an iterator. Annotate it as a list"
            if node["type"] == "json-or-python" and node["json_schema"]["type"] == "list":
                return "a tuple would arrive as a list. Annotate it as a list or as a tuple"
            if node["type"] == "dict":
                node = {**node, "values_schema": ANY}
            values = self._doubtful_values(node)
            if values and (failure := self._try(node, values)):
                return failure
        return None

    def _parts_of(self, field_type: Node) -> Iterator[Node]:
        """The nodes of an annotation. The fields of the classes in it have their own turn."""
        seen = set()
        pending = [field_type]
        while pending:
            node = pending.pop()
            if node["type"] == "definition-ref":
                if node["schema_ref"] not in seen:
                    seen.add(node["schema_ref"])
                    pending.append(resolved(node, self._definitions))
            elif _is_converted_literal(node):
                yield node
            elif node["type"] not in OBJECTS:
                yield node
                pending += _children_of(node)

    def _doubtful_values(self, node: Node) -> list[Any]:
        if node["type"] == "enum":
            return list(node["members"])
        if _is_converted_literal(node):
            return list(node["schema"]["expected"])
        if node["type"] == "literal":
            return list(node["expected"])
        if node["type"] == "union":
            return self._values_of(choices_of(node))
        if node["type"] == "dict" and node.get("keys_schema", ANY)["type"] != "any":
            keys = self._values_of([node["keys_schema"]])
            return [{key: None} for key in keys if isinstance(key, Hashable)]
        return []

    def _values_of(self, choices: list[Node]) -> list[Any]:
        """Each choice reads what all of them write, which gives the values that look alike."""
        schemas = [self._alone(choice) for choice in choices]
        texts = []
        for schema in schemas:
            samples = samples_of(JsonSchemaWriter().generate(schema))[:_MAX_SAMPLES]
            write = writer_of(schema)
            for value in _readable(schema, map(to_json, samples)):
                with suppress(ValueError, TypeError):
                    texts.append(write(value))
        return [value for schema in schemas for value in _readable(schema, texts)]

    def _try(self, node: Node, values: list[Any]) -> str | None:
        schema = self._alone(node)
        write, validator = writer_of(schema), validator_of(schema)
        for value in values:
            try:
                received = validator.validate_json(write(value))
            except Exception:
                return f"{shown(value)} could not be read back. {UNREADABLE_ADVICE}"
            if found := difference(value, received):
                return f"{found.change()}. {found.advice()}"
        return None

    def _alone(self, node: Node) -> Any:
        shared = list(self._definitions.values())
        return {"type": "definitions", "schema": without_ref(node), "definitions": shared}


def _readable(schema: Node, texts: Iterable[bytes]) -> list[Any]:
    """The values of those texts that the schema accepts."""
    return _accepted(validator_of(schema).validate_json, texts)


def _accepted(build: Callable[[Any], Any], samples: Iterable[Any]) -> list[Any]:
    values = []
    for sample in samples:
        with suppress(Exception):  # Validators are users' code, and raise anything.
            values.append(build(sample))
    return values


def _is_converted_literal(node: Node) -> bool:
    """A `Literal` of enum members can be read only with the function before it."""
    return bool(node["type"] == "function-before" and node["schema"]["type"] == "literal")


def _children_of(node: Node) -> list[Node]:
    if node["type"] in ("union", "tagged-union"):
        return choices_of(node)
    children = []
    for key in ("schema", "json_schema", "items_schema", "keys_schema", "values_schema"):
        child = node.get(key, [])
        children += child if isinstance(child, list) else [child]
    return children
