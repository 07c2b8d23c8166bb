"""The whole configuration as one tree: imports and `when@ENV` blocks merged in."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bridge.config.environment import read_environment
from bridge.config.placeholders import Placeholders
from bridge.config.schema import ServiceConfig
from bridge.config.yaml_reader import KeyPath, YamlFile
from bridge.errors import ConfigError, require_known
from bridge.validation import Section, merge


class Import(Section):
    resource: str
    ignore_errors: bool | str = False

    @classmethod
    def expand(cls, short_form: Any) -> Any:
        return {"resource": short_form}


class ConfigTree:
    """In `data`, what stood under `framework:` stands at the top."""

    def __init__(self, root: Path, variables: Mapping[str, str] | None = None) -> None:
        self.root = root
        self.environment = read_environment(root, variables or {})
        self.data: dict[str, Any] = {}
        #: The transports for which `do_without_brokers` made up a DSN.
        self.transports_without_dsn: set[str] = set()
        self._places: dict[KeyPath, str] = {}

    @classmethod
    def from_file(cls, path: Path, variables: Mapping[str, str] | None = None) -> "ConfigTree":
        """`variables` win over those of the environment."""
        folder = path.absolute().parent
        # Symfony keeps the file in config/packages/.
        holder = next((it for it in (folder, folder.parent) if it.name == "config"), None)
        is_under_config = holder is folder or (holder and folder.name == "packages")
        tree = cls((holder.parent if holder and is_under_config else folder).resolve(), variables)
        tree._add_file(path, ())
        if not tree.data:
            raise ConfigError("The file is empty. Start it with `messenger:`.", where=str(path))
        return tree

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], root: Path) -> "ConfigTree":
        tree = cls(root.resolve())
        tree._add(data, {}, root, ())
        return tree

    def replace_service(self, name: str, stand_in: object) -> None:
        """The stand-in keeps the service's type, so that it is injected in the same places."""
        services = self.data.get("services") or {}
        declared = ServiceConfig.parse(services[require_known("service", name, services)])
        kind = declared.class_ or (type(stand_in) if declared.factory or declared.alias else name)
        services[name] = {"class": kind, "factory": lambda: stand_in}

    def do_without_brokers(self) -> None:
        """For uses that never connect: a DSN whose variable is not set stands for any broker."""
        messenger, parameters = self.data.get("messenger"), self.data.get("parameters") or {}
        if not isinstance(messenger, dict) or not isinstance(parameters, Mapping):
            return
        placeholders = Placeholders(parameters, self.environment, self.root)
        transports = messenger.get("transports")
        if isinstance(transports, dict):
            for name, entry in transports.items():
                if isinstance(entry, Mapping) and placeholders.lacks_variable(entry.get("dsn")):
                    variable = re.sub(r"\W", "", entry["dsn"])
                    transports[name] = {**entry, "dsn": f"unknown://{variable}"}
                    self.transports_without_dsn.add(str(placeholders.resolve(name)))

    @contextmanager
    def at(self, *path: str | int) -> Iterator[None]:
        """Give each `ConfigError` from the block its file and line, starting at this key."""
        try:
            yield
        except ConfigError as error:
            if error.where:
                raise
            raise _located(error, (*path, *error.path), self._places) from error.__cause__

    def _add_file(self, path: Path, importers: tuple[Path, ...]) -> None:
        if path.resolve() in importers:
            raise ConfigError(f"{path} imports itself. Remove one of the imports.")
        file = YamlFile(path)
        self._add(file.data, file.places, path.parent, (*importers, path.resolve()))

    def _add(
        self, data: Any, places: dict[KeyPath, str], folder: Path, importers: tuple[Path, ...]
    ) -> None:
        if not isinstance(data, Mapping):
            problem = "Expected keys such as `framework:`, `parameters:` or `services:` here."
            raise _located(ConfigError(problem), (), places)
        imports = data.get("imports") or []
        for index, entry in enumerate(imports if isinstance(imports, list) else [imports]):
            try:
                self._import(Import.parse(entry), folder, importers)
            except ConfigError as error:
                raise (
                    error if error.where else _located(error, ("imports", index), places)
                ) from None
        own = {k: v for k, v in data.items() if k != "imports" and not str(k).startswith("when@")}
        self._merge(own, places)
        block = f"when@{self.environment.get('APP_ENV')}"
        if self.environment.get("APP_ENV") and data.get(block) is not None:
            inner = {path[1:]: place for path, place in places.items() if path[:1] == (block,)}
            self._add(data[block], inner, folder, importers)

    def _import(self, entry: Import, folder: Path, importers: tuple[Path, ...]) -> None:
        path = folder / entry.resource
        pattern = path.name.replace("**", "*")
        paths = sorted(path.parent.glob(pattern)) if "*" in pattern else [path]
        for path in paths:
            if path.exists() or not entry.ignore_errors:
                self._add_file(path, importers)

    def _merge(self, layer: dict[str, Any], places: dict[KeyPath, str]) -> None:
        framework = layer.pop("framework", None) or {}
        if not isinstance(framework, Mapping):
            raise _located(ConfigError("Expected `messenger:` under it."), ("framework",), places)
        if "messenger" in layer and "messenger" in framework:
            problem = "There is a `messenger:` under `framework:` as well. Merge the two."
            raise _located(ConfigError(problem), ("messenger",), places)
        layer |= framework
        if isinstance(layer.get("messenger"), Mapping):
            layer["messenger"] = self._mergeable(dict(layer["messenger"]))
        services = layer.get("services")
        self.data = merge(self.data, layer)
        if isinstance(services, Mapping):
            # A service with another class must not inherit the old one's arguments.
            self.data["services"] = {**self.data["services"], **services}
        for path, place in places.items():
            self._places[path[1:] if path[:1] == ("framework",) and path[1:] else path] = place

    def _mergeable(self, messenger: dict[str, Any]) -> dict[str, Any]:
        """A bare DSN keeps the transport's other settings, and subscribers add up."""
        if isinstance(transports := messenger.get("transports"), Mapping):
            messenger["transports"] = {
                name: {"dsn": value} if isinstance(value, str) else value
                for name, value in transports.items()
            }
        earlier = self.data.get("messenger")
        if isinstance(earlier, Mapping) and earlier.get("subscribers"):
            lists = (earlier["subscribers"], messenger.get("subscribers") or [])
            messenger["subscribers"] = [
                entry for it in lists for entry in (it if isinstance(it, list) else [it])
            ]
        return messenger


def _located(error: ConfigError, path: KeyPath, places: Mapping[KeyPath, str]) -> ConfigError:
    prefixes = (path[:length] for length in range(len(path), -1, -1))
    where = next((places[prefix] for prefix in prefixes if prefix in places), None)
    return ConfigError(
        error.problem, path=path, where=where or ".".join(map(str, path)).partition(":")[0]
    )
