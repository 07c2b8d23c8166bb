"""The codec of dataclasses and pydantic models."""

from collections.abc import Callable
from datetime import date, time, timedelta
from typing import Any

from pydantic.json_schema import JsonSchemaMode
from pydantic_core import core_schema

from bridge.errors import UnsupportedMessage
from bridge.forking import cached_property
from bridge.messages import NamedMessage
from bridge.serializer.class_schema import core_schema_of
from bridge.serializer.codec import Codec
from bridge.serializer.comparing import Difference
from bridge.serializer.declared import as_declared
from bridge.serializer.nodes import (
    ANY,
    Node,
    fields_of,
    is_untyped,
    nodes_in,
    rewritten,
    with_extras,
    without_default,
    writer_of,
)
from bridge.serializer.numbers import unmarked, with_long_decimals_marked
from bridge.serializer.plain import plain_test
from bridge.serializer.reading import FieldReader
from bridge.serializer.schemas import JsonSchemaWriter, WireName, for_wire

_MARKING = core_schema.plain_serializer_function_ser_schema(with_long_decimals_marked)
#: The settings of a model that change how values of these types are written.
_FORMAT_SETTINGS = {
    "ser_json_bytes": (bytes,),
    "ser_json_timedelta": (timedelta,),
    "ser_json_temporal": (date, time, timedelta),
}


class PydanticCodec(Codec):
    def __init__(self, message_class: type[NamedMessage], wire_name: WireName) -> None:
        super().__init__(message_class, wire_name)
        self._schema = core_schema_of(message_class)
        try:
            self.wire_schema: Node = for_wire(self._schema, wire_name, extra="ignore")
        except TypeError as error:
            raise UnsupportedMessage(f"{self.name} cannot be sent: {error}.") from None

    # A process that only sends a class, or only receives it, builds just the parts for that.

    @cached_property
    def _plain_test(self) -> Callable[[Any], bool]:
        return plain_test(self._schema)

    @cached_property
    def _checker(self) -> Callable[[Any], Any]:
        return as_declared(self._schema)

    @cached_property
    def _writer(self) -> Callable[[Any], bytes]:
        return writer_of(self.wire_schema)

    @cached_property
    def _marking_writer(self) -> Callable[[Any], bytes]:
        return writer_of(rewritten(self.wire_schema, _marking_long_decimals))

    @cached_property
    def _reader(self) -> FieldReader:
        return FieldReader(self._schema, self._wire_name, self._report_unknown)

    def json_schema(self, mode: JsonSchemaMode, ref_template: str = "#/$defs/{model}") -> Any:
        return JsonSchemaWriter(ref_template=ref_template).generate(self.wire_schema, mode)

    def _is_plain(self, message: NamedMessage) -> bool:
        return self._plain_test(message)

    def _as_declared(self, message: NamedMessage) -> Any:
        return self._checker(message)

    def _advice(self, found: Difference) -> str:
        nodes = nodes_in(self._schema)
        on_path = [field for node in nodes for name, field in fields_of(node) if name in found.path]
        for field in on_path:
            if field.get("serialization_exclude") or field.get("serialization_exclude_if"):
                return "Every field must be sent, so remove `exclude` from its Field"
        for setting, kinds in _FORMAT_SETTINGS.items():
            is_set = any(setting in node.get("config", {}) for node in nodes)
            if is_set and isinstance(found.sent, kinds):
                return f"Remove {setting} from the model_config"
        if on_path and _has_own_serializer(on_path[-1]):
            return f"Its serializer must write all of the value. {found.advice()}"
        return found.advice()

    def _field_names(self) -> list[str]:
        return [name for node in nodes_in(self._schema) for name, _ in fields_of(node)]

    def _write(self, message: NamedMessage) -> bytes:
        return unmarked(self._marking_writer(message))

    def _write_plain(self, message: NamedMessage) -> bytes:
        return self._writer(message)

    def read(self, payload: bytes) -> Any:
        return self._reader.read(payload)


def _marking_long_decimals(node: Node) -> Node:
    """Under `Any`, a number that no float holds was read as a Decimal, and is sent as a number."""
    if is_untyped(node) and "function" not in node.get("serialization", {}):
        return {**node, "serialization": _MARKING}
    if node.get("serialization", {}).get("serialization") is _MARKING:
        # `SerializeAsAny` has a serializer that looks like the node of `Any`.
        return {**node, "serialization": ANY}
    return with_extras(node, {**ANY, "serialization": _MARKING})


def _has_own_serializer(field: Node) -> bool:
    serializer = without_default(field["schema"]).get("serialization", {}).get("function")
    is_pydantics = str(getattr(serializer, "__module__", "")).startswith("pydantic")
    return serializer is not None and not is_pydantics
