"""Values that between them take every branch of a JSON Schema, one branch at a time."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

Schema = Mapping[str, Any]

_MAX_SAMPLES = 2000
_TEXTS = ("text", "A", "AB", "ABC", "ab", "1", "12345", "AB-12345", "a@example.com")
_FORMATS: dict[str, list[str]] = {
    "date": ["2027-01-04"],
    "date-time": ["2027-01-04T10:30:00Z", "2027-01-04T10:30:00"],
    "time": ["10:30:00"],
    "duration": ["PT1H"],
    "decimal": ["1", "1.5"],
    "email": ["a@example.com"],
    "uri": ["https://example.com/"],
    "ipv4": ["192.0.2.1"],
    "ipv6": ["2001:db8::1"],
    "base64url": ["_w=="],
    **dict.fromkeys(["uuid", "uuid4"], ["6f1c2a52-3b5e-4c6e-9a71-0d5b7a8e9f10"]),  # noqa: RUF024
}
_OTHERS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def samples_of(schema: Schema) -> list[Any]:
    """The first is a plain one. Each of the others differs from it in one place."""
    return list(islice(_values(schema, schema.get("$defs", {}), ()), _MAX_SAMPLES))


def has_unmet_pattern(schema: Any) -> bool:
    """Whether some text in it has a pattern for which there is no sample."""
    if isinstance(schema, list):
        return any(map(has_unmet_pattern, schema))
    if not isinstance(schema, Mapping) or isinstance(schema.get("examples"), list):
        return False
    if isinstance(schema.get("pattern"), str):
        return not _scalars(schema)
    return any(map(has_unmet_pattern, schema.values()))


def _values(schema: Any, definitions: Schema, within: tuple[str, ...]) -> Iterator[Any]:
    if not isinstance(schema, Mapping):
        schema = {}
    yield from schema.get("examples", ())
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if within.count(name) < 2:
            yield from _values(definitions[name], definitions, (*within, name))
    elif "const" in schema or "enum" in schema:
        yield from schema["enum"] if "enum" in schema else [schema["const"]]
    elif branches := schema.get("anyOf") or schema.get("oneOf"):
        for branch in branches:
            yield from _values(branch, definitions, within)
    elif schema.get("type") == "object":
        yield from _objects(schema, definitions, within)
    elif schema.get("type") == "array":
        yield from _arrays(schema, definitions, within)
    else:
        yield from _scalars(schema)


def _objects(schema: Schema, definitions: Schema, within: tuple[str, ...]) -> Iterator[Any]:
    if "properties" not in schema:
        members = list(_values(schema.get("additionalProperties"), definitions, within))
        keys = [*_values(schema.get("propertyNames", {"enum": []}), definitions, within)]
        # Keys that the class refuses are dropped with their sample.
        yield {}
        yield from ({str(key): it} for key in keys or ("key", "1") for it in members)
        return
    choices = {
        name: list(islice(_values(member, definitions, within), _MAX_SAMPLES))
        for name, member in schema["properties"].items()
    }
    if all(choices[name] for name in schema.get("required", ())):
        yield from _one_at_a_time({name: values for name, values in choices.items() if values})


def _arrays(schema: Schema, definitions: Schema, within: tuple[str, ...]) -> Iterator[Any]:
    if "prefixItems" in schema:
        members = (list(_values(it, definitions, within)) for it in schema["prefixItems"])
        yield from ([*it.values()] for it in _one_at_a_time(dict(enumerate(members))))
        return
    for item in _values(schema.get("items"), definitions, within):
        yield [item] * max(schema.get("minItems", 1), 1)
    yield []


def _one_at_a_time(choices: Mapping[Any, list[Any]]) -> Iterator[dict[Any, Any]]:
    if all(choices.values()):
        plain = {name: values[0] for name, values in choices.items()}
        yield plain
        yield from (plain | {name: it} for name, values in choices.items() for it in values[1:])


def _scalars(schema: Schema) -> list[Any]:
    kind = schema.get("type")
    if kind in ("integer", "number"):
        low = schema.get("minimum", schema.get("exclusiveMinimum", -1) + 1)
        high = schema.get("maximum", schema.get("exclusiveMaximum", low + 1000) - 1)
        plain = min(max(1, low), high)
        return [plain, high, low, *([plain + 0.5, plain - 0.5] if kind == "number" else ())]
    if kind == "string":
        if schema.get("format") in _FORMATS:
            return _FORMATS[schema["format"]]
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength")
        fitted = (text.ljust(shortest, text[-1])[:longest] for text in _TEXTS)
        texts = [text for text in fitted if _matches(schema.get("pattern", ""), text)][:1]
        return texts if "pattern" in schema else [*texts, "x" * min(longest or 300, 100_000)]
    return _OTHERS.get(str(kind), ["text", 1.5, None])


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(re.search(pattern, text))
    except re.error:  # pydantic's own engine knows more. It judges the sample later.
        return True
