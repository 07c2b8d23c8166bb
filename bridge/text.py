"""Text for people and from them: no passwords or terminal escapes, hints for typos, durations."""

import re
from collections.abc import Iterable
from datetime import timedelta
from difflib import get_close_matches

_CREDENTIALS = re.compile(r"://(?:(?!://)\S)*@")
_SECRET_OPTION = re.compile(
    r"\b(\w*password|passwd|pwd|api_key|\w*auth(?:\[\w*\])?)=[^&\s'\"]+", re.IGNORECASE
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_TIME_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_DURATION = re.compile(
    r"(\d+(?:\.\d+)?) ?(ms|[smhdw]|(?:sec|second|min|minute|hour|day|week)s?)?", re.IGNORECASE
)

SECOND = timedelta(seconds=1)
MILLISECOND = timedelta(milliseconds=1)

#: A number, a timedelta, or text such as `90s`. The unit of a number depends on where it stands.
AnyDuration = float | timedelta | str


def redact(text: str) -> str:
    """Hide the credentials of every DSN in the text."""
    return _SECRET_OPTION.sub(r"\1=***", _CREDENTIALS.sub("://***@", text))


def printable(text: str) -> str:
    """Spell out control characters, so that a message cannot drive a terminal or forge a line."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def describe(error: BaseException) -> str:
    """One bounded line that says what was raised."""
    reason = printable(redact(shorten(str(error), 1000)))
    return f"{type(error).__name__}: {reason}" if reason else type(error).__name__


def closest(word: object, known: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(str(word), known, n=1, cutoff=0.7)), None)


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence with the likely spelling of an unknown name, or else with the valid names."""
    names = sorted(known)
    if (close := closest(word, names)) is not None:
        return f"Did you mean '{close}'?"
    return f"Choose from: {shorten(', '.join(names), 400)}." if names else "There are none."


def qualified_name(thing: object) -> str:
    """The dotted path of a class or function, or of an object's class."""
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"


def duration_in(unit: timedelta, duration: AnyDuration) -> float:
    """How many of the unit a duration is. A plain number is taken to be in that unit already."""
    if isinstance(duration, timedelta):
        return duration / unit
    if not isinstance(duration, str):
        return duration
    match = _DURATION.fullmatch(duration.strip())
    if not match:
        plain = "milliseconds" if unit == MILLISECOND else "seconds"
        raise ValueError(f"give {plain}, or a duration such as 90s, 15m, 12h or 7d")
    amount, word = float(match[1]), (match[2] or "").lower()
    if not word:
        return amount
    keyword = "milliseconds" if word == "ms" else _TIME_UNITS[word[0]]
    try:
        return timedelta(**{keyword: amount}) / unit
    except OverflowError:
        raise ValueError("give a shorter duration") from None
