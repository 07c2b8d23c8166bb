"""From a delivery to a task: the decoded envelope, its bus, and its handlers."""

from collections.abc import Mapping
from dataclasses import dataclass

from bridge import headers as names
from bridge.bus import MessageBus
from bridge.correlation import read_correlation
from bridge.envelope import Envelope
from bridge.errors import NoHandlerForMessage, UndecodableMessage
from bridge.handlers.discovery import Handler
from bridge.handlers.registry import HandlerRegistry
from bridge.messages import key_of
from bridge.routing.copies import handled_by, origin_of
from bridge.stamps import (
    BusNameStamp,
    MessageIdStamp,
    ReceivedStamp,
    RedeliveryStamp,
    RoutingKeyStamp,
    SkipHandlersStamp,
    TimeLimitStamp,
)
from bridge.transports.base import Delivery
from bridge.worker.feeder import Feeder
from bridge.worker.jobs import Task
from bridge.worker.settings import WorkerSettings
from bridge.worker.source import Source


@dataclass(frozen=True)
class Application:
    """The parts of a messenger that a worker needs."""

    buses: Mapping[str, MessageBus]
    default_bus: str
    handlers: Mapping[str, HandlerRegistry]
    sources: Mapping[str, Source]


class Intake:
    def __init__(
        self, application: Application, settings: WorkerSettings, time_limit: TimeLimitStamp
    ) -> None:
        self._application = application
        self._settings = settings
        self._stamps_of = {
            bus: (time_limit, BusNameStamp(name)) for name, bus in application.buses.items()
        }
        self._usual_bus = application.buses[settings.bus or application.default_bus]

    def read(self, feeder: Feeder, delivery: Delivery) -> tuple[Task, list[Handler]]:
        """Raises if the message cannot be handled as it is, so that a retry would not help."""
        source, queue, headers = feeder.source, delivery.queue, delivery.headers
        max_bytes = source.transport.topology.options.max_message_bytes
        if len(delivery.body) > max_bytes:
            raise UndecodableMessage(
                f"The message has {len(delivery.body)} bytes, and '{source.name}' takes "
                f"{max_bytes}. Raise the option max_message_bytes."
            )
        if names.SENT_TO_FAILURE_STAMP in headers:
            source = self._application.sources.get(origin_of(headers) or "", source)
            queue = str(headers.get(names.FAILED_QUEUE, queue))
        decoded = source.sender.serializer.decode(delivery.body, headers)
        bus = self._bus_of(decoded) if decoded.stamps else self._usual_bus
        received = ReceivedStamp(source.name, queue, headers)
        envelope = decoded.with_stamps(*_stamps_in(headers), received, *self._stamps_of[bus])
        registry = self._application.handlers[bus.name]
        handlers = registry.due(envelope)
        if not handlers and not registry.matching(type(envelope.message), source.name):
            raise self._no_handler(envelope, bus, source)
        task = Task(feeder, delivery, envelope, bus)
        if self._settings.concurrency > 1:
            task.ordering_key = key_of(envelope.message, "ordering_key")
        return task, handlers

    def _bus_of(self, envelope: Envelope) -> MessageBus:
        buses, stamp = self._application.buses, envelope.last(BusNameStamp)
        # Another service's bus names mean nothing here.
        if stamp and stamp.bus_name in buses and not self._settings.bus:
            return buses[stamp.bus_name]
        return self._usual_bus

    def _no_handler(self, envelope: Envelope, bus: MessageBus, source: Source) -> Exception:
        elsewhere = [
            name
            for name, registry in self._application.handlers.items()
            if registry.matching(type(envelope.message), source.name)
        ]
        problem = f"{envelope.message.message_name} has no handler on the bus '{bus.name}'."
        if elsewhere:
            # Not NoHandlerForMessage, so that `unknown_messages: ignore` does not drop it.
            return UndecodableMessage(
                f"{problem} It has one on '{elsewhere[0]}': set `bus: {elsewhere[0]}` on the "
                f"transport '{source.name}'."
            )
        return NoHandlerForMessage(f"{problem} List its handler's module under `subscribers:`.")


def _stamps_in(headers: names.Headers) -> list[object]:
    stamps: list[object] = []
    # An empty id would make the inbox take different messages for one.
    if headers.get(names.MESSAGE_ID) not in (None, ""):
        stamps.append(MessageIdStamp(str(headers[names.MESSAGE_ID])))
    if correlation := read_correlation(headers):
        stamps.append(correlation)
    if names.ROUTING_KEY in headers:
        stamps.append(RoutingKeyStamp(str(headers[names.ROUTING_KEY])))
    if names.REDELIVERY_STAMP in headers:
        stamps.append(RedeliveryStamp(names.retry_count(headers)))
    if names.HANDLED in headers:
        stamps.append(SkipHandlersStamp(handled_by(headers)))
    return stamps
