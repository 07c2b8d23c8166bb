"""Finds the handlers and message classes that the configuration points to."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

from bridge.config.dotted_paths import import_object, modules_under
from bridge.config.services import Services
from bridge.errors import ConfigError
from bridge.handlers.declaration import HandlerOptions
from bridge.handlers.discovery import (
    Handler,
    declares_handlers,
    handlers_of_class,
    handlers_of_function,
)
from bridge.messages import is_message_class
from bridge.serializer import MessageCatalog
from bridge.text import suggest

_HANDLER_TAG = "messenger.message_handler"


class Subscribers:
    def __init__(
        self,
        services: Services,
        catalog: MessageCatalog,
        bus_names: Collection[str],
        transport_names: Collection[str],
    ) -> None:
        self._services = services
        self._catalog = catalog
        self._choices = {"bus": bus_names, "from_transport": transport_names}
        self._seen: dict[int, object] = {}
        self.handlers: list[Handler] = []

    def add_service(self, name: str) -> None:
        """A service that declares handlers, or is tagged as one, needs no other mention."""
        owner, definition = self._services.type_of(name), self._services.definitions.get(name)
        marks = list(_tag_marks(definition.tags, name)) if definition else []
        if isinstance(owner, type) and (marks or declares_handlers(owner)):
            self._add_service(name, owner, marks)

    def _add_service(self, name: str, owner: type, marks: list[HandlerOptions]) -> None:
        if self._is_new(provider := self._services.provider(name)):
            title = None if self._is_new(owner) else name
            self._keep(handlers_of_class(owner, provider, marks, title))

    def add(self, entry: Any) -> None:
        """A module, a package, a class, a function or an instance, or the dotted path of one."""
        if isinstance(entry, str) and (name := entry.removeprefix("@")) in self._services:
            self._add_service(name, self._services.class_and_provider(name)[0], [])
            return
        target = import_object(entry)
        if isinstance(target, ModuleType):
            for module in modules_under(target):
                self._scan(module)
        elif is_message_class(target):
            self._catalog.add_family(target)
        else:
            self._add_handler(target)

    def resolve_names(self) -> None:
        """Once every class is known, give each handler of a name the classes that it matches."""
        self.handlers = [
            replace(handler, message_class=message_class)
            for handler in self.handlers
            for message_class in self._classes_of(handler)
        ]

    def _classes_of(self, handler: Handler) -> list[type]:
        wanted = handler.message_class
        if not isinstance(wanted, str):
            return [wanted]
        if classes := self._catalog.matching(wanted):
            return list(classes)
        raise ConfigError(
            f"{handler.name} handles '{wanted}', and no known message has that name. "
            + suggest(wanted, self._catalog.classes)
        )

    def _scan(self, module: ModuleType) -> None:
        for member in list(vars(module).values()):
            is_own = getattr(member, "__module__", None) == module.__name__
            if is_message_class(member) and "message_name" in vars(member):
                self._catalog.add(member)
            elif is_own and declares_handlers(member):
                self._add_handler(member)

    def _add_handler(self, target: Any) -> None:
        if not self._is_new(target):
            return
        if isinstance(target, type):
            self._keep(handlers_of_class(target, self._services.wire(target)))
        elif inspect.isroutine(target) or hasattr(target, "__wrapped__"):
            self._keep(handlers_of_function(target))
        else:
            self._keep(handlers_of_class(type(target), lambda: target))

    def _is_new(self, target: object) -> bool:
        is_new = id(target) not in self._seen
        self._seen[id(target)] = target
        return is_new

    def _keep(self, found: Iterator[Handler]) -> None:
        handlers = list(found)
        # Retries and the inbox know a handler by its name, so two must never share one.
        taken = {handler.name for handler in self.handlers}
        for handler in handlers:
            name, number = handler.name, 1
            while handler.name in taken:
                number += 1
                handler.name = f"{name}#{number}"
            for option, known in self._choices.items():
                if (value := getattr(handler.options, option)) and value not in known:
                    raise ConfigError(
                        f"The handler {name} sets {option} to '{value}', which does not exist. "
                        + suggest(value, known)
                    )
            if not isinstance(handler.message_class, str):
                self._catalog.add_family(handler.message_class)
        self.handlers += handlers


def _tag_marks(tags: list[Any], service_name: str) -> Iterator[HandlerOptions]:
    for tag in tags:
        attributes = dict(tag) if isinstance(tag, Mapping) else {"name": tag}
        if attributes.pop("name", None) == _HANDLER_TAG:
            yield HandlerOptions.parse(attributes, f"The tag of {service_name}")
