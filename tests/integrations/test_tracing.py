import json
import logging

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from bridge import Envelope, MessageBus, correlated, handler
from bridge.logs import JsonFormatter
from bridge.stamps import (
    CorrelationStamp,
    DispatchAfterCurrentBusStamp,
    MessageIdStamp,
    RedeliveryStamp,
)
from bridge.testing.probe import Probe
from bridge.transports import Packet
from tests.support.apps import Ping, Pong, local, on, queued


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


@on("rabbitmq", "redis", "sqlite")
def test_one_trace_crosses_two_services_and_a_retry(rig, spans):
    async def answer(message: Ping, envelope: Envelope, bus: MessageBus):
        if not envelope.last(RedeliveryStamp):
            raise TimeoutError("at amqp://user:s3cret@host")
        await bus.dispatch_async(Pong())

    def note(message: Pong):
        pass

    def service(subscriber, queue, key):
        transports = {"out": rig.exchange({}), "in": rig.exchange({queue: [key]})}
        messenger = local(subscriber, transports=transports, routing={"*": "out"}, tracing=True)
        rig.enter_context(messenger).setup_transports()
        return messenger

    shop, billing = service(note, "shop", "test.pong"), service(answer, "billing", "test.ping")
    shop.dispatch(Ping(), MessageIdStamp("first"))
    billing.consume(until_empty=True)
    shop.consume(until_empty=True)

    send, failed, retried, reply, last = sorted(spans(), key=lambda span: span.start_time)
    assert len({span.context.trace_id for span in spans()}) == 1
    parents = [span.parent.span_id for span in (failed, retried, reply, last)]
    assert parents == [span.context.span_id for span in (send, send, retried, reply)]
    assert (send.name, send.kind) == (f"send {rig.name('events')}", SpanKind.PRODUCER)
    assert (failed.name, failed.kind) == (f"process {rig.name('billing')}", SpanKind.CONSUMER)
    system = send.attributes["messaging.system"]
    assert system == rig.broker.dsn.partition(":")[0].replace("amqp", "rabbitmq")
    assert send.attributes[f"messaging.{system}.destination.routing_key"] == "test.ping"
    assert {span.attributes["messaging.message.conversation_id"] for span in spans()} == {"first"}
    assert failed.attributes["error.type"] == "TimeoutError"
    assert failed.status.status_code is StatusCode.ERROR
    assert retried.attributes["messenger.retry_count"] == 1
    assert not any("s3cret" in span.to_json() for span in spans())


def test_a_batch_links_to_each_of_its_members(spans):
    @handler(batch_size=3)
    def index(messages: list[Ping]):
        pass

    messenger = queued(index, tracing=True)
    messenger.dispatch_many(map(Ping, range(3)))
    messenger.consume(until_empty=True)

    *created, batch = spans()
    assert [span.name for span in created] == ["create work"] * 3
    assert [it.context.span_id for it in batch.links] == [it.context.span_id for it in created]
    assert batch.attributes["messaging.batch.message_count"] == 3


def chain_of_three():
    seen = []

    def relay(message: Ping, envelope: Envelope, bus: MessageBus):
        stamp = envelope.last(CorrelationStamp)
        seen.append((stamp.correlation_id, stamp.causation_id))
        if (number := message.number + 1) < 3:
            bus.dispatch(Ping(number), MessageIdStamp(f"m{number}"), DispatchAfterCurrentBusStamp())

    return queued(relay), seen


def test_correlation_and_causation_follow_a_chain():
    messenger, seen = chain_of_three()
    messenger.dispatch(Ping(0), MessageIdStamp("m0"))
    messenger.consume(until_empty=True)
    with correlated("request"):
        messenger.dispatch(Ping(1), MessageIdStamp("m1"))
    messenger.dispatch(Ping(2), MessageIdStamp("apart"))
    messenger.consume(until_empty=True)

    assert seen[:3] == [("m0", None), ("m0", "m0"), ("m0", "m1")]
    assert seen[3:] == [("request", None), ("apart", None), ("request", "m1")]


def test_a_foreign_id_of_any_form_does_not_stop_the_chain():
    messenger, seen = chain_of_three()
    headers = {"type": "test.ping", "X-Bridge-Id": "\n\ud800" * 500, "X-Bridge-Correlation-Id": [1]}
    messenger.transport("work").send([Packet(b"{}", headers)])

    assert messenger.consume(until_empty=True) == 3
    assert {correlation_id for correlation_id, _ in seen} == {"[1]"}


def test_a_handlers_json_log_line_names_its_message_and_span(spans):
    lines = []

    def handle(message: Ping):
        record = logging.makeLogRecord({"msg": "at redis://:s3cret@host", "order": {"id": 7}})
        lines.append(json.loads(JsonFormatter().format(record)))

    messenger = queued(handle, tracing=True)
    with correlated("request"):
        messenger.dispatch(Ping(), MessageIdStamp("m0"))
    messenger.consume(until_empty=True)

    expected = {
        "message": "at redis://***@host",
        "order": {"id": 7},
        "message_name": "test.ping",
        "message_id": "m0",
        "correlation_id": "request",
        "trace_id": f"{spans()[0].context.trace_id:032x}",
    }
    assert expected.items() <= lines[0].items()


def test_every_line_of_a_worker_is_json(rig):
    rig.open({"work": rig.queue("work")}).dispatch(Probe(1, failures=9), MessageIdStamp("m0"))

    log = rig.run("--log-format", "json", "consume", "--until-empty").stderr

    lines = [json.loads(line) for line in log.splitlines()]
    about_it = [line["level"] for line in lines if line.get("message_id") == "m0"]
    assert about_it == ["WARNING"] * 3 + ["ERROR"]
