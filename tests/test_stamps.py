"""Every stamp that dispatch accepts takes effect, and the others are refused with the fix."""

import asyncio
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from bridge import (
    ConfigError,
    Envelope,
    HandlerFailed,
    InvalidMessage,
    MessageBus,
    MessageRejected,
    Messenger,
    NoHandlerForMessage,
    UnsupportedMessage,
)
from bridge.config.tree import ConfigTree
from bridge.stamps import (
    CorrelationStamp,
    DelayStamp,
    DispatchAfterCurrentBusStamp,
    HeadersStamp,
    MessageIdStamp,
    PriorityStamp,
    ReceivedStamp,
    RoutingKeyStamp,
    TransactionStamp,
    TransportNamesStamp,
)
from bridge.transports.base import Packet
from tests.support.apps import Ping, Pong, local, queued, stored

HOUR = DelayStamp("1h")
AFTER = DispatchAfterCurrentBusStamp()
WORK_AND_SYNC = {"work": "in-memory://", "now": "sync://"}
ONLY_HANDLES = {"bare": {"default_middleware": False, "middleware": ["handle_message"]}}
PRIORITY_QUEUE = {"queues": {"work": {"arguments": {"x-max-priority": 5}}}}
#: The testbed never connects to it.
RABBITMQ = "amqp://127.0.0.1:1"

SENDING = {
    "dispatch": lambda messenger, stamps: messenger.dispatch(Ping(), stamps),
    "dispatch_many": lambda messenger, stamps: messenger.dispatch_many([Ping()], stamps),
    "dispatch_async": lambda messenger, stamps: asyncio.run(
        messenger.dispatch_async(Ping(), stamps)
    ),
    "dispatch_many_async": lambda messenger, stamps: asyncio.run(
        messenger.dispatch_many_async([Ping()], stamps)
    ),
    "beside an envelope": lambda messenger, stamps: messenger.dispatch(Envelope(Ping()), stamps),
    "Envelope": lambda messenger, stamps: messenger.dispatch(Envelope(Ping(), stamps)),
    "with_stamps": lambda messenger, stamps: messenger.dispatch(
        Envelope(Ping()).with_stamps(stamps)
    ),
}
every_way_of_sending = pytest.mark.parametrize("send", SENDING.values(), ids=SENDING)


class Recorder:
    def __init__(self):
        self.envelopes = []

    def __call__(self, message: Ping, envelope: Envelope):
        self.envelopes.append(envelope)
        return envelope


@pytest.fixture
def recorder():
    return Recorder()


def ignore(message: Ping | Pong):
    pass


def states(messenger):
    return [delivery.state for delivery in stored(messenger)]


@every_way_of_sending
@pytest.mark.parametrize("collect", [list, tuple, lambda stamps: (stamp for stamp in stamps)])
def test_stamps_may_come_in_a_collection(send, collect):
    messenger = queued()

    send(messenger, collect([RoutingKeyStamp("key"), HOUR]))

    assert states(messenger) == ["delayed"]


def test_a_query_takes_a_list_of_stamps(recorder):
    envelope = asyncio.run(local(recorder).query_async(Ping(), [RoutingKeyStamp("key")]))

    assert envelope.last(RoutingKeyStamp) == RoutingKeyStamp("key")


@every_way_of_sending
def test_a_transaction_stamp_in_a_list_follows_a_rollback(send, tmp_path):
    dsn = f"sqlite:///{tmp_path}/app.db"
    with queued(transport={"dsn": dsn}) as messenger:
        messenger.setup_transports()
        with Session(create_engine(dsn)) as session:
            send(messenger, [TransactionStamp(session)])
            session.rollback()

        assert stored(messenger) == []


@every_way_of_sending
@pytest.mark.parametrize(
    ("misplaced", "fix"),
    [
        (Session(), r"TransactionStamp\(session\)"),
        (AsyncSession(), r"TransactionStamp\(session\)"),
        (scoped_session(sessionmaker()), r"TransactionStamp\(session\)"),
        (timedelta(hours=1), r"DelayStamp\(duration\)"),
        (datetime(2030, 1, 1, tzinfo=UTC), r"DelayStamp\(moment"),
        (5000, r"5000 is not a stamp.*DelayStamp\(milliseconds\)"),
        ([HOUR, 0.5], r"DelayStamp\(milliseconds\)"),
        ("urgent", "'urgent' is not a stamp.*TransportNamesStamp"),
        (None, "Leave it out"),
        ({}, "HeadersStamp"),
        (DispatchAfterCurrentBusStamp, r"instance: DispatchAfterCurrentBusStamp\("),
        (Pong(), "dispatch_many"),
    ],
)
def test_a_bare_value_in_a_stamps_place_is_a_type_error(send, misplaced, fix):
    with pytest.raises(TypeError, match=fix):
        send(queued(), misplaced)


def test_a_connection_is_no_stamp():
    with create_engine("sqlite://").connect() as ours, closing(sqlite3.connect("")) as drivers:
        for connection in (ours, drivers):
            with pytest.raises(TypeError, match="TransactionStamp"):
                queued().dispatch(Ping(), connection)


class Tenant(NamedTuple):
    name: str


class Channel(StrEnum):
    WEB = "web"


class Baggage(dict):
    pass


@pytest.mark.parametrize("stamp", [Tenant("acme"), Channel.WEB, Baggage(a=1), object()])
def test_an_object_of_the_users_own_class_is_a_stamp(stamp, recorder):
    assert stamp in local(recorder).query(Ping(), stamp).stamps


def test_a_subclass_of_a_stamp_has_its_effect():
    class Backoff(DelayStamp):
        pass

    class Lane(TransportNamesStamp):
        pass

    messenger = queued(routing={})

    messenger.dispatch(Ping(), Backoff("1h"), Lane("work"))

    assert states(messenger) == ["delayed"]


@pytest.mark.parametrize(
    "settings",
    [
        {"routing": {"test.pnig.*": "work"}},
        {"routing": {"*": {"senders": "work", "only_unhandled": True}}},
        {"transports": WORK_AND_SYNC, "routing": {"*": "now"}},
        {"transports": WORK_AND_SYNC, "routing": {"*": ["work", "now"]}},
        {"buses": ONLY_HANDLES},
    ],
)
def test_a_delay_that_no_transport_will_hold_raises_before_anything_happens(settings, recorder):
    messenger = queued(recorder, **settings)

    with pytest.raises(InvalidMessage, match=r"test\.ping has a delay of 3600000 ms"):
        messenger.dispatch(Ping(), HOUR)

    assert recorder.envelopes == []
    assert stored(messenger) == []


def test_a_delay_of_nothing_needs_no_transport(recorder):
    local(recorder).dispatch(Ping(), DelayStamp(0))

    assert len(recorder.envelopes) == 1


def test_a_delay_on_a_deferred_local_message_raises_in_the_handler(recorder):
    def defer(message: Pong, bus: MessageBus):
        with pytest.raises(InvalidMessage, match="has a delay"):
            bus.dispatch(Ping(), HOUR, AFTER)

    local(defer, recorder).dispatch(Pong())

    assert recorder.envelopes == []


def test_a_received_envelope_is_delayed_only_if_it_is_sent_on(recorder):
    messenger = queued(recorder)
    messenger.dispatch(Ping())
    messenger.consume(until_empty=True)
    [received] = recorder.envelopes

    with pytest.raises(InvalidMessage, match=r"Dispatch envelope\.message"):
        messenger.dispatch(received, HOUR)
    messenger.dispatch(received, HOUR, TransportNamesStamp("work"))

    assert states(messenger) == ["delayed"]


def test_middleware_that_delays_every_message_does_not_trouble_the_worker(testbed, recorder):
    def delay(envelope, call_next):
        return call_next(envelope.with_stamps(HOUR))

    messenger = load(testbed, recorder, buses={"main": {"middleware": [delay]}})
    messenger.dispatch(Ping())

    assert messenger.drain(within="1h") == 1


@pytest.mark.parametrize("stamp", [HOUR, AFTER, TransportNamesStamp("work")])
def test_a_query_refuses_what_would_postpone_or_send_it(stamp):
    with pytest.raises(InvalidMessage, match=f"takes no {type(stamp).__name__}"):
        queued(ignore).query(Ping(), stamp)


def test_a_query_without_a_handler_is_not_advised_to_take_a_route():
    with pytest.raises(NoHandlerForMessage, match="a query is never sent"):
        queued().query(Ping())


@pytest.mark.parametrize(("given", "fix"), [(Ping, r"as in Ping\("), ([Ping()], "dispatch_many")])
def test_a_class_or_a_list_in_the_messages_place_is_named(given, fix):
    with pytest.raises(UnsupportedMessage, match=fix):
        queued().dispatch(given)


@pytest.mark.parametrize("stamp", [AFTER, TransportNamesStamp("work")])
def test_a_stamp_is_refused_on_a_bus_without_its_middleware(stamp):
    with pytest.raises(ConfigError, match="needs the middleware"):
        queued(ignore, buses=ONLY_HANDLES).dispatch(Ping(), stamp)


def test_a_handler_on_a_bus_without_the_middleware_cannot_defer_to_another_bus():
    def defer(message: Ping, messenger: Messenger):
        messenger.dispatch(Pong(1))
        messenger.dispatch(Pong(2), AFTER)

    messenger = queued(defer, buses=ONLY_HANDLES | {"main": None}, default_bus="main")

    with pytest.raises(HandlerFailed, match="on the bus of the running handler"):
        messenger.bus("bare").dispatch(Ping())

    assert len(stored(messenger)) == 1


@pytest.mark.parametrize(
    ("kind", "value"), [(TransportNamesStamp, []), (TransactionStamp, None), (DelayStamp, "soon")]
)
def test_a_stamp_that_says_nothing_is_refused(kind, value):
    with pytest.raises(InvalidMessage):
        kind(value)


def test_a_routing_key_of_none_is_refused():
    with pytest.raises(InvalidMessage, match="routing key None"):
        queued().dispatch(Ping(), RoutingKeyStamp(None))


def test_a_transport_that_is_named_twice_gets_one_copy():
    messenger = queued()

    messenger.dispatch(Ping(), TransportNamesStamp(["work", "work"]))

    assert states(messenger) == ["ready"]


def test_dispatch_many_refuses_one_id_for_all():
    messenger = queued()

    with pytest.raises(InvalidMessage, match="Give each its own"):
        messenger.dispatch_many([Ping(1), Ping(2)], MessageIdStamp("same"))

    assert stored(messenger) == []


def test_a_transaction_stamp_that_local_handlers_would_not_follow_is_refused():
    with pytest.raises(InvalidMessage, match="even if that transaction rolls back"):
        local(ignore).dispatch(Ping(), TransactionStamp(Session()))


def test_a_local_handler_that_asks_for_the_stamps_session_gets_it():
    def book(message: Ping, session: Session):
        return session

    session = Session()

    assert local(book).query(Ping(), TransactionStamp(session)) is session


def test_the_sync_transport_honours_require_transaction():
    messenger = queued(ignore, transport={"dsn": "sync://", "require_transaction": True})

    with pytest.raises(ConfigError, match="sets require_transaction"):
        messenger.dispatch(Ping())


def test_the_sync_transport_shows_headers_as_a_broker_would(recorder):
    queued(recorder, transport={"dsn": "sync://"}).dispatch(Ping(), HeadersStamp({"tenant": "a"}))

    assert recorder.envelopes[0].last(ReceivedStamp).headers["tenant"] == "a"


def test_the_sync_transport_swallows_nothing_that_bypasses_the_bus():
    with pytest.raises(MessageRejected, match="cannot hold"):
        queued(transport={"dsn": "sync://"}).transport("work").send([Packet(b"{}", {})])


@pytest.mark.parametrize("stamps", [[], [AFTER]])
def test_a_correlation_stamp_on_a_local_message_reaches_what_its_handler_sends(stamps):
    def answer(message: Ping, bus: MessageBus):
        bus.dispatch(Pong(), stamps)

    messenger = queued(answer, routing={Pong: "work"})

    messenger.dispatch(Ping(), CorrelationStamp("request-1"))

    assert stored(messenger)[0].headers["X-Bridge-Correlation-Id"] == "request-1"


def load(testbed, subscriber, transport="in-memory://", **settings):
    defaults = {"transports": {"work": transport}, "routing": {"*": "work"}}
    config = {"messenger": {"subscribers": [subscriber], **defaults, **settings}}
    return testbed.add(ConfigTree.from_dict(config, Path()))


@pytest.mark.parametrize("dsn", [RABBITMQ, "in-memory://", "%env(NO_SUCH_DSN)%"])
def test_the_testbed_orders_by_priority_up_to_the_queues_maximum(testbed, recorder, dsn):
    messenger = load(testbed, recorder, {"dsn": dsn, "options": PRIORITY_QUEUE})
    for priority in (1, 5, 0, 9, 3):
        messenger.dispatch(Ping(priority), PriorityStamp(priority))

    messenger.drain()

    assert [envelope.message.number for envelope in recorder.envelopes] == [5, 9, 3, 1, 0]


@pytest.mark.parametrize(
    "transport",
    [
        {"dsn": "sqlite:///never.db", "options": PRIORITY_QUEUE},
        {"dsn": "redis://127.0.0.1:1", "options": PRIORITY_QUEUE},
        {"dsn": RABBITMQ, "options": {"exchange": {"name": ""}}},
    ],
)
def test_a_priority_that_no_queue_would_heed_is_refused(testbed, transport):
    messenger = load(testbed, ignore, transport)

    with pytest.raises(InvalidMessage, match="no queue of 'work' has priorities"):
        messenger.dispatch(Ping(), PriorityStamp(3))


def test_a_priority_may_go_to_an_exchange_whose_queues_others_declare(testbed):
    exchange = {"name": "events", "type": "topic"}
    messenger = load(testbed, ignore, {"dsn": RABBITMQ, "options": {"exchange": exchange}})

    messenger.dispatch(Ping(), PriorityStamp(3))

    assert messenger.sent[0].headers["X-Bridge-Priority"] == 3


@pytest.mark.parametrize("blank", ["", " "])
def test_a_blank_message_id_is_refused(blank):
    with pytest.raises(InvalidMessage, match="is blank"):
        queued().dispatch(Ping(), MessageIdStamp(blank))


def test_a_message_with_a_priority_may_be_handled_at_once(recorder):
    local(recorder).dispatch(Ping(), PriorityStamp(5))

    assert len(recorder.envelopes) == 1


def test_a_wrong_field_of_a_deferred_message_is_refused_inside_the_handler():
    reached = []

    def defer(message: Ping, bus: MessageBus):
        bus.dispatch(Ping("seven"), AFTER, TransportNamesStamp("work"))
        reached.append(message)

    settings = {"subscribers": [defer], "transports": {"work": "in-memory://"}}
    with pytest.raises(HandlerFailed, match="valid integer"):
        Messenger.from_dict({"messenger": settings}).dispatch(Ping())
    assert reached == []
