"""Finds the classes that a service may send, and where its transports meet those of others."""

from pathlib import Path

from bridge.config.dotted_paths import import_object
from bridge.errors import ConfigError
from bridge.messages import NamedMessage, descendants
from bridge.messenger import Messenger
from bridge.transports.base import Transport
from bridge.transports.in_memory import InMemoryTransport, UnknownTransport
from bridge.worker.source import Source


def known_classes(messenger: Messenger) -> dict[str, type[NamedMessage]]:
    """By name: the classes that can be received, and those that a name or wildcard routes."""
    router = messenger.router
    for key in router.routes:
        if isinstance(key, str) and key.endswith(".*"):
            _import_messages_under(key.removesuffix(".*"))
    routed = {
        found.message_name: found
        for found in descendants(NamedMessage)
        if "message_name" in vars(found) and router.routes_of(found)
    }
    return routed | messenger.catalog.classes


def meeting_place(transport: Transport, root: Path) -> str:
    """Services meet on an exchange that they name, whatever their DSNs are in this environment."""
    topology = transport.topology
    if topology.is_selective or topology.exchange_options.name:
        return "exchanges"
    is_named = topology.options.queue_name or topology.options.queues
    is_unset = isinstance(transport, UnknownTransport)
    if isinstance(transport, InMemoryTransport) and not (is_named and is_unset):
        return f"memory of {root}"
    return transport.address


def only_sends_to(messenger: Messenger, source: Source) -> bool:
    """Whether it is a plain queue, and the service handles none of what it sends there."""
    if source.transport.topology.is_selective:
        return False
    routed = [
        it
        for it in known_classes(messenger).values()
        if source.name in messenger.router.senders_of(it, is_handled=False)
    ]
    is_handled = any(bus.matching(it) for it in routed for bus in messenger.handlers.values())
    return bool(routed) and not is_handled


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
