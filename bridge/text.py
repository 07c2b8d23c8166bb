"""Text that people will read: no passwords, no terminal escapes, and a hint for typos."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_CREDENTIALS = re.compile(r"://(?:(?!://)\S)*@")
_SECRET_OPTION = re.compile(
    r"\b(\w*password|passwd|pwd|api_key|\w*auth(?:\[\w*\])?)=[^&\s'\"]+", re.IGNORECASE
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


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
