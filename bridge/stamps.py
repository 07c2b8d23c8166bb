"""Facts attached to a message on its way. The first group is for callers to add.

Those that are made for every message are not frozen, which would make them slow to build.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from bridge.errors import InvalidMessage
from bridge.text import MILLISECOND, AnyDuration, duration_in

MAX_DELAY = timedelta(days=366)
MAX_DELAY_MS = MAX_DELAY // timedelta(milliseconds=1)


class StampKinds(dict[type, type | None]):
    """For a stamp's class, the one of these kinds that it is or inherits, or else None.

    Loops that every message crosses use it, since a look-up is quicker than `isinstance`.
    """

    def __init__(self, *kinds: type) -> None:
        self._kinds = kinds

    def __missing__(self, stamp_class: type) -> type | None:
        inherited = (kind for kind in self._kinds if issubclass(stamp_class, kind))
        self[stamp_class] = next(inherited, None)
        return self[stamp_class]


@dataclass(frozen=True, slots=True, init=False)
class DelayStamp:
    """Deliver no earlier than `delay` milliseconds from now."""

    delay: int

    def __init__(self, delay: AnyDuration) -> None:
        try:
            milliseconds = duration_in(MILLISECOND, delay)
        except ValueError:
            milliseconds = None
        if not isinstance(milliseconds, int | float) or not milliseconds <= MAX_DELAY_MS:
            raise InvalidMessage(
                f"{delay!r} is no usable delay. Give milliseconds, a timedelta or text such as "
                f"'90s', of at most {MAX_DELAY.days} days."
            )
        object.__setattr__(self, "delay", math.ceil(max(milliseconds, 0)))


@dataclass(unsafe_hash=True, slots=True)
class RoutingKeyStamp:
    """The key that the exchange routes by."""

    routing_key: str


@dataclass(frozen=True, slots=True)
class HeadersStamp:
    """Plain headers to send with the message."""

    headers: Mapping[str, str | int | float | bool]


@dataclass(frozen=True, slots=True)
class PriorityStamp:
    """0 to 255, higher first, for RabbitMQ queues that declare `x-max-priority`."""

    priority: int

    def __post_init__(self) -> None:
        if self.priority not in range(256):
            raise InvalidMessage(f"The priority {self.priority!r} is not one of 0 to 255.")


@dataclass(frozen=True, slots=True)
class TransportNamesStamp:
    """Send to these transports, whatever the routing says."""

    transport_names: str | Sequence[str]

    def __post_init__(self) -> None:
        if not isinstance(self.transport_names, Collection) or not self.transport_names:
            raise InvalidMessage(
                f"{self.transport_names!r} names no transport. Give a name or a list of names. To "
                "have the message handled at once, name a sync:// transport."
            )


@dataclass(frozen=True, slots=True)
class DispatchAfterCurrentBusStamp:
    """Hold the message until the handler that dispatches it, and its bus, have finished."""


@dataclass(frozen=True, slots=True)
class TransactionStamp:
    """Store the message in this SQLAlchemy session's or connection's transaction."""

    session: Any

    def __post_init__(self) -> None:
        if self.session is None:
            raise InvalidMessage(
                "A TransactionStamp needs a session or connection, and was given None. To send "
                "at once, leave the stamp out."
            )


@dataclass(unsafe_hash=True, slots=True)
class MessageIdStamp:
    """The same on every copy and retry. It is generated on sending, unless you give one."""

    message_id: str


@dataclass(unsafe_hash=True, slots=True)
class CorrelationStamp:
    """Ties together the messages that followed from one. It is passed on by itself."""

    #: The id of the first message in the chain, unless you gave another.
    correlation_id: str
    #: The id of the message whose handler sent this one.
    causation_id: str | None = None


@dataclass(frozen=True, slots=True)
class BusNameStamp:
    bus_name: str


@dataclass(frozen=True, slots=True)
class SentStamp:
    transport_name: str


@dataclass(unsafe_hash=True, slots=True)
class ReceivedStamp:
    """The message came from a transport, so it is handled here and not sent again."""

    transport_name: str
    queue: str
    headers: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class RedeliveryStamp:
    retry_count: int


@dataclass(unsafe_hash=True, slots=True)
class HandledStamp:
    handler_name: str
    result: Any


@dataclass(frozen=True, slots=True)
class SkipHandlersStamp:
    """These handlers must not run: they already have, or they get the message in a batch."""

    handler_names: frozenset[str]


@dataclass(frozen=True, slots=True)
class QueryStamp:
    """The caller waits for the result of the one local handler."""


@dataclass(frozen=True, slots=True)
class TimeLimitStamp:
    """A worker is running the message, and enforces time limits."""

    #: The limit for handlers that set none.
    seconds: float | None
    #: Wraps a sync handler, given its name and limit, so that an overrun ends the process.
    guard: Callable[[Callable[..., Any], str, float], Callable[..., Any]]
