from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from bridge.envelope import Envelope
from bridge.errors import ConfigError
from bridge.text import qualified_name

CallNext = Callable[[Envelope], Envelope]
Middleware = Callable[[Envelope, CallNext], Envelope]


class ChainedMiddleware(ABC):
    """Middleware of our own. Every message crosses four, so they join the chain directly."""

    @abstractmethod
    def before(self, call_next: CallNext) -> CallNext: ...

    def __call__(self, envelope: Envelope, call_next: CallNext) -> Envelope:
        return self.before(call_next)(envelope)


def chain(middleware: Sequence[Middleware]) -> CallNext:
    """One function that passes an envelope through all the middleware, in order."""
    if not middleware:
        return lambda envelope: envelope
    first, rest = middleware[0], chain(middleware[1:])
    if isinstance(first, ChainedMiddleware):
        return first.before(rest)

    def call(envelope: Envelope) -> Envelope:
        if (result := first(envelope, rest)) is None:
            raise ConfigError(f"{qualified_name(first)} must `return call_next(envelope)`.")
        return result

    return call
