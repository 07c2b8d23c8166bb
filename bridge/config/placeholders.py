"""`%parameter%` and `%env(processor:NAME)%`, as Symfony reads them."""

import csv
import json
import re
from base64 import urlsafe_b64decode
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from bridge.config.yaml_reader import KeyPath
from bridge.errors import ConfigError
from bridge.text import suggest

_PLACEHOLDER = re.compile(r"%%|%(env\([^%\s()]*\)|[A-Za-z_][\w.-]*)%")
_CREDENTIALS = re.compile(r"://([^?\s]*)@")
_MAX_TEXT = 1024 * 1024
_MAX_SIZE = 32 * 1024 * 1024
_SIZE_OF_A_VALUE = 64
_MAX_DEPTH = 20
_UNREADABLE = (ValueError, TypeError, OSError, AttributeError, ArithmeticError, csv.Error)


class _Unset(ConfigError):
    pass


class Placeholders:
    def __init__(
        self, parameters: Mapping[str, Any], environment: Mapping[str, str], root: Path
    ) -> None:
        self._parameters = {"kernel.project_dir": str(root).replace("%", "%%"), **parameters}
        if app_env := environment.get("APP_ENV"):
            self._parameters.setdefault("kernel.environment", app_env)
        self._environment = environment
        #: Each with its size, which counts again wherever it is used.
        self._resolved: dict[str, tuple[Any, int]] = {}
        self._size = 0
        self._resolving: list[str] = []
        self._processors: dict[str, Callable[[Any], Any]] = {
            **_PROCESSORS,
            "file": lambda name: (root / name).read_text(encoding="utf-8"),
            "resolve": self._text,
        }

    def resolve(self, value: Any, path: KeyPath = ()) -> Any:
        """Replace the placeholders in a tree's keys and values."""
        self._grow(_SIZE_OF_A_VALUE + len(value) if isinstance(value, str) else _SIZE_OF_A_VALUE)
        if isinstance(value, Mapping):
            return {
                self.resolve(key, (*path, key)): self.resolve(item, (*path, key))
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.resolve(item, (*path, index)) for index, item in enumerate(value)]
        try:
            return self._text(value) if isinstance(value, str) else value
        except ConfigError as error:
            raise type(error)(error.problem, path=error.path or path) from None

    def lacks_variable(self, value: Any) -> bool:
        try:
            self.resolve(value)
        except ConfigError as error:
            return isinstance(error, _Unset)
        return False

    def parameter(self, name: str) -> Any:
        if name not in self._parameters:
            raise ConfigError(
                f"There is no parameter '{name}'. {suggest(name, self._parameters)} "
                "Write %% for a percent sign."
            )
        if name not in self._resolved:
            before = self._size
            with self._expanding(name):
                value = self.resolve(self._parameters[name], ("parameters", name))
            self._resolved[name] = value, self._size - before
        value, size = self._resolved[name]
        self._grow(size)
        return value

    @contextmanager
    def _expanding(self, name: str) -> Iterator[None]:
        if name in self._resolving:
            cycle = " -> ".join([*self._resolving, name])
            raise ConfigError(f"Parameters refer to each other in a circle: {cycle}.")
        if len(self._resolving) == _MAX_DEPTH:
            raise ConfigError(f"Parameters are nested over {_MAX_DEPTH} deep. Use fewer steps.")
        self._resolving.append(name)
        try:
            yield
        finally:
            self._resolving.pop()

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > _MAX_SIZE:
            raise ConfigError("The parameters expand past 32 MiB. Nest fewer of them.")

    def _text(self, text: str) -> Any:
        whole = _PLACEHOLDER.fullmatch(text)
        if whole and whole[1]:
            return self._value(whole[1])
        credentials = _CREDENTIALS.search(text)
        pieces, position = [], 0
        while match := _PLACEHOLDER.search(text, position):
            pieces.append(text[position : match.start()])
            name, position = match[1], match.end()
            is_known = not name or name.startswith("env(") or name in self._parameters
            if not is_known and credentials and match.start() in range(*credentials.span(1)):
                _require_percent_encoded(text[match.start() : credentials.end(1)], credentials[1])
                pieces.append("%")
                position = match.start() + 1
            else:
                pieces.append(self._piece(name) if name else "%")
        joined = "".join(pieces) + text[position:]
        if len(joined) > _MAX_TEXT:
            raise ConfigError("The value expands past 1 MiB. Use fewer nested parameters.")
        return joined

    def _piece(self, name: str) -> str:
        value = self._value(name)
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise ConfigError(f"%{name}% stands inside text, so it must be text or a number.")
        return str(value)

    def _value(self, name: str) -> Any:
        return self._variable(name[4:-1]) if name.startswith("env(") else self.parameter(name)

    def _variable(self, expression: str) -> Any:
        processor, colon, rest = expression.partition(":")
        if not colon:
            return self._look_up(expression)
        if processor == "defined":
            return self._optional(rest) is not None
        if processor == "default":
            fallback, _, rest = rest.partition(":")
            value = self._optional(rest)
            return self.parameter(fallback) if value is None and fallback else value
        if processor == "key":
            key, _, rest = rest.partition(":")
            return _member(self._variable(rest), key, rest)
        if processor not in self._processors:
            known = [*self._processors, "default", "defined", "key"]
            raise ConfigError(f"Unknown env processor '{processor}'. {suggest(processor, known)}")
        value = self._variable(rest)
        try:
            with self._expanding(f"env({expression})"):
                return None if value is None else self._processors[processor](value)
        except _UNREADABLE as error:
            # The value is left out, as it may be a secret.
            reason = f" ({error.strerror})" if isinstance(error, OSError) else ""
            raise ConfigError(
                f"The variable {rest.rpartition(':')[2]} cannot be read as '{processor}'{reason}. "
                "Correct its value."
            ) from None

    def _optional(self, expression: str) -> Any:
        try:
            value = self._variable(expression)
        except _Unset:
            return None
        return None if value == "" else value

    def _look_up(self, name: str) -> Any:
        if name in self._environment:
            return self._environment[name]
        if f"env({name})" in self._parameters:
            return self.parameter(f"env({name})")
        raise _Unset(
            f"The environment variable {name} is not set. Set it, put it in .env, or give it a "
            f"default under `parameters:` as `env({name}): ...`."
        )


def _require_percent_encoded(from_percent: str, credentials: str) -> None:
    """In `user:p%C3%BCss@host`, `%C3%` is no parameter. Its name stays out of the error."""
    try:
        unquote(credentials, errors="strict")
        int(from_percent[1:3], 16)
    except ValueError:
        raise ConfigError(
            "The credentials of this DSN name a parameter that does not exist. Define it under "
            "`parameters:`, or write a percent sign as %25."
        ) from None


def _member(container: Any, key: str, source: str) -> Any:
    try:
        return container[int(key) if isinstance(container, list) else key]
    except (LookupError, TypeError, ValueError):
        raise _Unset(f"The value of '{source}' has no key '{key}'.") from None


def _as_bool(value: Any) -> bool:
    word = str(value).strip().lower()
    return word in ("true", "on", "yes") or (
        word not in ("false", "off", "no", "") and float(word) != 0
    )


def _url_parts(value: str) -> dict[str, Any]:
    url = urlsplit(value)
    return {
        "scheme": url.scheme,
        "host": url.hostname,
        "port": url.port,
        "user": url.username and unquote(url.username),
        "pass": url.password and unquote(url.password),
        "path": url.path.removeprefix("/") or None,
        "query": url.query or None,
        "fragment": url.fragment or None,
    }


_PROCESSORS: dict[str, Callable[[Any], Any]] = {
    "base64": lambda value: urlsafe_b64decode(value + "==").decode(),
    "bool": _as_bool,
    "csv": lambda value: next(csv.reader([value]), []),
    "float": float,
    "int": int,
    "json": json.loads,
    "not": lambda value: not _as_bool(value),
    "query_string": lambda value: dict(parse_qsl(urlsplit(value).query or value)),
    "string": str,
    "trim": lambda value: value.strip(),
    "url": _url_parts,
    "urlencode": lambda value: quote(value, safe=""),
}
