"""Which message, or which request, led to the one that is being sent."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from bridge import headers as names
from bridge.envelope import Envelope
from bridge.stamps import CorrelationStamp, MessageIdStamp

#: What a worker is handling in this thread or task.
cause: ContextVar[Envelope | None] = ContextVar("cause", default=None)

_MAX_ID_BYTES = 255


@contextmanager
def correlated(correlation_id: object) -> Iterator[None]:
    """Give this id, such as a request's, to what is sent in the block and to all that follows."""
    stamp = CorrelationStamp(_usable(correlation_id))
    token = cause.set((cause.get() or Envelope(None)).with_stamps(stamp))
    try:
        yield
    finally:
        cause.reset(token)


def correlation_of(outgoing: Envelope) -> CorrelationStamp | None:
    """None for the first message of a chain, whose own id serves."""
    given, origin = outgoing.last(CorrelationStamp), cause.get()
    if origin is None or (given and given.causation_id):
        return given
    correlation, origin_id = given or origin.last(CorrelationStamp), origin.last(MessageIdStamp)
    if correlation is None:
        return None
    causation_id = _usable(origin_id.message_id) if origin_id else None
    return CorrelationStamp(_usable(correlation.correlation_id), causation_id)


def read_correlation(headers: Mapping[str, Any]) -> CorrelationStamp | None:
    correlation_id = headers.get(names.CORRELATION_ID) or headers.get(names.MESSAGE_ID)
    if not correlation_id:
        return None
    causation_id = headers.get(names.CAUSATION_ID)
    return CorrelationStamp(str(correlation_id), str(causation_id) if causation_id else None)


def log_fields(message_name: str, headers: Mapping[str, Any]) -> dict[str, str]:
    stamp = read_correlation(headers)
    fields = {
        "message_name": message_name,
        "message_id": headers.get(names.MESSAGE_ID),
        "correlation_id": stamp and stamp.correlation_id,
        "causation_id": stamp and stamp.causation_id,
    }
    return {name: _usable(value) for name, value in fields.items() if value}


def _usable(foreign_id: object) -> str:
    """Another program chose it, and no choice of theirs may make our own sends fail."""
    text = str(foreign_id)
    if not (text.isascii() and text.isprintable()):
        text = ascii(text)[1:-1]
    return text[:_MAX_ID_BYTES]
