from bridge.envelope import Envelope
from bridge.middleware.base import CallNext
from bridge.routing.resolvers import RoutingKeyResolver
from bridge.stamps import ReceivedStamp, RoutingKeyStamp


class RoutingKeyMiddleware:
    """Gives an outgoing message the resolver's key, unless the caller gave it one."""

    def __init__(self, resolver: RoutingKeyResolver) -> None:
        self.resolver = resolver

    def __call__(self, envelope: Envelope, call_next: CallNext) -> Envelope:
        if envelope.last(ReceivedStamp) is None and envelope.last(RoutingKeyStamp) is None:
            key = self.resolver.resolve(envelope.message)
            envelope = envelope.with_stamps(RoutingKeyStamp(key))
        return call_next(envelope)
