"""Builds a dataclass or model from JSON, as we or other producers spell it.

Nearly every payload is read in one pass that runs no Python code of ours. The others take a slower
one, which knows PHP's arrays and keeps all the digits of numbers.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, to_json

from bridge.forking import cached_property
from bridge.serializer import numbers
from bridge.serializer.nodes import (
    ANY,
    CLASSES,
    COLLECTIONS,
    OBJECTS,
    Node,
    Rewrite,
    allows_extra_fields,
    before,
    choices_of,
    fields_of,
    fields_under,
    label_of,
    nodes_in,
    rewritten,
    validator_of,
    with_extras,
)
from bridge.serializer.schemas import WireName, as_paths, flags_by_getter_name, for_wire

_UNKNOWN_FIELD = ("unexpected_keyword_argument", "extra_forbidden")
_JSON_SCALARS = ("str", "int", "float", "bool")


class FieldReader:
    def __init__(
        self, schema: Node, wire_name: WireName, report_unknown: Callable[[Iterable[str]], bool]
    ) -> None:
        nodes = nodes_in(schema)
        self._may_be_rounded = _rounding_test(nodes)
        self._has_union = any(node["type"] == "union" for node in nodes)
        self._report_unknown = report_unknown
        self._fast = _Validators(schema, wire_name, _fast_schema)
        self._tolerant = _Validators(schema, wire_name, _tolerant_schema)
        # Until this is set, unknown fields are found for free by a validator that forbids them.
        self._has_reported = False

    def read(self, payload: bytes) -> Any:
        if not self._may_be_rounded(payload):
            try:
                return self._read_with(self._fast, payload)
            except ValidationError as error:
                if error.errors()[0]["type"] == "json_invalid":
                    raise
        # The payload goes in as one JSON string, so that pydantic applies its rules for JSON.
        return self._read_with(self._tolerant, to_json(payload))

    def _read_with(self, validators: "_Validators", text: bytes) -> Any:
        # A union must pick the same class before and after an unknown field is reported.
        if self._has_union or not self._has_reported:
            try:
                return validators.picky.validate_json(text)
            except ValidationError as error:
                problems = error.errors(include_url=False, include_input=False)
                unknown = [found["loc"] for found in problems if found["type"] in _UNKNOWN_FIELD]
                if not unknown:
                    raise
            message = validators.lenient.validate_json(text)
            self._has_reported = self._report_unknown(".".join(map(str, path)) for path in unknown)
            return message
        return validators.lenient.validate_json(text)


class _Validators:
    """The picky one forbids unknown fields, and the lenient one ignores them."""

    def __init__(self, schema: Node, wire_name: WireName, adapt: Rewrite) -> None:
        self._for_wire = partial(for_wire, schema, wire_name)
        self._adapt = adapt

    @cached_property
    def picky(self) -> SchemaValidator:
        return validator_of(self._adapt(self._for_wire(extra="forbid")))

    @cached_property
    def lenient(self) -> SchemaValidator:
        return validator_of(self._adapt(self._for_wire(extra="ignore")))


def list_without_gaps(value: Any) -> Any:
    """PHP writes a list as an object once `array_filter` or `unset` has left gaps in its keys."""
    if isinstance(value, dict) and all(str(key).isdecimal() for key in value):
        return list(value.values())
    return value


def _rounding_test(nodes: list[Node]) -> Callable[[bytes], object]:
    """The cheapest search that finds each number which these fields would round."""
    kinds = {node["type"] for node in nodes}
    if "json" in kinds:
        return bool  # Its numbers stand inside a string, so every payload may have some.
    if kinds & {"decimal", "function-plain"}:
        return numbers.may_be_rounded_as_decimal
    if "any" in kinds or any(map(allows_extra_fields, nodes)):
        return numbers.may_be_rounded_as_any
    return numbers.may_be_rounded_as_int


def _fast_schema(schema: Node) -> Any:
    def rewrite(node: Node) -> Node:
        for spelling, (name, field) in flags_by_getter_name(fields_of(node)).items():
            field["validation_alias"] = [*as_paths(field["validation_alias"]), [name], [spelling]]
        return node

    return rewritten(schema, rewrite)


def _tolerant_schema(schema: Node) -> Any:
    return before(_parse, rewritten(schema, _tolerant_node))


def _tolerant_node(node: Node) -> Any:
    kind = node["type"]
    if kind not in _JSON_SCALARS and "fields" not in node and kind != "default":
        # The values are Python's by now, and a strict date would refuse its own string.
        node["strict"] = False
    if kind == "any":
        return before(numbers.with_all_digits, node)
    if kind == "int":
        return before(numbers.as_int_if_whole, node)
    if kind == "json":
        inner = node.get("schema") or before(numbers.with_all_digits, ANY)
        return before(_parse_embedded, {**inner, "ref": node.get("ref")})
    if kind == "union":
        return _tolerant_union(node)
    if kind in COLLECTIONS or "variadic_item_index" in node:
        return before(list_without_gaps, node)
    if kind == "dict":
        has_int_keys = _bare(node.get("keys_schema", ANY))["type"] == "int"
        return before(_list_as_map if has_int_keys else _empty_list_as_map, node)
    if kind in OBJECTS and not node.get("root_model"):
        return _tolerant_object(node)
    return node


def _tolerant_object(node: Node) -> Any:
    node = with_extras(node, before(numbers.with_all_digits, ANY))
    if node["type"] in CLASSES and (flags := flags_by_getter_name(fields_under(node))):
        node = before(partial(_with_flags_renamed, flags), node)
    return before(_empty_list_as_map, node)


def _tolerant_union(node: Node) -> Any:
    choices = choices_of(node)
    kinds = {_bare(choice)["type"] for choice in choices}
    has_arrays_and_maps = "dict" in kinds and not kinds.isdisjoint([*COLLECTIONS, "tuple"])
    # A value is not converted for one choice if another takes it as it is.
    unconverted = {"dict", "tuple", *COLLECTIONS} if has_arrays_and_maps else set()
    if kinds & {"float", "decimal"}:
        unconverted.add("int")
    choices = [_bare(one) if _bare(one)["type"] in unconverted else one for one in choices]
    node["choices"] = [(choice, label_of(choice)) for choice in choices]
    return before(numbers.as_decimal_if_long, node) if "decimal" in kinds else node


def _bare(node: Node) -> Node:
    """The node without the conversion that `_tolerant_node` put before it."""
    ours = (numbers.as_int_if_whole, list_without_gaps, _list_as_map, _empty_list_as_map)
    is_converted = node["type"] == "function-before" and node["function"]["function"] in ours
    return node["schema"] if is_converted else node


def _parse(text: str) -> Any:
    return numbers.parse_fields(text.encode())


def _parse_embedded(text: Any) -> Any:
    if not isinstance(text, str):
        raise ValueError("Input should be a string of JSON")
    return numbers.parse_exactly(text)


def _with_flags_renamed(flags: dict[str, tuple[str, Node]], value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    renamed = dict(value)
    for spelling, (name, field) in flags.items():
        written = field["serialization_alias"]
        if isinstance(value.get(spelling), bool) and name not in value and written not in value:
            renamed[written] = renamed.pop(spelling)
    return renamed


def _empty_list_as_map(value: Any) -> Any:
    """PHP has one array type, so it writes an empty map or object as `[]`."""
    return {} if value == [] else value


def _list_as_map(value: Any) -> Any:
    """PHP writes the map {0: a} as `[a]`."""
    return dict(enumerate(value)) if isinstance(value, list) else value
