from collections.abc import Callable, Sequence

from bridge.envelope import Envelope

CallNext = Callable[[Envelope], Envelope]
Middleware = Callable[[Envelope, CallNext], Envelope]


def chain(middleware: Sequence[Middleware]) -> CallNext:
    """One function that passes an envelope through all the middleware, in order."""
    if not middleware:
        return lambda envelope: envelope
    first, rest = middleware[0], chain(middleware[1:])
    return lambda envelope: first(envelope, rest)
