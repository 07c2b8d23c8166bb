"""Where a message goes: routing keys, topic rules, and the transports of each message."""

from bridge.routing.resolvers import (
    AppIdRoutingKeyResolver,
    ChainRoutingKeyResolver,
    LocaleRoutingKeyResolver,
    RoutingKeyResolver,
)

__all__ = [
    "AppIdRoutingKeyResolver",
    "ChainRoutingKeyResolver",
    "LocaleRoutingKeyResolver",
    "RoutingKeyResolver",
]
