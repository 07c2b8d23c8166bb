"""Turns the fields of one message class into JSON, and back."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError
from pydantic.json_schema import JsonSchemaMode
from pydantic_core import from_json

from bridge.errors import InvalidMessage, UndecodableMessage
from bridge.forking import cached_property
from bridge.messages import NamedMessage, name_of
from bridge.serializer.catalog import php_class_of
from bridge.serializer.comparing import Difference, difference, shown, shown_with_type
from bridge.serializer.schemas import WireName
from bridge.serializer.upgrades import Upgrade
from bridge.text import describe, printable, shorten

logger = logging.getLogger(__name__)

UNREADABLE_ADVICE = (
    "Keys and the values of enums must be strings or ints, and validators and upgrade must accept "
    "what the class itself writes"
)

# A little under the JSON reader's limits, which are the ones that decide.
_SAFE_NESTING = 190
_SAFE_DIGITS = 4200
# Of every hundredth byte, a number that is too long gives this many digits in a row.
_SAMPLED_LONG_NUMBER = re.compile(rb"\d{%d}" % (_SAFE_DIGITS // 100))
# The PHP bundle's serializer writes the getter of the name as if it were a field.
_BUNDLE_FIELD = "messageName"


class Codec(ABC):
    _unreadable_advice = UNREADABLE_ADVICE

    def __init__(self, message_class: type[NamedMessage], wire_name: WireName) -> None:
        self.message_class = message_class
        self.name = name_of(message_class)
        self.php_class = php_class_of(message_class)
        #: The codec that reads what this one writes. For `Box[int]` it may be that of `Box`.
        self.receiver = self
        self._wire_name = wire_name
        self._upgrade = getattr(message_class, "upgrade", None)
        self._reported_unknown_fields = False

    def dump(self, message: NamedMessage) -> bytes:
        """Raises `InvalidMessage` unless the message would arrive equal, and of the same types."""
        try:
            is_read_as_written = self._upgrade is None and self.receiver is self
            if is_read_as_written and self._is_plain(message):
                return _readable(self._write_plain(message))
            return self._write_and_read_back(message)
        except (ValueError, TypeError, RecursionError) as error:
            reason = explain(error, names_types=True)
            raise InvalidMessage(f"{self.name} cannot be sent: {reason}") from error

    def load(self, payload: bytes | str) -> NamedMessage:
        try:
            return self._upgrade_and_read(payload.encode() if isinstance(payload, str) else payload)
        except Exception as error:  # Upgrades and validators are users' code, and raise anything.
            raise UndecodableMessage(f"{self.name} cannot be read: {explain(error)}") from error

    def _upgrade_and_read(self, payload: bytes) -> NamedMessage:
        if callable(self._upgrade):
            return Upgrade(self._upgrade, self.read, self._field_keys, payload).message()
        return self.read(payload)

    @cached_property
    def _field_keys(self) -> set[str]:
        names = self._field_names()
        return {*names, *map(self._wire_name, names)}

    def _write_and_read_back(self, message: NamedMessage) -> bytes:
        try:
            payload = _readable(self._write(message))
            received = self._read_back(payload)
        except Exception:
            self._as_declared(message)  # If a field has the wrong type, that is the better reason.
            raise
        if difference(message, received) is None:
            return payload
        if found := difference(self._as_declared(message), received):
            place = f"{_path(found.path)}: " if found.path else ""
            raise ValueError(printable(f"{place}{found.change()}. {self._advice(found)}."))
        # It holds a stand-in, such as 0 for a Decimal. Other services expect the declared type.
        return self._write(received) if self.receiver is self else payload

    def _read_back(self, payload: bytes) -> NamedMessage:
        try:
            return self.receiver._upgrade_and_read(payload)
        except Exception as error:
            raise ValueError(
                f"its own class could not read it: {explain(error)}. {self._unreadable_advice}."
            ) from error

    def _report_unknown(self, fields: Iterable[str]) -> bool:
        """Logs them, once for the class. Returns whether that has happened."""
        unknown = sorted(set(fields) - {_BUNDLE_FIELD})
        if unknown and not self._reported_unknown_fields:
            self._reported_unknown_fields = True
            names = printable(shorten(", ".join(unknown), 300))
            logger.warning("Ignoring fields of %s that its class lacks: %s", self.name, names)
        return self._reported_unknown_fields

    @abstractmethod
    def json_schema(self, mode: JsonSchemaMode, ref_template: str = "#/$defs/{model}") -> Any:
        """What it writes (`serialization`) or is sure to read (`validation`)."""

    @abstractmethod
    def _is_plain(self, message: NamedMessage) -> bool:
        """Whether it is sure to arrive as it is, so that it need not be read back."""

    @abstractmethod
    def _as_declared(self, message: NamedMessage) -> Any:
        """What it should arrive as. Raises `ValidationError` for a field of the wrong type."""

    @abstractmethod
    def _advice(self, found: Difference) -> str:
        """How to change the class so that the value arrives."""

    @abstractmethod
    def _field_names(self) -> list[str]: ...

    @abstractmethod
    def _write(self, message: NamedMessage) -> bytes: ...

    def _write_plain(self, message: NamedMessage) -> bytes:
        return self._write(message)

    @abstractmethod
    def read(self, payload: bytes) -> NamedMessage:
        """Builds the message from a payload of today's shape, without its `upgrade`."""


def explain(error: Exception, *, names_types: bool = False) -> str:
    if not isinstance(error, ValidationError):
        return str(error) if type(error) is ValueError else describe(error)
    show = shown_with_type if names_types else shown
    reasons = []
    for problem in error.errors(include_url=False)[:5]:
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["loc"]:
            reason = f"{_path(problem['loc'])}: {reason}"
        if problem["loc"] and problem["type"] != "missing":
            reason += f", not {show(problem['input'])}"
        reasons.append(reason)
    return printable(shorten("; ".join(reasons), 900))


def _path(steps: Iterable[Any]) -> str:
    return ".".join(map(str, steps))


def _readable(payload: bytes) -> bytes:
    if _may_be_unreadable(payload):
        _require_readable(payload)
    return payload


def _may_be_unreadable(payload: bytes) -> bool:
    """A quick look that spares nearly every message from being parsed again."""
    if b"NaN" in payload or b"Infinity" in payload:
        return True
    if len(payload) <= 2 * _SAFE_NESTING:
        return False
    if len(payload) > _SAFE_DIGITS and _SAMPLED_LONG_NUMBER.search(payload[::100]):
        return True
    return payload.count(b"[") + payload.count(b"{") > _SAFE_NESTING


def _require_readable(payload: bytes) -> None:
    try:
        from_json(payload, allow_inf_nan=False)
    except ValueError as error:
        if "recursion" in str(error):
            raise ValueError("it is nested more than 200 levels deep") from None
        if "out of range" in str(error):
            raise ValueError("it holds an int of over 4,300 digits. Send it as a string.") from None
        raise ValueError("it holds NaN or Infinity, which JSON lacks. Use None instead.") from None
