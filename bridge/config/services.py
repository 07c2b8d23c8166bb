"""The `services:` section, as providers of dependency-injector."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, get_origin, get_type_hints

from dependency_injector import providers

from bridge.config.dotted_paths import import_object
from bridge.config.resources import Resources, opens_resource, require_usable, yielded_type
from bridge.config.schema import ServiceConfig
from bridge.config.tree import ConfigTree
from bridge.errors import ConfigError, require_known
from bridge.handlers.discovery import alternatives
from bridge.text import describe, qualified_name

Provider = Callable[[], Any]


@dataclass(frozen=True)
class Reference:
    """`@name` in a service's arguments."""

    name: str


def mark_references(value: Any) -> Any:
    """Done before placeholders are filled in, since a password may start with @ as well."""
    if isinstance(value, Mapping):
        return {key: mark_references(item) for key, item in value.items()}
    if isinstance(value, list):
        return [mark_references(item) for item in value]
    if isinstance(value, str) and value.startswith("@"):
        return value[1:] if value.startswith("@@") else Reference(value[1:])
    return value


class Services:
    """Providers from the user's own container win over the file's, and those over built-in ones."""

    def __init__(
        self, definitions: Mapping[str, ServiceConfig], container: Any, tree: ConfigTree
    ) -> None:
        self._tree = tree
        self._providers: dict[str, Provider] = {}
        self._types: dict[str, Any] = {}
        for name, provider in getattr(container, "providers", {}).items():
            made_by = getattr(provider, "provides", getattr(provider, "instance_of", None))
            is_object = isinstance(provider, providers.Object)
            self._providers[name] = provider
            self._types[name] = type(made_by) if is_object else _product_of(made_by)
        self.definitions = {
            name: definition
            for name, definition in definitions.items()
            if name not in self._providers and name != "_defaults"
        }
        if "_defaults" in definitions and not definitions["_defaults"].shared:
            with tree.at("services", "_defaults"):
                raise ConfigError("Set `shared: false` on each service that needs it.")
        self._defaults: dict[type, Provider] = {}
        self._wiring: list[str] = []
        self._resources = Resources()

    def __contains__(self, name: object) -> bool:
        return name in self._providers or name in self.definitions

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._providers, *self.definitions]))

    def offer(self, name: str, make: Callable[[], Any]) -> None:
        """Add a built-in service. It is injected by name only."""
        if name not in self:
            self._providers[name], self._types[name] = providers.ThreadSafeSingleton(make), None

    def offer_by_type(self, instance: object) -> None:
        self._defaults[type(instance)] = providers.Object(instance)

    def check(self) -> None:
        """Wire every service, and build none."""
        for name in self.definitions:
            self.provider(name)

    def close(self) -> None:
        """Close the services whose factory yields. Those of the user's container are theirs."""
        self._resources.close()

    def get(self, name: str) -> Any:
        return self.provider(name)()

    def provider(self, name: str) -> Provider:
        if name in self._providers:
            return self._providers[name]
        require_known("service", name, self.names)
        if name in self._wiring:
            cycle = " -> ".join([*self._wiring, name])
            raise ConfigError(f"Services need each other in a circle: {cycle}.")
        self._wiring.append(name)
        try:
            with self._tree.at("services", name):
                self._providers[name] = self._define(name, self.definitions[name])
        finally:
            self._wiring.pop()
        return self._providers[name]

    def type_of(self, name: str) -> Any:
        """The class of a service, if that is known without building it. None for an alias."""
        if name not in self._types:
            definition = self.definitions[name]
            with self._tree.at("services", name, "class" if definition.class_ else "factory"):
                if definition.class_ or not (definition.factory or definition.alias):
                    self._types[name] = import_object(definition.class_ or name)
                elif definition.alias or isinstance(definition.factory, list):
                    self._types[name] = None
                else:
                    self._types[name] = _product_of(import_object(definition.factory))
        return self._types[name]

    def by_type(self, kind: Any, wanted_by: str) -> Provider:
        """The one service that fits an annotation."""
        kind = get_origin(kind) or kind
        if isinstance(kind, type) and kind in self._defaults:
            return self._defaults[kind]
        fitting = self._fitting(kind)
        if len(fitting) == 1:
            return self.provider(fitting[0])
        if fitting:
            raise ConfigError(
                f"{wanted_by} fits several services: {', '.join(fitting)}. Choose one under "
                f"`arguments:`, or add the alias `{qualified_name(kind)}: '@{fitting[0]}'`."
            )
        if not _is_injectable(kind):
            raise ConfigError(f"{wanted_by} has no value. Give it under `arguments:`.")
        raise ConfigError(
            f"{wanted_by} needs a {kind.__name__}, and no service is one. Add "
            f"`{qualified_name(kind)}: ~` under `services:`."
        )

    def find(self, entry: Any, arguments: Any = None) -> Any:
        """What a setting stands for: a service, or else an import, built if it is a class."""
        if isinstance(entry, str):
            name = entry.removeprefix("@")
            if name in self:
                return self.get(name)
            if entry.startswith("@") or "." not in name or name.startswith("messenger."):
                self.provider(name)
            entry = import_object(name)
        if isinstance(entry, type) or arguments is not None:
            return self.wire(entry, mark_references(arguments))()
        return entry

    def class_and_provider(self, entry: Any, arguments: Any = None) -> tuple[Any, Provider]:
        """For a service's name, a class or its path, or an instance. Nothing is built yet."""
        if isinstance(entry, str) and (name := entry.removeprefix("@")) in self:
            return self.type_of(name) or type(self.get(name)), self.provider(name)
        target = import_object(entry)
        return (
            (target, self.wire(target, mark_references(arguments)))
            if isinstance(target, type)
            else (type(target), lambda: target)
        )

    def wire(self, maker: Any, arguments: Any = None, *, shared: bool = True) -> Provider:
        """A provider that calls `maker` with these arguments, and fills the rest in by type."""
        title = qualified_name(maker)
        if not callable(maker):
            raise ConfigError(f"{getattr(maker, '__name__', title)} is no class or function.")
        args, kwargs = self._arguments(arguments)
        try:
            signature = inspect.signature(maker)
        except ValueError:  # Written in C, so there is nothing to check or fill in.
            signature = inspect.signature(lambda *args, **kwargs: None)
        try:
            given = signature.bind_partial(*args, **kwargs).arguments
        except TypeError as error:
            takes = ", ".join(signature.parameters) or "none"
            problem = f"The arguments do not fit {title} ({error}). It takes: {takes}."
            raise ConfigError(problem, path=("arguments",)) from None
        hints = _hints(maker)
        require_usable(maker, hints.get("return"), shared=shared)
        for name, parameter in signature.parameters.items():
            if name in given or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            kind = alternatives(hints.get(name))[0]
            is_offered = isinstance(kind, type) and kind in self._defaults
            if parameter.default is parameter.empty or is_offered or len(self._fitting(kind)) == 1:
                kwargs[name] = self.by_type(kind, f"The parameter '{name}' of {title}")

        def make(*args: Any, **kwargs: Any) -> Any:
            try:
                return self._call(maker, hints, args, kwargs)
            except Exception as error:
                raise ConfigError(f"Building {title} failed: {describe(error)}") from error

        lifetime = providers.ThreadSafeSingleton if shared else providers.Factory
        return lifetime(make, *args, **kwargs)

    def _call(self, maker: Any, hints: Mapping[str, Any], args: Any, kwargs: Any) -> Any:
        made = maker(*args, **kwargs)
        return self._resources.open(made) if opens_resource(maker, hints.get("return")) else made

    def _method_of(self, owner: Provider, name: str, *, shared: bool) -> Callable[..., Any]:
        """A factory that is a service's method, which is known only once that service is built."""

        def call_method(*args: Any, **kwargs: Any) -> Any:
            method = getattr(owner(), name)
            hints = _hints(method)
            require_usable(method, hints.get("return"), shared=shared)
            return self._call(method, hints, args, kwargs)

        return call_method

    def _define(self, name: str, definition: ServiceConfig) -> Provider:
        if definition.alias:
            return self.provider(definition.alias.removeprefix("@"))
        factory, maker = definition.factory, self.type_of(name)
        if isinstance(factory, list):
            if len(factory) != 2:
                raise ConfigError("Write it as ['@service', method].", path=("factory",))
            owner, method = factory
            if str(owner).startswith("@"):
                provider = self.provider(owner[1:])
                factory = self._method_of(provider, method, shared=definition.shared)
            else:
                factory = f"{owner}.{method}"
        maker = import_object(factory) if factory else maker
        return self.wire(maker, definition.arguments, shared=definition.shared)

    def _arguments(self, arguments: Any) -> tuple[list[Any], dict[str, Any]]:
        if isinstance(arguments, Mapping):
            return [], {str(k).removeprefix("$"): self._injection(v) for k, v in arguments.items()}
        listed = arguments if isinstance(arguments, list | tuple | None) else [arguments]
        return [self._injection(value) for value in listed or ()], {}

    def _injection(self, value: Any) -> Any:
        if isinstance(value, Reference):
            try:
                return self.provider(value.name)
            except ConfigError as error:
                raise (
                    error if error.where else ConfigError(error.problem, path=["arguments"])
                ) from None
        if isinstance(value, list):
            return providers.List(*map(self._injection, value))
        if isinstance(value, dict):
            return providers.Dict({key: self._injection(item) for key, item in value.items()})
        return providers.Object(value)

    def _fitting(self, kind: Any) -> list[str]:
        if not _is_injectable(kind):
            return []
        if qualified_name(kind) in self and qualified_name(kind) not in self._wiring:
            return [qualified_name(kind)]
        # A service that wraps another of its own kind is no candidate for itself.
        others = [name for name in self.names if name not in self._wiring[-1:]]
        return [name for name in others if _fits(self.type_of(name), kind)]


def _is_injectable(kind: Any) -> bool:
    return isinstance(kind, type) and kind.__module__ not in ("builtins", "typing")


def _fits(service_type: Any, kind: type) -> bool:
    if not isinstance(service_type, type):
        return False
    if not getattr(kind, "_is_protocol", False):
        return issubclass(service_type, kind)
    methods = [name for name, it in inspect.getmembers(kind, inspect.isfunction)]
    required = [name for name in methods if name == "__call__" or not name.startswith("_")]
    members = dir(service_type)
    return kind in service_type.__mro__ or (bool(required) and set(required) <= set(members))


def _hints(maker: Any) -> dict[str, Any]:
    """One at a time, so that a name under `if TYPE_CHECKING` spoils only its own parameter."""
    function = inspect.unwrap(maker.__init__ if isinstance(maker, type) else maker)  # type: ignore[misc]
    hints: dict[str, Any] = {}
    for name, annotation in getattr(function, "__annotations__", {}).items():
        with suppress(NameError, TypeError):
            single = SimpleNamespace(__annotations__={name: annotation})
            hints |= get_type_hints(single, getattr(function, "__globals__", {}))
    return hints


def _product_of(maker: Any) -> Any:
    if isinstance(maker, type):
        return maker
    returns = _hints(maker).get("return")
    return yielded_type(returns) if opens_resource(maker, returns) else returns
