"""What can be found wrong without a broker, beyond what stops the configuration from loading."""

from collections.abc import Iterator, Mapping

from bridge.config.buses import may_open_session, session_advice
from bridge.errors import UnsupportedMessage
from bridge.handlers import Subscriber
from bridge.handlers.discovery import Handler, declares_handlers
from bridge.inspection.discovery import known_classes
from bridge.inspection.findings import Finding
from bridge.inspection.transport_lint import transport_findings
from bridge.messages import NamedMessage
from bridge.messenger import Messenger
from bridge.serializer import SymfonySerializer
from bridge.serializer.catalog import php_class_of
from bridge.serializer.fidelity import problems_of
from bridge.text import closest, qualified_name, suggest
from bridge.transports.in_memory import SyncTransport

__all__ = ["Finding", "findings_for"]


def findings_for(messenger: Messenger) -> Iterator[Finding]:
    classes = known_classes(messenger)
    for message_class in dict.fromkeys(classes.values()):
        yield from _check_message(messenger, message_class)
        for problem in problems_of(message_class):
            yield Finding("warning", problem)
    yield from _idle_subscribers()
    yield from _idle_routes(messenger, classes)
    yield from _handlers_without_messages(messenger)
    yield from _handlers_without_sessions(messenger)
    yield from transport_findings(messenger)


def _idle_routes(
    messenger: Messenger, classes: Mapping[str, type[NamedMessage]]
) -> Iterator[Finding]:
    names = [known.message_name for known in classes.values()]
    spellings = names + [qualified_name(known) for known in classes.values()]
    for key in messenger.router.routes:
        if isinstance(key, type):
            if not any(issubclass(known, key) for known in classes.values()):
                problem = (
                    f"The route '{qualified_name(key)}' matches no message that is known here."
                )
                yield Finding("warning", f"{problem} Route a message class, or a base of some.")
        elif key.endswith(".*"):
            if not any(spelling.startswith(key.removesuffix("*")) for spelling in spellings):
                problem = f"The route '{key}' matches no message that is known here."
                yield Finding("warning", f"{problem} {_wildcard_advice(key, spellings)}")
        elif key != "*" and key not in names:
            problem = f"The route '{key}' names no message that is known here."
            yield Finding("warning", f"{problem} {suggest(key, names)}")


def _wildcard_advice(key: str, spellings: list[str]) -> str:
    depth = key.count(".")
    wildcards = {".".join([*spelling.split(".")[:depth], "*"]) for spelling in spellings}
    if close := closest(key, wildcards):
        return f"Did you mean '{close}'?"
    return "Correct it, or list the module of its messages under `subscribers:`."


def _handlers(messenger: Messenger) -> list[Handler]:
    registries = messenger.handlers.values()
    return list({handler.name: handler for bus in registries for handler in bus.all}.values())


def _handlers_without_messages(messenger: Messenger) -> Iterator[Finding]:
    for handler in _handlers(messenger):
        name = handler.options.from_transport
        if name and not messenger.source(name).queues:
            problem = f"The handler {handler.name} listens to '{name}', which only sends."
            yield Finding("warning", f"{problem} Set from_transport to one that has queues.")


def _handlers_without_sessions(messenger: Messenger) -> Iterator[Finding]:
    for handler in _handlers(messenger):
        if not handler.takes_session:
            continue
        its_buses = [name for name, bus in messenger.handlers.items() if handler in bus.all]
        lacking = [name for name in its_buses if not may_open_session(messenger.bus(name))]
        if lacking == its_buses:
            yield Finding("error", session_advice(handler, lacking[0]))
            continue
        for name in _buses_that_receive(messenger, handler.options.from_transport):
            if name in lacking:
                yield Finding("warning", session_advice(handler, name))


def _buses_that_receive(messenger: Messenger, only_transport: str | None) -> list[str]:
    """Where a message lands unless its sender chose a bus."""
    default = messenger.settings.default_bus
    buses = []
    for name in [only_transport] if only_transport else messenger.consumable:
        source = messenger.source(name)
        if not source.is_outbox:
            buses.append(getattr(source.sender.serializer, "bus_name", default))
    return list(dict.fromkeys(buses)) or [default]


def _idle_subscribers(base: type[Subscriber] = Subscriber) -> Iterator[Finding]:
    for subscriber in base.__subclasses__():
        yield from _idle_subscribers(subscriber)
        if not subscriber.__subclasses__() and not declares_handlers(subscriber):
            problem = f"{qualified_name(subscriber)} handles nothing."
            yield Finding("warning", f"{problem} Give it __call__ or handled_messages.")


def _check_message(messenger: Messenger, message_class: type[NamedMessage]) -> Iterator[Finding]:
    name, routes = message_class.message_name, messenger.router.routes_of(message_class)
    for bus, registry in messenger.handlers.items():
        handlers = registry.matching(message_class)
        skipped = [sender for route in routes if route.only_unhandled for sender in route.senders]
        if handlers and skipped:
            yield Finding(
                "note",
                f"{name} stays local on {bus}: {handlers[0].name} handles it, so only_unhandled "
                f"keeps it from {', '.join(skipped)}.",
            )
    for sender in messenger.router.senders_of(message_class, is_handled=False):
        source = messenger.sources[sender]
        if isinstance(source.transport, SyncTransport):
            continue
        serializer = source.sender.bare_serializer
        try:
            if hasattr(serializer, "codec"):
                serializer.codec(message_class)
        except UnsupportedMessage as error:
            yield Finding("error", str(error))
        is_for_php = messenger.settings.messenger.transports[sender].peer == "symfony"
        if (
            is_for_php
            and isinstance(serializer, SymfonySerializer)
            and not php_class_of(message_class)
        ):
            yield Finding(
                "error", f"{name} goes to Symfony through '{sender}'. Give it a php_class."
            )
