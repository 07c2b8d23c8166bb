import os
from collections.abc import Callable
from contextvars import ContextVar

from bridge.correlation import correlation_of
from bridge.envelope import Envelope
from bridge.errors import ConfigError, HandlerFailed
from bridge.middleware.base import CallNext, ChainedMiddleware
from bridge.middleware.stamp_checks import require_no_delay
from bridge.routing.outgoing import current_transaction
from bridge.stamps import DelayStamp, DispatchAfterCurrentBusStamp, HandledStamp
from bridge.text import qualified_name


class Deferred(list[tuple[Envelope, CallNext]]):
    """Messages that wait for a handler, or for the outermost dispatch, to finish."""

    __slots__ = ("is_open",)

    #: False once that has finished: a task that a handler started may outlive it.
    is_open: bool


deferred: ContextVar[Deferred | None] = ContextVar("deferred", default=None)
# Only the parent dispatches its list, so what a forked child added to it would be lost.
os.register_at_fork(after_in_child=lambda: deferred.set(None))

#: Stands in `deferred` while a handler runs on a bus that lacks this middleware.
NOBODY_WAITS = Deferred()
NOBODY_WAITS.is_open = False


class DispatchAfterCurrentBusMiddleware(ChainedMiddleware):
    def __init__(
        self,
        is_only_sent: Callable[[Envelope], bool],
        require_sendable: Callable[[Envelope], None],
    ) -> None:
        self._is_only_sent = is_only_sent
        self._require_sendable = require_sendable

    def before(self, call_next: CallNext) -> CallNext:
        def dispatch(envelope: Envelope) -> Envelope:
            waiting = deferred.get()
            if waiting is not None and waiting.is_open:
                return self._dispatch_nested(envelope, call_next, waiting)
            if waiting is NOBODY_WAITS:
                return dispatch_under_bare_bus(envelope)
            waiting = Deferred()
            waiting.is_open = True
            deferred.set(waiting)  # Once it is closed it counts as none, so it needs no reset.
            try:
                try:
                    handled = call_next(envelope)
                except HandlerFailed as failure:
                    # Handlers that succeeded will not run again, so what they deferred must go now.
                    if failure.envelope.last(HandledStamp):
                        _dispatch_all(waiting, envelope, failure.errors)
                    raise
                if waiting:
                    _dispatch_all(waiting, envelope, {})
                return handled
            finally:
                waiting.is_open = False
                waiting.clear()

        def dispatch_under_bare_bus(envelope: Envelope) -> Envelope:
            if envelope.last(DispatchAfterCurrentBusStamp):
                raise ConfigError(
                    "A DispatchAfterCurrentBusStamp needs the middleware "
                    "'dispatch_after_current_bus' on the bus of the running handler. Add it there."
                )
            token = deferred.set(None)
            try:
                return dispatch(envelope)
            finally:
                deferred.reset(token)

        return dispatch

    def _dispatch_nested(
        self, envelope: Envelope, call_next: CallNext, waiting: Deferred
    ) -> Envelope:
        if envelope.last(DispatchAfterCurrentBusStamp) is None:
            return call_next(envelope)
        if envelope.last(DelayStamp) and not self._is_only_sent(envelope):
            # Refused now, while the handler can still fail without having had its effect.
            require_no_delay(envelope)
        if current_transaction() and self._is_only_sent(envelope):
            # The transaction holds it back as well, and does not lose it in a crash.
            return call_next(envelope)
        self._require_sendable(envelope)
        if correlation := correlation_of(envelope):
            # The block that gave the id may have ended by the time that the message leaves.
            envelope = envelope.with_stamps(correlation)
        waiting.append((envelope, call_next))
        return envelope


def _dispatch_all(waiting: Deferred, unhandled: Envelope, earlier: dict[str, Exception]) -> None:
    errors: dict[str, Exception] = {}
    # The list grows as deferred messages defer others.
    for envelope, call_next in waiting:
        try:
            call_next(envelope)
        except HandlerFailed as failure:
            errors |= failure.errors
        except Exception as error:
            errors[f"dispatching {qualified_name(envelope.message)}"] = error
    if errors:
        # No handler counts as done: only running it again would bring the deferred message back.
        raise HandlerFailed(unhandled, earlier | errors) from next(iter(errors.values()))
