"""Describes a messenger from its configuration alone."""

from typing import Any

from bridge.handlers.declaration import HandlerOptions
from bridge.messenger import Messenger
from bridge.text import qualified_name
from bridge.worker.source import Source

Row = dict[str, Any]


class Survey:
    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger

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
