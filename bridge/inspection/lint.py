"""What can be found wrong without a broker, beyond what stops the configuration from loading."""

from collections.abc import Iterator
from typing import NamedTuple

from bridge.errors import UnsupportedMessage
from bridge.handlers import Subscriber
from bridge.handlers.discovery import declares_handlers
from bridge.inspection.discovery import known_classes
from bridge.messages import NamedMessage
from bridge.messenger import Messenger
from bridge.serializer import SymfonySerializer
from bridge.serializer.catalog import php_class_of
from bridge.text import qualified_name, suggest
from bridge.transports.in_memory import SyncTransport


class Finding(NamedTuple):
    level: str
    text: str


def findings_for(messenger: Messenger) -> Iterator[Finding]:
    classes = known_classes(messenger)
    for message_class in dict.fromkeys(classes.values()):
        yield from _check_message(messenger, message_class)
    yield from _idle_subscribers()
    for key in messenger.router.routes:
        if isinstance(key, str) and not key.endswith("*") and key not in classes:
            problem = f"The route '{key}' names no message that is known here."
            yield Finding("warning", f"{problem} {suggest(key, classes)}")
    for name, source in messenger.sources.items():
        topology = source.transport.topology
        for queue, options in topology.queues.items():
            if topology.exchange_type == "topic" and not options.binding_keys:
                problem = f"The queue '{queue}' of '{name}' has no binding_keys"
                yield Finding("warning", f"{problem}, so the topic exchange sends it nothing.")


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
