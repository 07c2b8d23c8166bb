"""The two wire formats: Symfony's own JSON, and that of the PHP bridge bundle."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, Protocol

from pydantic_core import from_json, to_json

from bridge import headers as names
from bridge.envelope import Envelope
from bridge.errors import UndecodableMessage, UnknownMessage
from bridge.headers import Headers
from bridge.messages import NamedMessage
from bridge.serializer.catalog import MessageCatalog
from bridge.serializer.codec import Codec
from bridge.serializer.comparing import is_same_class
from bridge.serializer.pydantic_codec import PydanticCodec
from bridge.serializer.schemas import camel_case
from bridge.stamps import BusNameStamp
from bridge.text import printable, shorten

SYMFONY_FORMAT = "messenger.transport.symfony_serializer"
BRIDGE_FORMAT = "messenger.bridge.serializer"
IMPLICIT_BUS = "messenger.bus.default"

# PHP's serialize(), as it is and in the base64 that Symfony uses when it is not UTF-8.
_NATIVE_PHP = (b'O:36:\\"Symfony', b'O:36:"Symfony', b"TzozNjpcIlN5bWZvbn")
# AMQP's property, HTTP's header, and the header of kombu and Celery.
_ENCODING_HEADERS = ("x-amqp-content-encoding", "content-encoding", "compression")
_GZIP_START = b"\x1f\x8b"


class Serializer(Protocol):
    def encode(self, envelope: Envelope) -> tuple[bytes, Headers]:
        """The body and headers. Raises `InvalidMessage` for what could not be read back."""

    def decode(self, body: bytes, headers: Mapping[str, Any]) -> Envelope:
        """Raises `UndecodableMessage`, and the worker then parks the bytes."""


class _JsonSerializer(ABC):
    def __init__(self, catalog: MessageCatalog, field_names: str = "camel_case") -> None:
        self._catalog = catalog
        self._wire_name = camel_case if field_names == "camel_case" else str
        self._codecs: dict[type, Codec] = {}

    def codec(self, message_class: type[NamedMessage]) -> Codec:
        codec = self._codecs.get(message_class)
        if codec is None:
            if message_class.marshmallow_schema is None:
                codec = PydanticCodec(message_class, self._wire_name)
            else:
                from bridge.serializer.marshmallow_codec import MarshmallowCodec

                codec = MarshmallowCodec(message_class, self._wire_name)
            # Whatever its type arguments, a generic model arrives as the class that is mapped.
            mapped = self._catalog.classes.get(codec.name, message_class)
            if mapped is not message_class and is_same_class(mapped, message_class):
                codec.receiver = self.codec(mapped)
            self._codecs[message_class] = codec
        return codec

    def decode(self, body: bytes, headers: Mapping[str, Any]) -> Envelope:
        if body.startswith(_NATIVE_PHP):
            raise UndecodableMessage(
                "The message is in PHP's native serialize() format. In the Symfony application, "
                f"set `serializer: {SYMFONY_FORMAT}` on the transport that sends it."
            )
        try:
            name, payload = self._split(body, headers)
            message = self.codec(self._catalog.find(name)).load(payload)
        except UndecodableMessage as error:
            encoding = _encoding_of(body, headers)
            if encoding is None or isinstance(error, UnknownMessage):
                raise
            raise UndecodableMessage(
                f"The body is encoded as {encoding}, and only plain JSON in UTF-8 is read. Have "
                "its sender send that, or give this transport a serializer that decodes it."
            ) from error
        bus_header = headers.get(names.BUS_NAME_STAMP)
        return Envelope(message, _bus_stamps(bus_header) if isinstance(bus_header, str) else ())

    @abstractmethod
    def _split(self, body: bytes, headers: Mapping[str, Any]) -> tuple[str, bytes | str]:
        """The message's name, and the JSON of its fields."""


class SymfonySerializer(_JsonSerializer):
    """The body holds the fields, and the `type` header names the class."""

    def encode(self, envelope: Envelope) -> tuple[bytes, Headers]:
        message = envelope.message
        codec = self.codec(type(message))
        headers = {
            names.TYPE: codec.php_class or codec.name,
            names.CONTENT_TYPE: "application/json",
        }
        bus = envelope.last(BusNameStamp)
        # PHP never handles a message that names a bus it lacks, and nobody chose this name.
        if bus and bus.bus_name != IMPLICIT_BUS:
            headers[names.BUS_NAME_STAMP] = _bus_header(bus.bus_name)
        return codec.dump(message), headers

    def _split(self, body: bytes, headers: Mapping[str, Any]) -> tuple[str, bytes | str]:
        name = headers.get(names.TYPE)
        if not isinstance(name, str):
            raise UndecodableMessage(
                "The message has no 'type' header. If its sender uses the bridge format, set "
                f"`serializer: {BRIDGE_FORMAT}` on this transport."
            )
        return name, body


class BridgeSerializer(_JsonSerializer):
    """The body is `{"type": name, "payload": the fields' JSON as a string}`."""

    def encode(self, envelope: Envelope) -> tuple[bytes, Headers]:
        codec = self.codec(type(envelope.message))
        body = to_json({"type": codec.name, "payload": codec.dump(envelope.message)})
        return body, {names.CONTENT_TYPE: "application/json"}

    def _split(self, body: bytes, headers: Mapping[str, Any]) -> tuple[str, bytes | str]:
        if parts := _unwrap(body):
            return parts
        raise UndecodableMessage(
            'The body is not JSON of the form {"type": "...", "payload": "..."}. If its sender '
            f"uses Symfony's format, set `serializer: {SYMFONY_FORMAT}` on this transport."
        )


class BusStampEnvelopeSerializer:
    """Wraps a serializer, so that whatever it decodes is handled on one bus."""

    def __init__(self, serializer: Serializer, bus_name: str) -> None:
        self.serializer = serializer
        self.bus_name = bus_name
        self._stamp = BusNameStamp(bus_name)

    def encode(self, envelope: Envelope) -> tuple[bytes, Headers]:
        return self.serializer.encode(envelope)

    def decode(self, body: bytes, headers: Mapping[str, Any]) -> Envelope:
        return self.serializer.decode(body, headers).with_stamps(self._stamp)


def name_on_wire(body: bytes, headers: Mapping[str, Any]) -> str | None:
    """What a message in either format calls itself, for listings that decode nothing."""
    if isinstance(name := headers.get(names.TYPE), str):
        return name
    parts = _unwrap(body)
    return parts[0] if parts else None


def _encoding_of(body: bytes, headers: Mapping[str, Any]) -> str | None:
    """The encoding that explains why a body is no JSON."""
    with suppress(ValueError):
        from_json(body)
        return None
    for header, value in headers.items():
        is_plain = str(value).lower() in ("", "none", "utf-8", "utf8", "identity", "binary")
        if header.lower() in _ENCODING_HEADERS and not is_plain:
            return printable(shorten(str(value), 40))
    return "gzip" if body.startswith(_GZIP_START) else None


def _unwrap(body: bytes) -> tuple[str, str] | None:
    try:
        wrapper = from_json(body, cache_strings="keys")
        name, payload = wrapper["type"], wrapper["payload"]
    except (ValueError, TypeError, KeyError):
        return None
    return (name, payload) if isinstance(name, str) and isinstance(payload, str) else None


@lru_cache(maxsize=64)
def _bus_header(bus_name: str) -> str:
    return names.write_list({"busName": bus_name})


@lru_cache(maxsize=64)
def _bus_stamps(header: str) -> tuple[BusNameStamp, ...]:
    bus_name = names.stamp_field({names.BUS_NAME_STAMP: header}, names.BUS_NAME_STAMP, "busName")
    return (BusNameStamp(bus_name),) if isinstance(bus_name, str) else ()
