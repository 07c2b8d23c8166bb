"""The options of a database URL. Each must be read by somebody, or the URL is refused."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from bridge.errors import ConfigError
from bridge.text import suggest
from bridge.validation import Duration

Meaning = TypeVar("Meaning")

YES = ("true", "1", "yes", "on")
NO = ("false", "0", "no", "off")


class Query:
    """Names are matched without case, hyphens and underscores: `ssl-mode` is `sslMode`."""

    def __init__(self, product: str, options: Mapping[str, Any]) -> None:
        self._product = product
        self._unread: dict[str, tuple[str, Any]] = {}
        self._known: list[str] = []
        for name, value in options.items():
            other, other_value = self._unread.setdefault(_plain(name), (name, value))
            if other_value != value:
                raise ConfigError(f"The DSN gives both '{other}' and '{name}'. Keep one.")

    def __contains__(self, name: str) -> bool:
        return _plain(name) in self._unread

    def add_defaults(self, options: Iterable[tuple[str, str]]) -> None:
        for name, value in options:
            self._unread.setdefault(_plain(name), (name, value))

    def text(self, name: str, *synonyms: str) -> str | None:
        self._known.append(name)
        found = [self._unread.pop(_plain(key)) for key in (name, *synonyms) if key in self]
        for written, value in found:
            if not isinstance(value, str):
                raise ConfigError(f"'{written}' takes one value. Write it as {written}=VALUE.")
            if value != found[0][1]:
                raise ConfigError(f"The DSN gives both '{found[0][0]}' and '{written}'. Keep one.")
        return found[0][1] if found else None

    def command(self, name: str) -> str | None:
        """Text of several words. A plus may be meant as one, so it never stands for a space."""
        value = self.text(name)
        if value and re.match(r"\w+\+|-c\+|[^ ]*\+-[c-]", value):
            raise ConfigError(
                f"'{name}' has a + where a space belongs, and in a DSN a + is a plus. "
                "Write each space as %20."
            )
        return value

    def choice(self, name: str, meanings: Mapping[str, Meaning]) -> Meaning | None:
        value = self.text(name)
        if value is None:
            return None
        for spelling, meaning in meanings.items():
            if _plain(spelling) == _plain(value):
                return meaning
        raise ConfigError(f"'{name}' cannot be '{value}'. Give one of: {', '.join(meanings)}.")

    def flag(self, name: str) -> bool | None:
        return self.choice(name, dict.fromkeys(YES, True) | dict.fromkeys(NO, False))

    def number(self, name: str) -> int | None:
        value = self.text(name)
        if value is not None and not value.isdecimal():
            raise ConfigError(f"'{name}' cannot be '{value}'. Give a whole number.")
        return int(value) if value else None

    def seconds(self, name: str, *synonyms: str) -> float | None:
        """None also for 0, which stands for no limit."""
        value = self.text(name, *synonyms)
        try:
            return None if value in (None, "0") else TypeAdapter(Duration).validate_python(value)
        except ValidationError:
            raise ConfigError(
                f"'{name}' cannot be '{value}'. Give seconds, or a duration such as 90s."
            ) from None

    def ignore(self, *names: str) -> None:
        for name in names:
            self._unread.pop(_plain(name), None)

    def refuse(self, name: str, fix: str) -> None:
        if name in self:
            raise ConfigError(f"The {self._product} option '{name}' is not supported. {fix}")

    def require_all_read(self) -> None:
        for name, _ in self._unread.values():
            hint = suggest(name, self._known)
            raise ConfigError(f"There is no {self._product} option '{name}'. {hint}")


def _plain(name: str) -> str:
    return re.sub(r"[-_ +]", "", name.lower())
