"""Middleware is any callable `(envelope, call_next) -> Envelope`."""

from bridge.middleware.base import CallNext, Middleware
from bridge.middleware.logging import LoggingMiddleware
from bridge.middleware.routing_key import RoutingKeyMiddleware

__all__ = ["CallNext", "LoggingMiddleware", "Middleware", "RoutingKeyMiddleware"]
