"""Keeps the digits of JSON numbers, which pydantic's reader rounds to those of a float."""

import json
import math
import re
from decimal import Decimal
from typing import Any, Self

from pydantic_core import from_json, to_json

# The patterns below find the numbers that may need more than a float. Each starts with a literal,
# which makes the search fast. A match inside a string costs only time.
_END = rb"\s*[,\]}]"
_LONG_OR_SCALED = rb"(?<=\d{9}\.)\d+|\d{8,}|\d+[eE][-+]?\d+"
_ROUNDED_AS_INT = re.compile(rb"\.(?:(?<=\d{16}\.)\d+|\d+[eE][-+]?\d+)" + _END)
_ROUNDED_AS_ANY = re.compile(rb"\.(?:%b)%b" % (_LONG_OR_SCALED, _END))
_ROUNDED_AS_DECIMAL = re.compile(rb"\.(?:%b|\d*0)%b" % (_LONG_OR_SCALED, _END))

# A number such as 1E-400 has no point to search for, and the letter e is everywhere. So digits
# and signs become zeros first.
_ONE_SPELLING = bytes.maketrans(b"123456789E-+", b"000000000e00")
_EXPONENT = re.compile(rb"0e0+" + _END)


class WrittenNumber(float):
    """A float that prints as it was written. Pydantic and marshmallow make Decimals of that."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        return WrittenNumber, (self.text,)

    def fits_a_float(self) -> bool:
        # Some encoders write each float with 17 digits, as in 0.10000000000000001.
        return Decimal(self.text) in (Decimal(repr(float(self))), Decimal(f"{self:.17g}"))


def may_be_rounded_as_int(payload: bytes) -> re.Match[bytes] | None:
    return _ROUNDED_AS_INT.search(payload)


def may_be_rounded_as_any(payload: bytes) -> re.Match[bytes] | None:
    return _ROUNDED_AS_ANY.search(payload) or _EXPONENT.search(payload.translate(_ONE_SPELLING))


def may_be_rounded_as_decimal(payload: bytes) -> re.Match[bytes] | None:
    """A Decimal keeps trailing zeros too."""
    return _ROUNDED_AS_DECIMAL.search(payload) or _EXPONENT.search(payload.translate(_ONE_SPELLING))


def parse_fields(payload: bytes) -> Any:
    """The payload as plain data, with a `WrittenNumber` wherever a float would differ."""
    fields = from_json(payload)
    if may_be_rounded_as_decimal(payload) or b"NaN" in payload or b"Infinity" in payload:
        fields = json.loads(payload, parse_float=_read_number, parse_constant=_refuse_constant)
    return {} if fields == [] else fields


def with_all_digits(value: Any) -> Any:
    """An untyped value, in which each number is a float if it fits one, and else a Decimal."""
    kind = type(value)
    if kind is WrittenNumber:
        return float(value) if value.fits_a_float() else Decimal(value.text)
    if kind is list:
        return [with_all_digits(item) for item in value]
    if kind is dict:
        return {key: with_all_digits(item) for key, item in value.items()}
    return value


def as_decimal_if_long(value: Any) -> Any:
    is_long = isinstance(value, WrittenNumber) and not value.fits_a_float()
    return Decimal(value.text) if is_long else value


def as_int_if_whole(value: Any) -> Any:
    """An int for a number such as 9007199254740993.0, and a Decimal for a long fraction."""
    # The int of 1e999999999 would fill the memory.
    if not isinstance(value, WrittenNumber) or not math.isfinite(value):
        return value
    exact = Decimal(value.text)
    return int(exact) if exact == exact.to_integral_value() else exact


def _read_number(text: str) -> float:
    number = float(text)
    is_spelled_as_by_us = text in (repr(number), to_json(number).decode())
    return number if is_spelled_as_by_us else WrittenNumber(text)


def _refuse_constant(text: str) -> None:
    raise ValueError(f"it holds {text}, which JSON lacks")
