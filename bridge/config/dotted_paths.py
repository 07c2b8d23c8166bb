"""Imports what the configuration names by a dotted path."""

import pkgutil
import re
import traceback
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from bridge.errors import ConfigError
from bridge.text import describe, suggest

_PHP_COUNTERPARTS = {
    "AppIdRoutingKeyResolver": "bridge.routing.AppIdRoutingKeyResolver",
    "RoutingKeyMiddleware": "bridge.middleware.RoutingKeyMiddleware",
    "BusStampEnvelopeSerializer": "bridge.serializer.BusStampEnvelopeSerializer",
}


def import_object(path: Any) -> Any:
    """A module, or anything in one. What is not text is taken to be the object itself."""
    if not isinstance(path, str):
        return path
    if "\\" in path:
        name = path.rpartition("\\")[2]
        example = _PHP_COUNTERPARTS.get(name, f"app.module.{name}")
        raise ConfigError(f"'{path}' is a PHP class. Name a Python one, such as {example}.")
    first, *rest = parts = re.split(r"\.|::?", path)
    found = _module(first) if all(part.isidentifier() for part in parts) else None
    if found is None:
        raise ConfigError(
            f"Cannot import '{path}': there is no module '{first}'. Modules are found in the "
            "project root, and among the installed packages."
        )
    for part in rest:
        found = _member(found, part, path)
    return found


def modules_under(module: ModuleType) -> Iterator[ModuleType]:
    """The module, and for a package all those in it."""
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", ())):
        if child.name != "__main__" and (found := _module(f"{module.__name__}.{child.name}")):
            yield from modules_under(found)


def _member(holder: Any, name: str, path: str) -> Any:
    if hasattr(holder, name):
        return getattr(holder, name)
    folders = getattr(holder, "__path__", ())
    if folders and (module := _module(f"{holder.__name__}.{name}")):
        return module
    known = [it for it in dir(holder) if not it.startswith("_")]
    known += [child.name for child in pkgutil.iter_modules(folders)]
    owner = getattr(holder, "__name__", "it")
    raise ConfigError(f"Cannot import '{path}': {owner} has no '{name}'. {suggest(name, known)}")


def _module(name: str) -> ModuleType | None:
    try:
        return import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return None
        frames = traceback.extract_tb(error.__traceback__)
        inside = [frame for frame in frames if frame.name == "<module>"]
        place = f" at {inside[-1].filename}:{inside[-1].lineno}" if inside else ""
        raise ConfigError(f"Importing {name} failed{place}: {describe(error)}") from error
