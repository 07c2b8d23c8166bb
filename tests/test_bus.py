import functools
import logging
from dataclasses import dataclass

import pytest

from bridge import (
    ConfigError,
    Envelope,
    HandlerFailed,
    MessageBus,
    NamedMessage,
    NoHandlerForMessage,
    NoSenderForMessage,
    Subscriber,
    TransportError,
    UnsupportedMessage,
    handler,
)
from bridge.stamps import (
    BusNameStamp,
    DelayStamp,
    DispatchAfterCurrentBusStamp,
    HandledStamp,
    SentStamp,
    TransportNamesStamp,
)
from tests.support.apps import Ping, Pong, local, queued, stored

AFTER = DispatchAfterCurrentBusStamp()


def double(message: Ping):
    return message.number * 2


def results(envelope):
    return [stamp.result for stamp in envelope.all(HandledStamp)]


def test_an_envelope_never_changes():
    plain = Envelope(Ping())
    stamped = plain.with_stamps(DelayStamp(1), BusNameStamp("a"), DelayStamp(2))

    assert plain.last(DelayStamp) is None
    assert stamped.last(DelayStamp) == DelayStamp(2)
    assert stamped.all(DelayStamp) == [DelayStamp(1), DelayStamp(2)]
    with pytest.raises(AttributeError):
        plain.message = Pong()


@dataclass
class Nameless(NamedMessage):
    pass


@pytest.mark.parametrize("thing", [{"a": 1}, "text", None, Ping, Nameless()])
def test_only_named_messages_are_dispatched(thing):
    with pytest.raises(UnsupportedMessage, match="message_name"):
        local(double).dispatch(thing)


def test_handlers_run_by_priority_and_match_base_classes_and_unions():
    @handler(priority=-1)
    def everything(message: NamedMessage):
        return "last"

    @handler(priority=5)
    def either(message: Ping | Pong):
        return "first"

    messenger = local(everything, double, either)

    assert results(messenger.dispatch(Ping(2))) == ["first", 4, "last"]
    assert results(messenger.dispatch(Pong())) == ["first", "last"]


def test_a_subscriber_chooses_bus_and_method():
    class Both(Subscriber):
        @classmethod
        def handled_messages(cls):
            yield Ping
            yield Pong, {"bus": "events", "method": "on_pong"}

        def __call__(self, message):
            return Envelope(message)

        def on_pong(self, message, envelope: Envelope, bus: MessageBus):
            return envelope.last(BusNameStamp).bus_name, bus.name

    messenger = local(Both, buses={"commands": None, "events": None}, default_bus="commands")

    assert messenger.query(Ping(1)) == Envelope(Ping(1))
    assert messenger.bus("events").query(Pong()) == ("events", "events")
    with pytest.raises(NoHandlerForMessage, match=r"test\.pong has no handler on the bus 'comm"):
        messenger.dispatch(Pong())


def test_methods_can_be_marked_as_handlers():
    class Marked:
        @handler
        def on_ping(self, message: Ping):
            return "ping"

        @handler(batch_size=10)
        def on_pongs(self, messages: list[Pong]):
            return messages

    assert local(Marked).query(Ping()) == "ping"
    assert local(Marked).query(Pong()) == [Pong()]


def test_a_handler_must_say_what_it_handles():
    with pytest.raises(ConfigError, match="Annotate 'message'"):
        local(lambda message: None)


def test_every_handler_runs_even_if_one_raises():
    def broken(message: Ping):
        raise ValueError("no")

    with pytest.raises(HandlerFailed, match="ValueError: no") as raised:
        local(broken, double).dispatch(Ping(2))

    assert isinstance(raised.value.__cause__, ValueError)
    assert results(raised.value.envelope) == [4]


def test_allow_no_handlers_logs_each_name_once(caplog):
    messenger = local(buses={"events": {"default_middleware": "allow_no_handlers"}})

    messenger.dispatch_many([Ping(), Ping(), Pong()])

    assert [record.args for record in caplog.records] == [("test.ping",), ("test.pong",)]


def test_a_bus_can_require_a_route():
    messenger = local(double, buses={"b": {"default_middleware": {"allow_no_senders": False}}})

    with pytest.raises(NoSenderForMessage, match=r"test\.ping has no route"):
        messenger.dispatch(Ping())


def test_a_query_is_never_sent_and_needs_exactly_one_handler():
    assert queued(double).query(Ping(4)) == 8
    with pytest.raises(NoHandlerForMessage, match="has 2"):
        local(double, lambda_for_ping()).query(Ping())


def lambda_for_ping():
    def other(message: Ping):
        return None

    return other


def test_middleware_wraps_in_the_configured_order(caplog):
    calls = []

    def tracing(name):
        def middleware(envelope, call_next):
            calls.append(f"{name} in")
            handled = call_next(envelope)
            calls.append(f"{name} out {results(handled)}")
            return handled

        return middleware

    caplog.set_level(logging.INFO)
    local(double, buses={"b": {"middleware": [tracing("a"), "logging", tracing("b")]}}).dispatch(
        Ping(1)
    )

    assert calls == ["a in", "b in", "b out [2]", "a out [2]"]
    assert "test.ping handled by tests.test_bus.double" in caplog.text


def test_without_default_middleware_only_the_listed_run():
    buses = {"b": {"default_middleware": False, "middleware": ["handle_message"]}}
    envelope = queued(double, buses=buses).dispatch(Ping(1))

    assert envelope.stamps == (HandledStamp("tests.test_bus.double", 2),)


def test_a_routed_message_is_sent_and_not_handled_here():
    envelope = queued(double).dispatch(Ping())

    assert (results(envelope), envelope.all(SentStamp)) == ([], [SentStamp("work")])


def test_only_unhandled_keeps_what_has_a_local_handler():
    messenger = queued(double, routing={"*": {"senders": ["work"], "only_unhandled": True}})

    assert results(messenger.dispatch(Ping(1))) == [2]
    messenger.dispatch(Pong())
    assert [delivery.headers["type"] for delivery in stored(messenger)] == ["test.pong"]


@pytest.mark.parametrize(
    ("routing", "expected"),
    [
        ({"tests.support.apps.Ping": "a", "*": "b"}, ["a"]),
        ({"test.ping": "a", "bridge.NamedMessage": "b"}, ["a", "b"]),
        ({"test.*": "a", "*": "b"}, ["a"]),
        ({"tests.*": "a", "tests.support.*": "b"}, ["b"]),
        ({"test.pong": "a", "*": ["b", "a"]}, ["b", "a"]),
    ],
)
def test_specific_routes_beat_wildcards(routing, expected):
    messenger = local(transports={"a": "in-memory://", "b": "in-memory://"}, routing=routing)

    sent = messenger.dispatch(Ping()).all(SentStamp)

    assert [stamp.transport_name for stamp in sent] == expected


def test_the_sync_transport_handles_at_once():
    @handler(from_transport="work")
    def only_queued(message: Ping):
        return "queued"

    messenger = queued(double, only_queued, transports={"work": "in-memory://", "now": "sync://"})

    assert results(messenger.dispatch(Ping(3), TransportNamesStamp("now"))) == [6]
    assert stored(messenger) == []


def test_deferred_messages_wait_for_the_outermost_dispatch():
    calls = []

    def on_ping(message: Ping, bus: MessageBus):
        if message.number:
            bus.dispatch(Pong(message.number), AFTER)
            bus.dispatch(Ping(message.number - 1))
        calls.append(message)

    def on_pong(message: Pong):
        calls.append(message)

    local(on_ping, on_pong).dispatch(Ping(2))

    assert calls == [Ping(0), Ping(1), Ping(2), Pong(2), Pong(1)]


def test_a_failing_handler_drops_only_what_it_deferred_at_any_depth():
    seen = []

    def failing(message: Ping, bus: MessageBus):
        if message.number == 0:
            bus.dispatch(Ping(1))
            raise ValueError

    def deferring(message: Ping, bus: MessageBus):
        bus.dispatch(Pong(message.number), AFTER)

    def on_pong(message: Pong):
        seen.append(message)

    with pytest.raises(HandlerFailed):
        local(failing, deferring, on_pong).dispatch(Ping(0))

    assert seen == [Pong(0)]


def test_dispatch_many_sends_in_chunks_and_says_how_far_it_got(monkeypatch):
    messenger = queued()
    transport, chunks = messenger.transport("work"), []

    def send(packets):
        chunks.append(len(packets))
        if len(chunks) == 3:
            raise TransportError("gone")
        return []

    monkeypatch.setattr(transport, "send", send)
    with pytest.raises(TransportError) as raised:
        messenger.dispatch_many(map(Ping, range(9000)))

    assert chunks == [2000, 2000, 2000]
    assert raised.value.confirmed == 4000
    assert raised.value.unconfirmed == list(map(Ping, range(4000, 6000)))


def test_dispatch_many_sends_what_came_before_a_bad_message():
    messenger = queued()

    with pytest.raises(UnsupportedMessage):
        messenger.dispatch_many([Ping(1), Ping(2), Ping("three"), Ping(4)])

    assert len(stored(messenger)) == 2


@handler
@functools.cache
def cached(message: Pong, envelope: Envelope | None = None):
    return envelope.message


def test_a_wrapped_handler_is_found_and_given_what_it_declares():
    assert local(__name__).query(Pong(3)) == Pong(3)


def test_handled_messages_may_be_a_mapping_with_plain_and_batch_entries():
    seen = []

    class Mixed(Subscriber):
        @classmethod
        def handled_messages(cls):
            return {Ping: {"batch_size": 5}, Pong: {}}

        def __call__(self, given):
            seen.append(given)

    messenger = queued(Mixed)
    messenger.dispatch_many([Pong(), Ping()])
    messenger.consume(until_empty=True)

    assert seen == [Pong(), [Ping()]]


def test_two_services_of_one_class_both_run():
    class Answer:
        def __init__(self, value):
            self.value = value

        def __call__(self, message: Ping):
            return self.value

    services = {name: {"class": Answer, "arguments": [name]} for name in "ab"}

    assert results(local("a", "b", "a", services=services).dispatch(Ping())) == ["a", "b"]


def test_code_that_would_silently_do_nothing_is_refused():
    def yields(message: Ping):
        yield

    def forgets_to_return(envelope, call_next):
        call_next(envelope)

    with pytest.raises(ConfigError, match="has a `yield`"):
        local(yields)
    with pytest.raises(ConfigError, match="forgets_to_return must `return"):
        local(double, buses={"b": {"middleware": [forgets_to_return]}}).dispatch(Ping())


def test_a_class_in_a_script_is_routed_like_the_one_in_its_module():
    members = {"__module__": "__main__", "message_name": "test.ping"}
    in_script = dataclass(type("Ping", (NamedMessage,), members))

    assert queued(routing={Ping: "work"}).dispatch(in_script()).last(SentStamp)
