"""Describes a messenger from its configuration alone."""

from functools import cached_property
from pathlib import Path
from typing import Any

from bridge.config.importing import import_object
from bridge.errors import ConfigError
from bridge.handlers.declaration import HandlerOptions
from bridge.messages import NamedMessage
from bridge.messenger import Messenger
from bridge.serializer.catalog import descendants
from bridge.text import qualified_name
from bridge.transports.base import Transport
from bridge.transports.in_memory import InMemoryTransport
from bridge.worker.source import Source

Row = dict[str, Any]


class Survey:
    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger

    @cached_property
    def classes(self) -> dict[str, type[NamedMessage]]:
        """By name: the classes that can be received, and those that a name or wildcard routes."""
        router = self._messenger.router
        for key in router.routes:
            if isinstance(key, str) and key.endswith(".*"):
                _import_messages_under(key.removesuffix(".*"))
        routed = {
            found.message_name: found
            for found in descendants(NamedMessage)
            if "message_name" in vars(found) and router.routes_of(found)
        }
        return routed | self._messenger.catalog.classes

    def sections(self, only_bus: str | None = None) -> dict[str, list[Row]]:
        messenger = self._messenger
        buses = [bus for bus in messenger.buses.values() if only_bus in (None, bus.name)]
        return {
            "buses": [
                {
                    "name": bus.name,
                    "default": bus is messenger.bus(),
                    "middleware": [qualified_name(it).rpartition(".")[2] for it in bus.middleware],
                }
                for bus in buses
            ],
            "handlers": [
                {
                    "bus": bus.name,
                    "message": _title(handler.message_class),
                    "handler": handler.name,
                    "options": _unusual(handler.options) + ["async"] * handler.is_async,
                }
                for bus in buses
                for handler in messenger.handlers[bus.name].all
                if not handler.name.startswith(("publish.", "import."))
            ],
            "routes": [
                {
                    "message": key if isinstance(key, str) else _title(key),
                    "transports": list(route.senders),
                    "only_unhandled": route.only_unhandled,
                }
                for key, route in messenger.router.routes.items()
            ],
            "transports": [_transport_row(source) for source in messenger.sources.values()],
            "events": messenger.publishing.event_map
            if messenger.settings.messenger.publish
            else [],
            "importers": [
                {
                    "name": name,
                    "source": it.config.source,
                    "table": it.config.writer.table,
                    "transport": it.config.transport,
                }
                for name, it in messenger.importers.items()
            ],
            "consumers": [
                {"name": name, **config.model_dump(include=_CONSUMER_KEYS)}
                for name, config in messenger.settings.messenger.consumers.items()
            ],
        }


_CONSUMER_KEYS = {"transports", "processes", "max_messages", "cron_run", "concurrency"}


def meeting_place(transport: Transport, root: Path) -> str:
    """Services meet on an exchange that they name, whatever their DSNs are in this environment."""
    topology = transport.topology
    if topology.is_selective or topology.exchange_options.name:
        return "exchanges"
    return f"memory of {root}" if isinstance(transport, InMemoryTransport) else transport.address


def _import_messages_under(prefix: str) -> None:
    """Only modules that declare a message, since importing others may start things."""
    try:
        found = import_object(prefix)
    except ConfigError as error:
        if error.__cause__:
            raise
        return  # It is a prefix of names, and no module.
    for folder in map(Path, getattr(found, "__path__", ())):
        for file in sorted(folder.rglob("*.py")):
            parts = file.relative_to(folder).with_suffix("").parts
            is_module = all(part.isidentifier() for part in parts) and "tests" not in parts
            if is_module and b"message_name =" in file.read_bytes():
                import_object(".".join([prefix, *parts]).removesuffix(".__init__"))


def _title(message_class: type) -> str:
    name = getattr(message_class, "message_name", None)
    return f"{name} ({qualified_name(message_class)})" if name else qualified_name(message_class)


def _unusual(options: HandlerOptions) -> list[str]:
    usual = vars(HandlerOptions(bus=options.bus, method=options.method))
    return [f"{name}={value}" for name, value in vars(options).items() if value != usual[name]]


def _transport_row(source: Source) -> Row:
    topology, outbox = source.transport.topology, source.sender.outbox
    return {
        "name": source.name,
        "broker": source.transport.address,
        "exchange": topology.exchange and f"{topology.exchange} ({topology.exchange_type})",
        "queues": [
            f"{name} <- {', '.join(queue.binding_keys)}" if queue.binding_keys else name
            for name, queue in topology.queues.items()
        ],
        "failures": [source.parking_places(queue)[0][1] for queue in source.queues],
        "outbox": outbox and outbox.name,
    }
