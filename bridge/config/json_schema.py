"""The JSON Schema of messenger.yaml, made from the models that read it."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from bridge.config.schema import Config
from bridge.config.tree import Import
from bridge.importer.settings import ImporterConfig
from bridge.publish.settings import PublishConfig
from bridge.transports.options import BUILT_IN
from bridge.validation import Section

Schema = dict[str, Any]

_PLACEHOLDER = {"type": "string", "pattern": "%.+%"}
_WITH_A_UNIT = {"type": "string", "pattern": r"^\d"}


class _AsPeopleWriteIt(GenerateJsonSchema):
    """The models describe what they hold after reading. A file may say it in more ways."""

    def model_schema(self, schema: Any) -> Any:
        described, model = super().model_schema(schema), schema["cls"]
        described.pop("description", None)
        if model.expand.__func__ is not Section.expand.__func__:  # type: ignore[attr-defined]
            described["type"] = ["object", "string", "boolean", "number", "array"]
        return described

    def model_field_schema(self, schema: Any) -> Any:
        return _or_left_open(super().model_field_schema(schema))

    def dict_schema(self, schema: Any) -> Any:
        described = super().dict_schema(schema)
        patterns = described.pop("patternProperties", {})
        members = next(iter(patterns.values()), described.get("additionalProperties"))
        described.pop("propertyNames", None)
        return described | {"additionalProperties": _or_left_open(members)}

    def list_schema(self, schema: Any) -> Any:
        described = super().list_schema(schema)
        return {"anyOf": [described, described["items"]]}

    def str_schema(self, schema: Any) -> Any:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def function_before_schema(self, schema: Any) -> Any:
        described = super().function_before_schema(schema)
        if described.get("type") in ("number", "integer"):
            return {"anyOf": [described, _WITH_A_UNIT]}
        has_named_members = "additionalProperties" in described and "properties" not in described
        if described.get("type") == "object" and has_named_members:
            described["type"] = ["object", "array", "string", "boolean"]
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> Schema:
    models: list[type[Section]] = [Config, Import, ImporterConfig, PublishConfig, *BUILT_IN]
    _, generated = models_json_schema(
        [(model, "validation") for model in models],
        ref_template="#/definitions/{model}",
        schema_generator=_AsPeopleWriteIt,
    )
    definitions = generated["$defs"]
    # One file serves every broker, and transports from other packages bring options of their own.
    options = [definitions.pop(model.__name__)["properties"] for model in BUILT_IN]
    definitions["TransportConfig"]["properties"]["options"] = _or_left_open(
        {"type": "object", "properties": {k: v for it in options for k, v in it.items()}}
    )
    # A later layer may give only a part of a block, so no key is required.
    for definition in definitions.values():
        definition.pop("required", None)
    messenger = definitions["MessengerConfig"]["properties"]
    messenger["transports"] = _named({"anyOf": [_ref("TransportConfig"), {"type": "string"}]})
    messenger["publish"] = _or_left_open(_ref("PublishConfig"))
    messenger["importers"] = _named(_ref("ImporterConfig"))
    top = definitions.pop("Config")
    framework = {name: top["properties"][name] for name in ("messenger", "rate_limiter")}
    top["properties"] |= {
        "framework": _or_left_open({"properties": framework, "additionalProperties": False}),
        "imports": {"anyOf": [{"type": "array", "items": _ref("Import")}, {"type": "string"}]},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **top,
        "title": "messenger.yaml",
        "patternProperties": {"^when@": _or_left_open({"$ref": "#"})},
        "definitions": definitions,
    }


def _or_left_open(described: Any) -> Any:
    """Any value may be left empty, or come from a parameter."""
    if not isinstance(described, dict):
        return True
    default = {"default": described.pop("default")} if "default" in described else {}
    return {"anyOf": [described, {"type": "null"}, _PLACEHOLDER], **default} if described else {}


def _named(member: Schema) -> Any:
    return _or_left_open({"type": "object", "additionalProperties": _or_left_open(member)})


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}
