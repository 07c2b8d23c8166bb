"""Reads a cell's text as a value. What could mean two things is refused, never guessed."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

Parse = Callable[[str], Any]

_BOOLEANS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "on", "ja", "wahr", "oui", "vrai"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n", "off", "nein", "falsch", "non", "faux"], False),
}
_PLAIN = re.compile(r"-?\d+(\.\d{1,2})?", re.ASCII)
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_SPACE_GROUPS = re.compile(r"(?<=\d)[ '\u2019\xa0\u202f](?=\d{3}(?!\d))")
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}(\{group}\d{{3}})+)(\{mark}\d*)?([eE][+-]?\d{{1,3}})?"
    )
    for mark, group in (".,", ",.")
}
# The typographic minus, and the full-width digits and marks of East Asian keyboards.
_PLAIN_FORMS = {0x2212: "-", **{code: chr(code - 0xFEE0) for code in range(0xFF0B, 0xFF1A)}}
_SHORTENED = re.compile(r"\d([.,]\d+)?E\+\d\d")
_DATE = re.compile(r"(\d{1,4})([-/.]) ?(\d{1,2})\2 ?(\d{1,4})(?:,? +|T|$)(.*)")
_DOTTED_TIME = re.compile(r"(?:^|[ T])\d\d?(?::\d\d)?[.,]\d+(?:$|[Z+ -])")
_WORDY_DATES = ("%d %B %Y", "%d %b %Y", "%B %d, %Y", "%b %d, %Y", "%d-%b-%Y")
_TIMES = ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p")


class Spelling(NamedTuple):
    """What is known about how a file writes numbers and dates."""

    decimal: str | None = None
    date_order: str | None = None
    #: Spreadsheets write semicolons where the decimal mark is a comma, so `1.234` may be 1234.
    has_semicolons: bool = False

    def parser(self, kind: object) -> Parse | None:
        """None for a type that has no other spelling than its text."""
        parsers: dict[object, Parse] = {
            bool: _boolean,
            int: self.integer,
            float: self.real,
            Decimal: self.number,
            date: self.day,
            datetime: self.moment,
            time: _time,
            UUID: UUID,
            dict: json.loads,
            list: json.loads,
        }
        return parsers.get(kind)

    def number(self, text: str) -> Decimal:
        if self.decimal != "," and _PLAIN.fullmatch(text):
            return Decimal(text)
        bare = _SPACE_GROUPS.sub("", text.translate(_PLAIN_FORMS))
        either = _EITHER_MARK.fullmatch(text.translate(_PLAIN_FORMS))
        if either and not self.decimal and (either[1] == "," or self.has_semicolons):
            raise Ambiguous(
                f"{text!r} may have a decimal mark or a thousands separator. "
                "Say which is the decimal mark: --decimal . or --decimal ,"
            )
        for mark in self.decimal or ".,":
            if _NUMBERS[mark].fullmatch(bare):
                return Decimal(bare.replace("," if mark == "." else ".", "").replace(",", "."))
        raise ValueError(f"{text!r} is not a number. Write digits, with no unit or currency")

    def real(self, text: str) -> float:
        if not math.isfinite(number := float(self.number(text))):
            raise ValueError(f"{text!r} is too large for the column")
        return number

    def integer(self, text: str) -> int:
        if text.isdecimal():
            return int(text)
        require_unshortened(text)
        # Nobody gives a whole number three decimals, so `12.000` is in doubt in any file.
        if (number := self._replace(has_semicolons=True).number(text)) != int(number):
            raise ValueError(f"{text!r} is not a whole number")
        return int(number)

    def day(self, text: str) -> date:
        moment = self.moment(text)
        if moment.time() != time():
            raise ValueError(f"{text!r} has a time of day, and the column holds only a date")
        return moment.date()

    def moment(self, text: str) -> datetime:
        if _PLAIN.fullmatch(text) and len(text) != len("20260331"):
            raise Ambiguous(f"{text!r} is a spreadsheet's day number. Format the column as a date")
        _require_colons(text)
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            pass
        for form in _WORDY_DATES:
            with suppress(ValueError):
                return datetime.strptime(text, form)
        match = _DATE.fullmatch(text)
        if match and 4 in (len(match[1]), len(match[4])):
            year, month, day = self._ordered(text, match)
            with suppress(ValueError):
                return datetime.combine(date(year, month, day), _time(match[5] or "00:00"))
        raise ValueError(f"{text!r} is not a date. Write it as 2026-03-31, with all of the year")

    def _ordered(self, text: str, match: re.Match[str]) -> tuple[int, int, int]:
        first, second, last = int(match[1]), int(match[3]), int(match[4])
        if len(match[1]) == 4:
            return first, second, last
        order = self.date_order or ("dmy" if match[2] == "." or first > 12 else None)
        if order is None and second <= 12 and first != second:
            raise Ambiguous(
                f"{text!r} may be day first or month first. "
                "Say which: --date-order dmy or --date-order mdy"
            )
        return (last, second, first) if order == "dmy" else (last, first, second)


class Ambiguous(ValueError):
    """The text has two readings, so it must not be left to a schema to pick one."""


def require_unshortened(text: str) -> None:
    if _SHORTENED.fullmatch(text):
        raise Ambiguous(
            f"{text!r} is a long number that a spreadsheet has cut short. "
            "Format the column as text, and enter it again"
        )


def _boolean(text: str) -> bool:
    try:
        return _BOOLEANS[text.lower()]
    except KeyError:
        raise ValueError(f"{text!r} is neither true nor false. Write 1, 0, yes or no") from None


def _require_colons(text: str) -> None:
    """ISO 8601 would read `13.30` as a little past one o'clock."""
    if _DOTTED_TIME.search(text):
        raise Ambiguous(f"{text!r} has a time with a dot or comma. Write it as 13:30")


def _time(text: str) -> time:
    _require_colons(text)
    for form in _TIMES:
        with suppress(ValueError):
            return datetime.strptime(text, form).time()
    return time.fromisoformat(text)
