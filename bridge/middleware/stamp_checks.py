"""Refuses a stamp that could have no effect on the way that its message takes."""

from collections.abc import Mapping, Sequence

from bridge.envelope import Envelope
from bridge.errors import ConfigError, InvalidMessage
from bridge.handlers.discovery import Handler
from bridge.middleware.base import CallNext
from bridge.routing.outgoing import current_transaction
from bridge.routing.sender import Sender
from bridge.stamps import (
    DelayStamp,
    DispatchAfterCurrentBusStamp,
    PriorityStamp,
    ReceivedStamp,
    TransactionStamp,
    TransportNamesStamp,
)


class MissingMiddlewareCheck:
    """For a bus that lists its own middleware, and leaves out one that acts on a stamp."""

    def __init__(self, bus_name: str, missing: Mapping[type, str]) -> None:
        self._bus_name = bus_name
        self._missing = missing

    def __call__(self, envelope: Envelope, call_next: CallNext) -> Envelope:
        for kind, middleware in self._missing.items():
            if envelope.last(kind) is not None:
                raise ConfigError(
                    f"A {kind.__name__} needs the middleware '{middleware}'. Add it to the bus "
                    f"'{self._bus_name}', or leave the stamp out."
                )
        return call_next(envelope)


def require_no_delay(envelope: Envelope, sync_name: str | None = None) -> None:
    """For a message that is about to be handled in this process, where nothing can hold it."""
    stamp = envelope.last(DelayStamp)
    if stamp is None or not stamp.delay:
        return
    if sync_name:
        cause = f"'{sync_name}' is sync:// and handles it at once"
    else:
        cause = "no route sends it away from this process"
    raise InvalidMessage(
        f"{envelope.message.message_name} has a delay of {stamp.delay} ms, but {cause}. Under "
        "`routing:`, send it only to transports that have a queue, or leave the DelayStamp out."
    )


def require_no_new_delay(envelope: Envelope) -> None:
    """A received envelope that is dispatched again is handled again, whatever its route."""
    is_delayed = False
    for stamp in reversed(envelope.stamps):
        if isinstance(stamp, TransportNamesStamp):
            return
        if isinstance(stamp, DelayStamp) and stamp.delay:
            is_delayed = True
        if isinstance(stamp, ReceivedStamp) and is_delayed:
            raise InvalidMessage(
                "This envelope was received, so it would be handled at once despite the "
                "DelayStamp. Dispatch envelope.message, or raise RecoverableError(retry_after=...)."
            )


def require_fit_for_query(envelope: Envelope) -> None:
    for stamp in envelope.stamps:
        is_delay = isinstance(stamp, DelayStamp) and stamp.delay > 0
        if is_delay or isinstance(stamp, TransportNamesStamp | DispatchAfterCurrentBusStamp):
            raise InvalidMessage(
                f"A query is answered here and at once, so it takes no {type(stamp).__name__}. "
                "Leave the stamp out, or use dispatch."
            )


def require_use_of_transaction(envelope: Envelope, handlers: Sequence[Handler]) -> None:
    """Without the transaction middleware, only a handler that asks for the session is in it."""
    if not handlers or envelope.last(TransactionStamp) is None or current_transaction():
        return
    if any(handler.takes_session or Envelope in handler.needs.values() for handler in handlers):
        return
    raise InvalidMessage(
        f"{envelope.message.message_name} has a TransactionStamp, but would be handled at once, "
        "even if that transaction rolls back. Route it to a transport with an outbox, or give its "
        "bus `middleware: [transaction]` to run its handlers in the transaction."
    )


def require_priorities(envelope: Envelope, senders: Sequence[Sender]) -> None:
    stamp = envelope.last(PriorityStamp)
    if stamp is None or not stamp.priority or any(sender.has_priorities for sender in senders):
        return
    names = " or ".join(f"'{sender.name}'" for sender in senders)
    raise InvalidMessage(
        f"{envelope.message.message_name} has a PriorityStamp, but no queue of {names} has "
        "priorities. Those need RabbitMQ, and `arguments: {x-max-priority: 10}` on the queue. On "
        "any broker, send urgent messages to a transport of their own, and consume that first."
    )
