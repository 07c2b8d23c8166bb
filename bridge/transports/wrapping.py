"""Fits any bytes and headers into brokers that store text, in Symfony's layout."""

import json
from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Any

import pydantic_core

from bridge.headers import Headers

BODY_ENCODING = "X-Bridge-Body-Encoding"
#: Keeps stored headers that are not a JSON object.
RAW_HEADERS = "X-Bridge-Raw-Headers"


def to_json(data: object) -> bytes:
    """ASCII. AMQP headers can hold dates and bytes, and a parked copy may land on any broker."""
    try:
        return pydantic_core.to_json(data, ensure_ascii=True, fallback=str)
    except ValueError:
        # Slower, but it also writes the half surrogate pairs and raw bytes of a foreign header.
        return json.dumps(data, separators=(",", ":"), default=str, skipkeys=True).encode()


def parse_json(data: bytes) -> Any:
    try:
        return pydantic_core.from_json(data)
    except ValueError:
        # Slower, but it also reads the half surrogate pairs that a foreign header may hold.
        return json.loads(data.decode())


def read_headers(text: bytes) -> Headers:
    try:
        headers = parse_json(text)
    except (ValueError, RecursionError):
        headers = None
    if isinstance(headers, dict):
        return headers
    return {} if headers == [] else {RAW_HEADERS: text.decode(errors="backslashreplace")}


def as_text(body: bytes, headers: Headers, encoding: str = "utf-8") -> tuple[str, Headers]:
    """The body as text that any database takes: itself where possible, and else in base64."""
    if b"\0" not in body:
        try:
            return body.decode(encoding), headers
        except UnicodeDecodeError:
            pass
    return b64encode(body).decode(), {**headers, BODY_ENCODING: "base64"}


def as_bytes(body: bytes, headers: Headers) -> bytes:
    """Undo `as_text`, and take its mark out of the headers."""
    if headers.pop(BODY_ENCODING, None):
        with suppress(ValueError):
            return b64decode(body, validate=True)
    return body


def wrap(body: bytes, headers: Headers, **extra: object) -> bytes:
    text, headers = as_text(body, headers)
    return to_json({"body": text, "headers": headers, **extra})


def unwrap(data: bytes) -> tuple[bytes, Headers]:
    """What `wrap` or PHP wrote. Anything else is all body, so that it can be parked whole."""
    try:
        wrapper = parse_json(data)
        body = wrapper["body"].encode("utf-8", "surrogatepass")
        headers = dict(wrapper.get("headers") or ())
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return data, {}
    return as_bytes(body, headers), headers
