"""Symfony's order of .env files, under the real environment, which is left unchanged."""

import os
import re
from collections.abc import Mapping
from io import StringIO
from pathlib import Path

from dotenv.parser import parse_stream
from dotenv.variables import parse_variables

from bridge.errors import ConfigError

_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")


def read_environment(root: Path, overrides: Mapping[str, str]) -> dict[str, str]:
    given = {**os.environ, **overrides}
    found: dict[str, str] = {}
    for name in (".env", ".env.local"):
        _read(root / name, found, given)
    if app_env := given.get("APP_ENV") or found.get("APP_ENV"):
        for name in (f".env.{app_env}", f".env.{app_env}.local"):
            _read(root / name, found, given)
    return found | given


def _read(path: Path, found: dict[str, str], given: dict[str, str]) -> None:
    """`${NAME}` sees the earlier files, and stays as it is between single quotes."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path.is_file() else ""
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise ConfigError(f"Cannot read {path}: {reason}.") from None
    for key, value, original, is_malformed in parse_stream(StringIO(text)):
        if is_malformed:
            raise ConfigError("Write it as NAME=value.", where=f"{path}:{original.line}")
        if key and value is not None:
            if not _SINGLE_QUOTED.match(original.string):
                known = found | given
                value = "".join(part.resolve(known) for part in parse_variables(value))
            found[key] = value
