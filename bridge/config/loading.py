"""The configuration, with its placeholders filled in and its keys validated."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from bridge.config.placeholders import Placeholders
from bridge.config.schema import BusConfig, Config, TransportConfig
from bridge.config.services import mark_references
from bridge.config.tree import ConfigTree
from bridge.errors import ConfigError, require_known
from bridge.extras import needing_extras
from bridge.serializer.formats import IMPLICIT_BUS, SYMFONY_FORMAT
from bridge.transports.dsn import Dsn

if TYPE_CHECKING:
    from bridge.transports.sql.database import Database

EVENTS_MAPPING = "messenger.bridge.subscriber_events_mapping"


class Settings:
    def __init__(self, tree: ConfigTree) -> None:
        self.tree = tree
        self.root = tree.root
        if str(self.root) not in sys.path:
            sys.path.insert(0, str(self.root))
        with tree.at():
            rest = dict(tree.data)
            parameters = Config.parse({"parameters": rest.pop("parameters", None)}).parameters
            placeholders = Placeholders(parameters, tree.environment, self.root)
            if isinstance(services := rest.get("services"), Mapping):
                rest["services"] = {name: _with_references(it) for name, it in services.items()}
            config = Config.parse(placeholders.resolve(rest))
            self.events_mapping = parameters.get(EVENTS_MAPPING) and placeholders.parameter(
                EVENTS_MAPPING
            )
        self.services = config.services
        self.rate_limiters = config.rate_limiter
        self.messenger = config.messenger
        self.buses = config.messenger.buses or {IMPLICIT_BUS: BusConfig()}
        with self.at("default_bus"):
            self.default_bus = self._default_bus()

    def at(self, *path: Any) -> AbstractContextManager[None]:
        """Locate errors at a key under `messenger:`."""
        return self.tree.at("messenger", *path)

    def connection_url(self, name: str) -> str:
        urls = self.messenger.connections
        return urls[require_known("entry under `connections:` named", name, urls)]

    def provide_queue(self, name: str, connection: str) -> None:
        """A transport that is named and not declared is a queue on the connection."""
        self.connection_url(connection)
        dsn, options = f"doctrine://{connection}", {"queue_name": name}
        default = TransportConfig(dsn=dsn, options=options, serializer=SYMFONY_FORMAT)
        self.messenger.transports.setdefault(name, default)

    def open_database(self, connection: str) -> "Database":
        from bridge.transports.sql.database import Database

        with needing_extras("This DSN"):
            return Database(Dsn.parse(self.connection_url(connection)), self.root)

    def _default_bus(self) -> str:
        name = self.messenger.default_bus
        if name is None and len(self.buses) > 1:
            raise ConfigError(
                f"With several buses, set default_bus to one of: {', '.join(self.buses)}."
            )
        return require_known("bus", name or next(iter(self.buses)), self.buses)


def _with_references(service: Any) -> Any:
    if isinstance(service, Mapping) and "arguments" in service:
        return {**service, "arguments": mark_references(service["arguments"])}
    return service
