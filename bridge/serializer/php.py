"""Refuses what a Symfony worker would delete unread."""

import re
from typing import Any

from pydantic_core import from_json

from bridge import headers as names
from bridge.errors import InvalidMessage
from bridge.headers import Headers
from bridge.serializer.catalog import php_class_of
from bridge.text import shorten

_LONG_NUMBER = re.compile(rb"\d{19}")


def require_readable_by_php(message: Any, body: bytes, headers: Headers) -> None:
    names_its_class = names.TYPE in headers
    if names_its_class and not php_class_of(type(message)):
        raise InvalidMessage(
            f"{message.message_name} has no php_class, so Symfony would delete it unread. "
            f'Add php_class = r"App\\Message\\{type(message).__name__}" to the class.'
        )
    if _LONG_NUMBER.search(body):
        fields = from_json(body)
        if not names_its_class and isinstance(fields.get("payload"), str):
            fields = from_json(fields["payload"])
        if (number := _past_64_bits(fields)) is not None:
            raise InvalidMessage(
                f"{message.message_name} holds the integer {shorten(str(number), 40)}, which "
                "PHP cannot read, so Symfony would delete the message. Send it as a string."
            )


def _past_64_bits(value: Any) -> int | None:
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(_past_64_bits, members)), None)
    return value if isinstance(value, int) and not -(2**63) <= value < 2**63 else None
