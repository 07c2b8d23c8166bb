"""Every error that the package raises, and the two that handlers raise to steer retries."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bridge.text import SECOND, AnyDuration, describe, duration_in, redact, suggest

if TYPE_CHECKING:
    from bridge.envelope import Envelope


class BridgeError(Exception):
    """The base of all our errors."""


class ConfigError(BridgeError):
    """The configuration, or a class that it names, is wrong.

    `path` holds the keys that lead to the mistake. The loader turns it into a file and a line.
    """

    def __init__(self, problem: str, *, path: Sequence[str | int] = (), where: str = "") -> None:
        self.problem = redact(problem)
        self.path = tuple(path)
        self.where = where
        super().__init__(f"{where}: {self.problem}" if where else self.problem)


class UnsupportedMessage(BridgeError):
    """The object cannot be dispatched."""


class InvalidMessage(UnsupportedMessage):
    """A field is wrong, a limit is passed, or a stamp cannot take effect. Nothing was sent."""


class NoHandlerForMessage(BridgeError):
    """Nothing on this bus handles the message."""


class NoSenderForMessage(BridgeError):
    """The message has no route, and its bus sets `allow_no_senders: false`."""


class UndecodableMessage(BridgeError):
    """Received bytes do not make a message."""


class UnknownMessage(UndecodableMessage):
    """No class is mapped to the name of a received message."""


class HandlerFailed(BridgeError):
    """At least one handler raised.

    `errors` maps handler names to what they raised. `envelope` has a `HandledStamp` for each
    handler that succeeded, and a retry leaves those handlers out.
    """

    def __init__(self, envelope: "Envelope", errors: Mapping[str, Exception]) -> None:
        self.envelope = envelope
        self.errors = dict(errors)
        reasons = "; ".join(f"{name} raised {describe(error)}" for name, error in errors.items())
        super().__init__(f"Handling {envelope.message.message_name} failed: {reasons}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.envelope, self.errors)


class TransportError(BridgeError):
    """A broker could not be reached, or did not confirm in time.

    From `dispatch_many`, the first `confirmed` messages are safe. `unconfirmed` lists the others
    that were taken from the iterable; some of those may have arrived all the same.
    """

    confirmed = 0
    unconfirmed: Sequence[Any] = ()

    def __init__(self, problem: str) -> None:
        super().__init__(redact(problem))


class MessageRejected(TransportError):
    """The broker is up but will not take this message, so sending it again cannot help."""


class TransportMisconfigured(TransportError):
    """The broker is up but refuses our login, or its queues are not as configured."""


class UnrecoverableError(BridgeError):
    """Raise this in a handler to park the message without a retry."""


class RecoverableError(BridgeError):
    """Raise this in a handler to retry past `max_retries`, optionally after a given time."""

    retry_after: float | None = None

    def __init__(self, *args: object, retry_after: AnyDuration | None = None) -> None:
        super().__init__(*args)
        try:
            if retry_after is not None:
                self.retry_after = float(duration_in(SECOND, retry_after))
        except ValueError as error:
            raise ValueError(f"retry_after cannot be {retry_after!r}: {error}.") from None


class Postponed(RecoverableError):
    """Something that the handler needs is down. The message waits, and is never parked."""


def require_known(kind: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        raise ConfigError(f"There is no {kind} '{name}'. {suggest(name, known)}")
    return name
