"""Declaring handlers, and finding those of a message."""

from bridge.handlers.declaration import Subscriber, handler

__all__ = ["Subscriber", "handler"]
