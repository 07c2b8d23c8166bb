"""OpenTelemetry spans, by its conventions for messaging."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from bridge.correlation import correlation_of
from bridge.envelope import Batch, Envelope
from bridge.errors import HandlerFailed
from bridge.middleware.base import CallNext
from bridge.routing.outgoing import Outgoing, current_transaction
from bridge.routing.sender import Sender
from bridge.stamps import (
    CorrelationStamp,
    DispatchAfterCurrentBusStamp,
    HeadersStamp,
    MessageIdStamp,
    ReceivedStamp,
    RedeliveryStamp,
    RoutingKeyStamp,
)
from bridge.text import qualified_name, redact, shorten

_SYSTEMS = {"amqp": "rabbitmq", "amqps": "rabbitmq", "rediss": "redis"}
_LEAVES_LATER = (Outgoing, DispatchAfterCurrentBusStamp)


class TracingMiddleware:
    """The context travels in plain headers, which retries and the outbox keep."""

    def __init__(
        self, senders: Mapping[str, Sender], transport_names: Callable[[Envelope], list[str]]
    ) -> None:
        self._senders = senders
        self._transport_names = transport_names
        self._tracer = trace.get_tracer("messenger-bridge")
        self._brokers = {name: _broker_of(it.transport.address) for name, it in senders.items()}

    def __call__(self, envelope: Envelope, call_next: CallNext) -> Envelope:
        if received := envelope.last(ReceivedStamp):
            return self._process(envelope, call_next, received)
        if transport_names := self._transport_names(envelope):
            return self._send(envelope, call_next, self._senders[transport_names[0]])
        with self._span(f"handle {envelope.message.message_name}", SpanKind.INTERNAL, {}):
            return call_next(envelope)

    def _send(self, envelope: Envelope, call_next: CallNext, sender: Sender) -> Envelope:
        topology = sender.transport.topology
        destination = topology.exchange or next(iter(topology.queues))
        is_held = any(isinstance(stamp, _LEAVES_LATER) for stamp in envelope.stamps)
        operation = "create" if is_held or sender.outbox or current_transaction() else "send"
        attributes = self._attributes(operation, sender.name, destination, envelope)
        with self._span(f"{operation} {destination}", SpanKind.PRODUCER, attributes) as span:
            carrier: dict[str, str] = {}
            propagate.inject(carrier)
            sent = call_next(envelope.with_stamps(HeadersStamp(carrier)))
            if span.is_recording():
                key = sent.last(RoutingKeyStamp)
                routing_key = key.routing_key if key else sender.default_key(sent.message)
                span.set_attributes(_ids(sent, correlation_of(sent), routing_key, attributes))
            return sent

    def _process(
        self, envelope: Envelope, call_next: CallNext, received: ReceivedStamp
    ) -> Envelope:
        attributes = self._attributes("process", received.transport_name, received.queue, envelope)
        if isinstance(envelope.message, Batch):
            origins = [_origin_of(member) for member in envelope.message.members]
            attributes["messaging.batch.message_count"] = len(origins)
            parent = context.Context()
        else:
            origins = [parent := _origin_of(envelope)]
            key, retry = envelope.last(RoutingKeyStamp), envelope.last(RedeliveryStamp)
            correlation = envelope.last(CorrelationStamp)
            attributes |= _ids(envelope, correlation, key.routing_key if key else None, attributes)
            attributes["messenger.retry_count"] = retry.retry_count if retry else 0
        creators = (trace.get_current_span(origin).get_span_context() for origin in origins)
        links = [Link(creator) for creator in creators if creator.is_valid]
        # Attached, and not only given as the parent, so that handlers see the baggage too.
        token = context.attach(parent)
        try:
            with self._span(f"process {received.queue}", SpanKind.CONSUMER, attributes, links):
                return call_next(envelope)
        finally:
            context.detach(token)

    def _attributes(
        self, operation: str, transport_name: str, destination: str, envelope: Envelope
    ) -> dict[str, Any]:
        return self._brokers[transport_name] | {
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": destination,
            "messenger.message.name": envelope.message.message_name,
        }

    @contextmanager
    def _span(
        self, name: str, kind: SpanKind, attributes: dict[str, Any], links: list[Link] | None = None
    ) -> Iterator[Span]:
        # The library's own record of an exception would not hide the passwords in it.
        with self._tracer.start_as_current_span(
            name, None, kind, attributes, links, None, False, False
        ) as span:
            try:
                yield span
            except Exception as failure:
                is_wrapped = isinstance(failure, HandlerFailed) and failure.__cause__
                error = failure.__cause__ if is_wrapped else failure
                error_type = qualified_name(error).removeprefix("builtins.")
                text = redact(shorten(str(error), 1000))
                span.set_attribute("error.type", error_type)
                span.set_status(StatusCode.ERROR, text)
                span.add_event(
                    "exception", {"exception.type": error_type, "exception.message": text}
                )
                raise


def _broker_of(address: str) -> dict[str, Any]:
    url = urlsplit(address.partition(",")[0])
    attributes = {"messaging.system": _SYSTEMS.get(url.scheme, url.scheme)}
    server = {"server.address": url.hostname, "server.port": url.port}
    return attributes | {name: value for name, value in server.items() if value}


def _origin_of(envelope: Envelope) -> context.Context:
    headers = envelope.all(ReceivedStamp)[-1].headers
    carrier = {name: value for name, value in headers.items() if isinstance(value, str)}
    return propagate.extract(carrier)


def _ids(
    envelope: Envelope,
    correlation: CorrelationStamp | None,
    routing_key: str | None,
    attributes: Mapping[str, Any],
) -> dict[str, str]:
    stamp = envelope.last(MessageIdStamp)
    own_id = stamp and stamp.message_id
    ids = {
        "messaging.message.id": own_id,
        "messaging.message.conversation_id": correlation.correlation_id if correlation else own_id,
        f"messaging.{attributes['messaging.system']}.destination.routing_key": routing_key,
    }
    return {name: value for name, value in ids.items() if value}
