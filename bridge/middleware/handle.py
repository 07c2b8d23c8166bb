import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from contextlib import nullcontext
from functools import partial
from types import CoroutineType
from typing import Any

from bridge.awaiting import is_on_loop, off_loop, run_coroutine
from bridge.correlation import correlated
from bridge.envelope import Batch, Envelope
from bridge.errors import HandlerFailed, NoHandlerForMessage
from bridge.handlers.discovery import Handler
from bridge.handlers.registry import HandlerRegistry
from bridge.middleware.base import CallNext, ChainedMiddleware
from bridge.middleware.dispatch_after_current_bus import NOBODY_WAITS, Deferred, deferred
from bridge.middleware.stamp_checks import require_no_delay, require_use_of_transaction
from bridge.stamps import (
    CorrelationStamp,
    DelayStamp,
    HandledStamp,
    QueryStamp,
    ReceivedStamp,
    StampKinds,
    TimeLimitStamp,
    TransactionStamp,
)

logger = logging.getLogger(__name__)

#: For each type of extra parameter that a handler declares, what gives its value.
Suppliers = Mapping[Any, Callable[[Envelope], Any]]

_STEERS_HANDLING = StampKinds(TimeLimitStamp, DelayStamp, TransactionStamp, CorrelationStamp)


class HandleMiddleware(ChainedMiddleware):
    """Runs every handler of a message, even after one has raised."""

    def __init__(
        self,
        bus_name: str,
        handlers: HandlerRegistry,
        suppliers: Suppliers,
        allow_no_handlers: bool,
    ) -> None:
        self._bus_name = bus_name
        self._handlers = handlers
        self._suppliers = suppliers
        self._allow_no_handlers = allow_no_handlers
        self._reported_unhandled: set[str] = set()

    def before(self, call_next: CallNext) -> CallNext:
        def handle(envelope: Envelope) -> Envelope:
            handlers = self._handlers.due(envelope)
            if len(handlers) != 1:
                self._check_number(envelope, handlers)
            is_steered = False
            stamp: Any
            for stamp in envelope.stamps[::-1]:
                kind = _STEERS_HANDLING[type(stamp)]
                if kind is TimeLimitStamp:
                    # A worker runs the message, so the sender's stamps have had their effect.
                    return call_next(self._run(handlers, envelope, stamp))
                if kind is not None:
                    is_steered = True
            if is_steered:
                return call_next(self._run_as_stamped(handlers, envelope))
            return call_next(self._run(handlers, envelope, None))

        return handle

    def _run_as_stamped(self, handlers: list[Handler], envelope: Envelope) -> Envelope:
        """For a message that stays in the dispatching process, with stamps made for sending."""
        require_no_delay(envelope)
        require_use_of_transaction(envelope, handlers)
        correlation = envelope.last(CorrelationStamp)
        with correlated(correlation.correlation_id) if correlation else nullcontext():
            return self._run(handlers, envelope, None)

    def _run(
        self, handlers: list[Handler], envelope: Envelope, limit: TimeLimitStamp | None
    ) -> Envelope:
        errors: dict[str, Exception] = {}
        outer = deferred.get()
        if outer is not None and not outer.is_open:
            outer = None
        for handler in handlers:
            own = Deferred()
            own.is_open = True
            token = deferred.set(own if outer is not None else NOBODY_WAITS)
            try:
                result = self._call(handler, envelope, limit)
            except Exception as error:
                errors[handler.name] = error
            else:
                envelope = envelope.with_own_stamp(HandledStamp(handler.name, result))
                if own and outer is not None:
                    outer += own
            finally:
                own.is_open = False
                deferred.reset(token)
        if errors:
            raise HandlerFailed(envelope, errors) from next(iter(errors.values()))
        return envelope

    def _call(self, handler: Handler, envelope: Envelope, limit: TimeLimitStamp | None) -> Any:
        subject, function, options = envelope.message, handler.function, handler.options
        if options.batch_size:
            members = subject.members if isinstance(subject, Batch) else [envelope]
            subject = [member.message for member in members]
        if handler.needs:
            function = self._supplied(handler, envelope)
        seconds = options.timeout or (limit and limit.seconds)
        if limit and seconds and not handler.is_async:
            function = limit.guard(function, handler.name, seconds)
        is_in_the_way = not handler.is_async and is_on_loop()
        result = off_loop(function, subject) if is_in_the_way else function(subject)
        # A decorator can hide that a handler is async, and an unawaited one would count as done.
        if type(result) is CoroutineType:
            return run_coroutine(_limited(result, handler.name, seconds) if seconds else result)
        return result

    def _supplied(self, handler: Handler, envelope: Envelope) -> Callable[..., Any]:
        arguments = {name: self._suppliers[kind](envelope) for name, kind in handler.needs.items()}
        return partial(handler.function, **arguments)

    def _check_number(self, envelope: Envelope, handlers: list[Handler]) -> None:
        message = envelope.message
        name, is_query = message.message_name, envelope.last(QueryStamp)
        if is_query and handlers:
            raise NoHandlerForMessage(
                f"A query needs exactly one handler, and {name} has {len(handlers)}: "
                f"{', '.join(handler.name for handler in handlers)}. Use dispatch instead."
            )
        received = envelope.last(ReceivedStamp)
        if self._handlers.matching(type(message), received.transport_name if received else None):
            return
        if is_query:
            raise NoHandlerForMessage(
                f"{name} has no handler on the bus '{self._bus_name}', and a query is never sent, "
                "even if it has a route. List its handler's module under `subscribers:`, or use "
                "dispatch, which returns no result."
            )
        if not self._allow_no_handlers:
            raise NoHandlerForMessage(
                f"{name} has no handler on the bus '{self._bus_name}'. List its handler's module "
                "under `subscribers:`, or route the message to a transport."
            )
        if name not in self._reported_unhandled:
            self._reported_unhandled.add(name)
            logger.warning("%s has neither a handler nor a route, so it goes nowhere.", name)


async def _limited(coroutine: Coroutine[Any, Any, Any], name: str, seconds: float) -> Any:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await coroutine
    except TimeoutError:
        if limit.expired():
            raise TimeoutError(f"{name} was cancelled after {seconds:g} s") from None
        raise
