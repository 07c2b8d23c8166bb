"""The codec of dataclasses and pydantic models."""

from collections.abc import Callable
from typing import Any

from pydantic.json_schema import JsonSchemaMode

from bridge.errors import UnsupportedMessage
from bridge.forking import cached_property
from bridge.messages import NamedMessage
from bridge.serializer.class_schema import core_schema_of
from bridge.serializer.codec import Codec
from bridge.serializer.declared import as_declared
from bridge.serializer.nodes import Node, writer_of
from bridge.serializer.plain import plain_test
from bridge.serializer.reading import FieldReader
from bridge.serializer.schemas import JsonSchemaWriter, WireName, for_wire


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
    def _reader(self) -> FieldReader:
        return FieldReader(self._schema, self._wire_name, self._report_unknown)

    def json_schema(self, mode: JsonSchemaMode, ref_template: str = "#/$defs/{model}") -> Any:
        return JsonSchemaWriter(ref_template=ref_template).generate(self.wire_schema, mode)

    def _is_plain(self, message: NamedMessage) -> bool:
        return self._plain_test(message)

    def _as_declared(self, message: NamedMessage) -> Any:
        return self._checker(message)

    def _write(self, message: NamedMessage) -> bytes:
        return self._writer(message)

    def _read(self, payload: bytes) -> Any:
        return self._reader.read(payload)
