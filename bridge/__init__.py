"""A message bus in the style of Symfony Messenger.

Names are imported on first use, so that `messenger --help` does not pay for pydantic.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bridge.bus import MessageBus
    from bridge.correlation import correlated
    from bridge.envelope import Envelope
    from bridge.errors import (
        BridgeError,
        ConfigError,
        HandlerFailed,
        InvalidMessage,
        MessageRejected,
        NoHandlerForMessage,
        NoSenderForMessage,
        RecoverableError,
        TransportError,
        UnrecoverableError,
        UnsupportedMessage,
    )
    from bridge.handlers import Subscriber, handler
    from bridge.messages import NamedMessage, NamedModel
    from bridge.messenger import Messenger

__all__ = [
    "BridgeError",
    "ConfigError",
    "Envelope",
    "HandlerFailed",
    "InvalidMessage",
    "MessageBus",
    "MessageRejected",
    "Messenger",
    "NamedMessage",
    "NamedModel",
    "NoHandlerForMessage",
    "NoSenderForMessage",
    "RecoverableError",
    "Subscriber",
    "TransportError",
    "UnrecoverableError",
    "UnsupportedMessage",
    "correlated",
    "handler",
]

_LIGHTEST_FIRST = ("errors", "messages", "envelope", "correlation", "handlers", "bus", "messenger")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _LIGHTEST_FIRST:
            if found := getattr(import_module(f"bridge.{module}"), name, None):
                globals()[name] = found
                return found
    raise AttributeError(f"module 'bridge' has no attribute {name!r}")
