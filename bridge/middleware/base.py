from collections.abc import Callable, Sequence
from inspect import isroutine

from bridge.envelope import Envelope
from bridge.errors import ConfigError
from bridge.text import qualified_name

CallNext = Callable[[Envelope], Envelope]
Middleware = Callable[[Envelope, CallNext], Envelope]


def chain(middleware: Sequence[Middleware]) -> CallNext:
    """One function that passes an envelope through all the middleware, in order."""
    if not middleware:
        return lambda envelope: envelope
    first, rest = middleware[0], chain(middleware[1:])
    # Python calls a bound method twice as fast as it calls the object.
    run: Middleware = first if isroutine(first) else first.__call__  # type: ignore[operator]

    def call(envelope: Envelope) -> Envelope:
        if (result := run(envelope, rest)) is None:
            raise ConfigError(f"{qualified_name(first)} must `return call_next(envelope)`.")
        return result

    return call
