"""Builds the `routing:` section, and the mapping of names to classes."""

from collections.abc import Mapping
from typing import Any

from bridge.config.dotted_paths import import_object
from bridge.config.loading import EVENTS_MAPPING, Settings
from bridge.errors import ConfigError, UnsupportedMessage, require_known
from bridge.messages import is_message_class
from bridge.routing.router import Route, Router
from bridge.serializer import MessageCatalog


def map_events(settings: Settings, catalog: MessageCatalog) -> None:
    mapping = settings.events_mapping or {}
    with settings.tree.at("parameters", EVENTS_MAPPING):
        if not isinstance(mapping, Mapping):
            raise ConfigError("It should be a block of `message name: class` lines.")
    for name, path in mapping.items():
        with settings.tree.at("parameters", EVENTS_MAPPING, name):
            try:
                catalog.add(import_object(path), name)
            except (UnsupportedMessage, TypeError, AttributeError):
                raise ConfigError(f"{path} is no NamedMessage class with a message_name.") from None


def build_router(settings: Settings, catalog: MessageCatalog) -> Router:
    routes: dict[type | str, Route] = {}
    for key, config in settings.messenger.routing.items():
        with settings.at("routing", key):
            for sender in config.senders:
                require_known("transport", sender, settings.messenger.transports)
            route = Route(config.senders, config.only_unhandled)
            if routes.setdefault(_subject(key, catalog), route) != route:
                raise ConfigError(
                    f"'{key}' stands for the same class as an earlier route. Keep one of the two, "
                    "and list all the transports there."
                )
    return Router(routes)


def _subject(key: Any, catalog: MessageCatalog) -> type | str:
    """A last word with a capital is a class, so that a misspelt class is not taken for a name."""
    if isinstance(key, str):
        if key in catalog.classes:
            known = catalog.classes[key]
            return key if key == known.message_name else known
        if ("*" in key.removesuffix(".*") and key != "*") or "#" in key:
            raise ConfigError(f"'{key}' is no route. Wildcards here are 'prefix.*' and '*'.")
        if "\\" not in key and not key.rpartition(".")[2][:1].isupper():
            return key
    subject = import_object(key)
    if not isinstance(subject, type):
        raise ConfigError(f"{key} is no class. Route a class, a message name or 'prefix.*'.")
    if is_message_class(subject):
        catalog.add_family(subject)
    return subject
