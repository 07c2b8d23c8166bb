"""Keeps the digits of JSON numbers, which pydantic's reader rounds to those of a float."""

import json
import math
import re
import secrets
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Self

from pydantic_core import from_json, to_json

# The patterns below find the numbers that may need more than a float. Each starts with a literal,
# which makes the search fast. A match inside a string costs only time.
_END = rb"\s*[,\]}]"
_LONG_OR_SCALED = rb"(?<=\d{9}\.)\d+|\d{8,}|\d+[eE][-+]?\d+"
# The more digits stand before the point, the larger is the fraction that a float rounds away.
_NEARLY_WHOLE = rb"0{8}|9{8}|(?<=\d{8}\.)(?:0000|9999|(?<=\d{12}\.)[09]|(?<=\d{16}\.)\d)"
_ROUNDED_AS_INT = re.compile(rb"\.(?:(?:%b)\d*|\d+[eE][-+]?\d+)%b" % (_NEARLY_WHOLE, _END))
_NEGATIVE_EXPONENT = re.compile(rb"-(?<=\d[eE]-)\d+" + _END)
_ROUNDED_AS_ANY = re.compile(rb"\.(?:%b)%b" % (_LONG_OR_SCALED, _END))
_ROUNDED_AS_DECIMAL = re.compile(rb"\.(?:%b|\d*0)%b" % (_LONG_OR_SCALED, _END))

# A number such as 1E-400 has no point to search for, and the letter e is everywhere. So digits
# and signs become zeros first.
_ONE_SPELLING = bytes.maketrans(b"123456789E-+", b"000000000e00")
_EXPONENT = re.compile(rb"0e0+" + _END)

# Pydantic writes no number but an int or a float. Any other goes through it as a marked string,
# whose quotes are escaped if it lies in a `Json` field.
_MARK = secrets.token_hex(16)
_MARKED = re.compile(rb'\\*"%b([-+.\deE]+)\\*"' % _MARK.encode())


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
    return _ROUNDED_AS_INT.search(payload) or _NEGATIVE_EXPONENT.search(payload)


def may_be_rounded_as_any(payload: bytes) -> re.Match[bytes] | None:
    return _ROUNDED_AS_ANY.search(payload) or _EXPONENT.search(payload.translate(_ONE_SPELLING))


def may_be_rounded_as_decimal(payload: bytes) -> re.Match[bytes] | None:
    """A Decimal keeps trailing zeros too."""
    return _ROUNDED_AS_DECIMAL.search(payload) or _EXPONENT.search(payload.translate(_ONE_SPELLING))


def parse_fields(payload: bytes) -> Any:
    """The payload as plain data, with a `WrittenNumber` wherever a float would differ."""
    fields = from_json(payload)
    if may_be_rounded_as_decimal(payload) or b"NaN" in payload or b"Infinity" in payload:
        fields = parse_exactly(payload)
    return {} if fields == [] else fields


def parse_exactly(text: bytes | str) -> Any:
    return json.loads(text, parse_float=_read_number, parse_constant=_refuse_constant)


def write_json(value: Any) -> bytes:
    """Plain data as JSON, with each `WrittenNumber` as it was written."""
    return unmarked(to_json(_marked(value, _text_if_written), ensure_ascii=True))


def with_long_decimals_marked(value: Any) -> Any:
    """An untyped value, ready to be written so that `with_all_digits` gives it back."""
    return _marked(value, _text_if_long)


def unmarked(payload: bytes) -> bytes:
    """Turns the marked strings into numbers."""
    return _MARKED.sub(rb"\1", payload) if _MARK.encode() in payload else payload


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
    """An int for a number such as 9007199254740993.0. A fraction is refused, however small."""
    # The int of 1e999999999 would fill the memory.
    if not isinstance(value, WrittenNumber) or not math.isfinite(value):
        return value
    exact = Decimal(value.text)
    if exact != exact.to_integral_value():
        raise ValueError("Input should be a whole number")
    return int(exact)


def _marked(value: Any, text_of: Callable[[Any], str | None]) -> Any:
    if isinstance(value, list | tuple):
        return [_marked(item, text_of) for item in value]
    if isinstance(value, dict):
        return {key: _marked(item, text_of) for key, item in value.items()}
    text = text_of(value)
    return _MARK + text if text else value


def _text_if_written(value: Any) -> str | None:
    return value.text if isinstance(value, WrittenNumber) else None


def _text_if_long(value: Any) -> str | None:
    if not isinstance(value, Decimal) or not value.is_finite():
        return None
    # Without a point or an exponent, it would be read as an int.
    text = f"{value}E0" if value.as_tuple().exponent == 0 else str(value)
    return None if WrittenNumber(text).fits_a_float() else text


def _read_number(text: str) -> float:
    number = float(text)
    is_spelled_as_by_us = text in (repr(number), to_json(number).decode())
    return number if is_spelled_as_by_us else WrittenNumber(text)


def _refuse_constant(text: str) -> None:
    raise ValueError(f"it holds {text}, which JSON lacks")
