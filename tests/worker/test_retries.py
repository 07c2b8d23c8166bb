import json
from datetime import timedelta

import pytest

from bridge import (
    Envelope,
    MessageBus,
    RecoverableError,
    TransportError,
    UnrecoverableError,
    handler,
)
from bridge import headers as names
from bridge.stamps import (
    MAX_DELAY_MS,
    DispatchAfterCurrentBusStamp,
    HeadersStamp,
    MessageIdStamp,
    RedeliveryStamp,
)
from bridge.transports import Packet
from bridge.worker.failures import Selection
from bridge.worker.retry import MultiplierRetryStrategy, next_delay
from tests.support.apps import QUICK, Ping, Pong, failures, queued, stored


def raising(error, calls):
    def handle(message: Ping, envelope: Envelope):
        calls.append(envelope)
        raise error

    return handle


def after(retries):
    return Envelope(Ping(), [RedeliveryStamp(retries)])


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(ValueError(), 4), (UnrecoverableError(), 1), (RecoverableError(retry_after=0), 101)],
)
def test_the_kind_of_error_decides_how_often_it_is_tried(error, attempts):
    calls = []
    messenger = queued(raising(error, calls))
    messenger.dispatch(Ping())

    assert messenger.consume(until_empty=True) == 0
    assert len(calls) == attempts
    assert [message.as_dict({})["attempts"] for message in failures(messenger)] == [attempts]
    assert stored(messenger) == []


def test_waits_grow_with_jitter_up_to_the_cap():
    strategy = MultiplierRetryStrategy(max_retries=9, max_delay=5000)
    waits = [
        {next_delay(strategy, after(n), [ValueError()]) for _ in range(200)} for n in (0, 2, 3)
    ]

    assert 900 <= min(waits[0]) < max(waits[0]) <= 1100
    assert 3600 <= min(waits[1]) < max(waits[1]) <= 4400
    assert waits[2] == {5000}


def test_waits_never_overflow_and_a_handler_can_name_one():
    endless = MultiplierRetryStrategy(max_retries=10**6, jitter=0)
    asking = RecoverableError(retry_after=timedelta(minutes=1))

    assert next_delay(endless, after(5000), [ValueError()]) == MAX_DELAY_MS
    assert next_delay(endless, after(0), [ValueError(), asking]) == 60_000
    assert next_delay(MultiplierRetryStrategy(jitter=0), after(50), [RecoverableError()]) == 3.6e6


def test_a_service_can_be_the_retry_strategy():
    class OnlyTimeouts:
        def is_retryable(self, envelope, error):
            return isinstance(error, TimeoutError) and not envelope.last(RedeliveryStamp)

        def get_waiting_time(self, envelope, error):
            return timedelta(milliseconds=1)

    calls = []
    messenger = queued(
        raising(TimeoutError(), calls),
        services={"strategy": OnlyTimeouts},
        transport={"retry_strategy": {"service": "strategy"}},
    )
    messenger.dispatch(Ping())
    messenger.consume(until_empty=True)

    assert (len(calls), len(failures(messenger))) == (2, 1)


def test_handlers_that_succeeded_run_neither_on_a_retry_nor_on_a_replay():
    good, bad = [], []

    def succeeds(message: Ping):
        good.append(message)

    messenger = queued(raising(ValueError(), bad), succeeds)
    messenger.dispatch(Ping())

    messenger.consume(until_empty=True)
    list(messenger.failures.retry(Selection()))
    messenger.consume(until_empty=True)

    assert (len(good), len(bad), len(failures(messenger))) == (1, 8, 1)


def test_a_handler_runs_again_if_what_it_deferred_failed():
    pongs = []

    def defers(message: Ping, bus: MessageBus):
        bus.dispatch(Pong(), DispatchAfterCurrentBusStamp())

    def fails_once(message: Pong):
        pongs.append(message)
        if len(pongs) == 1:
            raise ValueError

    messenger = queued(defers, fails_once, routing={Ping: "work"})
    messenger.dispatch(Ping())

    assert messenger.consume(until_empty=True) == 1
    assert len(pongs) == 2


def test_copies_keep_the_id_and_foreign_headers_and_stay_small():
    calls = []
    error = RecoverableError("amqp://u:hunter2@host " + "x" * 100_000, retry_after=0)
    messenger = queued(raising(error, calls))
    sent = messenger.dispatch(Ping(), HeadersStamp({"traceparent": "00-1"}))

    messenger.consume(until_empty=True)

    headers = failures(messenger)[0].delivery.headers
    assert {call.last(MessageIdStamp) for call in calls} == {sent.last(MessageIdStamp)}
    assert headers["traceparent"] == "00-1"
    assert len(json.dumps(headers)) < 8000
    assert "hunter2" not in json.dumps(headers)


def test_failures_go_to_the_failure_transport_which_all_leaves_alone():
    calls = []
    messenger = queued(
        raising(UnrecoverableError("no"), calls),
        transports={"work": QUICK, "failed": QUICK},
        failure_transport="failed",
    )
    messenger.dispatch(Ping())

    messenger.consume(until_empty=True)

    assert (len(calls), len(stored(messenger, "failed"))) == (1, 1)
    assert [(it.origin, it.error) for it in failures(messenger)] == [
        ("work", "UnrecoverableError: no")
    ]


def test_the_original_stays_until_its_copy_is_confirmed(monkeypatch):
    messenger = queued(
        raising(UnrecoverableError(), []),
        transports={"work": QUICK, "failed": QUICK},
        failure_transport="failed",
    )
    messenger.dispatch(Ping())
    worker = messenger.worker()

    def send(packets):
        worker.stop()
        raise TransportError("down")

    monkeypatch.setattr(messenger.transport("failed"), "send", send)
    worker.run()

    assert [delivery.state for delivery in stored(messenger)] == ["ready"]


def test_a_received_message_without_a_handler_is_parked_even_where_that_is_allowed():
    messenger = queued(Pong, buses={"b": {"default_middleware": "allow_no_handlers"}})
    messenger.dispatch_many([Ping(), Pong()])

    messenger.consume(until_empty=True)

    errors = [message.error.partition(":")[0] for message in failures(messenger)]
    assert errors == ["UnknownMessage", "NoHandlerForMessage"]


def test_ignoring_unknown_messages_still_parks_broken_and_misdirected_ones():
    @handler(bus="other")
    def elsewhere(message: Ping):
        pass

    messenger = queued(
        Pong,
        elsewhere,
        transport={"unknown_messages": "ignore", "options": {"max_message_bytes": 99}},
        buses={"main": None, "other": None},
        default_bus="main",
    )
    bodies = {"nobody": b"{}", "test.pong": b"{}", "test.ping": b"{}", "big": b" " * 100}
    messenger.transport("work").send([Packet(b, {"type": name}) for name, b in bodies.items()])

    messenger.consume(until_empty=True)

    misdirected, oversized = (message.error for message in failures(messenger))
    assert "set `bus: other`" in misdirected
    assert "max_message_bytes" in oversized
    assert stored(messenger) == []


@pytest.mark.parametrize("value", [7, "{", "[5]", '[{"retryCount":"x"}]', "[" * 99999, None])
def test_garbled_stamps_do_not_stop_a_good_message(value):
    calls = []
    messenger = queued(raising(ValueError(), calls))
    stamps = (names.REDELIVERY_STAMP, names.BUS_NAME_STAMP, names.SENT_TO_FAILURE_STAMP)
    headers = dict.fromkeys([*stamps, names.HANDLED], value)
    messenger.transport("work").send([Packet(b"{}", {"type": "test.ping", **headers})])

    messenger.consume(until_empty=True)

    assert (len(calls), len(failures(messenger))) == (4, 1)
