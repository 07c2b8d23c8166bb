"""What a worker tells its listeners. They run in the worker's own thread, one at a time."""

import inspect
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bridge.envelope import Envelope
from bridge.errors import ConfigError
from bridge.handlers.discovery import alternatives, type_hints
from bridge.text import qualified_name

if TYPE_CHECKING:
    from bridge.worker.worker import Worker

logger = logging.getLogger(__name__)

Listener = Callable[[Any], object]


@dataclass(frozen=True)
class WorkerEvent:
    #: Its `stop()` ends it cleanly.
    worker: "Worker"


@dataclass(frozen=True)
class WorkerStarted(WorkerEvent):
    transport_names: tuple[str, ...]


@dataclass(frozen=True)
class MessageReceived(WorkerEvent):
    transport_name: str
    envelope: Envelope


@dataclass(frozen=True)
class MessageHandled(WorkerEvent):
    transport_name: str
    envelope: Envelope
    #: How long its handlers took. For a batch handler, that is the time of the whole batch.
    seconds: float


@dataclass(frozen=True)
class MessageFailed(WorkerEvent):
    transport_name: str
    #: None if the message was never decoded.
    envelope: Envelope | None
    error: BaseException
    will_retry: bool
    seconds: float = 0


@dataclass(frozen=True)
class WorkerStopped(WorkerEvent):
    reason: str


def subscriptions_of(listener: Listener) -> list[tuple[type, Listener]]:
    """Pairs a listener with each kind of event that its parameter is annotated with."""
    function = listener if inspect.isroutine(listener) else type(listener).__call__
    hints = [hint for name, hint in type_hints(function).items() if name != "return"]
    kinds = alternatives(hints[0]) if hints else [WorkerEvent]
    are_events = set(kinds) <= {WorkerEvent, *WorkerEvent.__subclasses__()}
    if inspect.iscoroutinefunction(function) or not are_events:
        raise ConfigError("A listener is a plain function of one event from bridge.worker.events.")
    return [(kind, listener) for kind in kinds]


class Events:
    def __init__(self, worker: "Worker", listeners: Iterable[tuple[type, Listener]]) -> None:
        self._worker = worker
        kinds, subscribed = WorkerEvent.__subclasses__(), list(listeners)
        self._listeners = {
            kind: [listener for wanted, listener in subscribed if issubclass(kind, wanted)]
            for kind in kinds
        }

    def has_listeners(self, kind: type[WorkerEvent]) -> bool:
        return bool(self._listeners[kind])

    def emit(self, kind: type[WorkerEvent], *details: object) -> None:
        for listener in self._listeners[kind]:
            try:
                listener(kind(self._worker, *details))
            except Exception:
                # A listener only watches, so it must not decide a message's fate.
                logger.exception("The listener %s raised", qualified_name(listener))
