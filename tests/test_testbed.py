import asyncio
from datetime import timedelta

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from bridge import ConfigError, InvalidMessage, MessageBus
from bridge.config.tree import ConfigTree
from bridge.errors import UnknownMessage
from bridge.stamps import DelayStamp, HeadersStamp, TransactionStamp
from tests.support.apps import Ping, Pong
from tests.support.projects import ROOT, write

NOWHERE = "amqp://127.0.0.1:1"


def add(testbed, *subscribers, **settings):
    defaults = {"transports": {"work": NOWHERE}, "routing": {"*": "work"}}
    config = {"messenger": {"subscribers": list(subscribers), **defaults, **settings}}
    return testbed.add(ConfigTree.from_dict(config, ROOT))


def test_the_examples_talk_through_one_exchange(testbed):
    shop, billing = (testbed.load(f"examples/{it}/messenger.yaml") for it in ("shop", "billing"))
    from shop.messages import Decimal, OrderPlaced

    shop.dispatch(OrderPlaced(1, Decimal(5), "PLN"))

    assert testbed.drain() == 2
    assert [it.routing_key for it in shop.sent + billing.sent] == [
        "pl.shop.order.placed",
        "pl.billing.invoice.issued",
    ]
    assert billing.sent[0].message.invoice_number == "INV-0001"


def test_a_service_can_be_replaced(testbed):
    class Fake:
        def book(self, order_id, currency):
            return "FAKE"

    shop = testbed.load("examples/shop/messenger.yaml")
    billing = testbed.load("examples/billing/messenger.yaml", services={"billing.ledger": Fake()})
    from shop.messages import Decimal, OrderPlaced

    shop.dispatch(OrderPlaced(1, Decimal(5), "XYZ"))
    testbed.drain()

    assert billing.sent[0].message.invoice_number == "FAKE"


def test_messages_pass_through_the_serializer(testbed):
    received = []

    def handle(message: Ping):
        received.append(message)

    messenger = add(testbed, handle)
    with pytest.raises(InvalidMessage):
        messenger.dispatch(Ping("one"))
    messenger.dispatch(original := Ping(1))
    messenger.drain()

    assert received == [original]
    assert received[0] is not original
    assert [it.body for it in messenger.sent] == [b'{"number":1}']


def test_errors_are_raised_in_the_test(testbed):
    def handle(message: Ping):
        raise KeyError("no such order")

    messenger = add(testbed, handle)
    messenger.dispatch(Ping())
    with pytest.raises(KeyError, match="no such order"):
        messenger.drain()
    messenger.dispatch(Pong())
    with pytest.raises(UnknownMessage):
        messenger.drain()


def test_retries_and_delays_follow_the_clock(testbed):
    attempts = []

    def handle(message: Ping):
        attempts.append(message)
        raise KeyError

    messenger = add(testbed, handle)
    messenger.dispatch(Ping(), DelayStamp(timedelta(days=30)))
    counts = []
    for seconds in (timedelta(days=30, seconds=-1), 1, 0.8, 0.4):
        messenger.advance(seconds)
        messenger.drain(raise_errors=False)
        counts.append(len(attempts))
    messenger.drain(within=60, raise_errors=False)

    assert counts == [0, 1, 1, 2]
    assert len(attempts) == 4
    assert [it.error for it in messenger.failed] == ["KeyError"]
    assert len(messenger.sent) == 1


def test_async_handlers_and_what_follows_are_drained(testbed):
    async def answer(message: Ping, bus: MessageBus):
        await bus.dispatch_async(Pong(message.number))

    def note(message: Pong):
        pass

    async def test():
        await messenger.dispatch_async(Ping(3))
        return await messenger.drain_async()

    messenger = add(testbed, answer, note)

    assert asyncio.run(test()) == 2
    assert [it.message for it in messenger.sent] == [Ping(3), Pong(3)]


def test_a_rollback_takes_back_what_was_sent_to_the_outbox(testbed):
    received = []

    def handle(message: Ping):
        received.append(message.number)

    transports = {"work": {"dsn": NOWHERE, "outbox": "outbox"}, "outbox": "%env(NOT_SET)%"}
    messenger = add(testbed, handle, transports=transports)
    with Session(create_engine("sqlite://")) as session:
        stamp = TransactionStamp(session)
        messenger.dispatch(Ping(1), stamp)
        session.rollback()
        messenger.dispatch(Ping(2), stamp)
        savepoint = session.begin_nested()
        messenger.dispatch(Ping(3), stamp)
        savepoint.rollback()
        with session.begin_nested():
            messenger.dispatch(Ping(4), stamp)
        session.commit()
    messenger.drain()

    assert received == [2, 4]
    assert [(it.transport, it.message.number) for it in messenger.sent] == [
        ("work", 2),
        ("work", 4),
    ]


def test_plain_queues_on_different_brokers_stay_apart(testbed):
    first = add(testbed, transports={"work": NOWHERE, "other": "amqp://127.0.0.1:2"})
    first.dispatch(Ping())

    assert [first.transport(it).count("messages").ready for it in ("work", "other")] == [1, 0]


def test_two_applications_with_one_module_name_are_refused(testbed, tmp_path):
    files = {"messenger.yaml": "messenger: {subscribers: [twin_app]}", "twin_app.py": ""}
    testbed.load(write(tmp_path / "a", files) / "messenger.yaml")

    with pytest.raises(ConfigError, match="both have the module 'twin_app'"):
        testbed.load(write(tmp_path / "b", files) / "messenger.yaml")


def test_an_unset_dsn_can_be_any_broker(testbed):
    queues = {it: {"binding_arguments": {"x-match": "all", "country": it}} for it in ("pl", "de")}
    options = {"exchange": {"name": "e", "type": "headers"}, "queues": queues, "keep_handled": 5}
    messenger = add(testbed, transports={"work": {"dsn": "%env(NOT_SET)%", "options": options}})

    messenger.dispatch(Ping(), HeadersStamp({"country": "de"}))

    assert [messenger.transport("work").count(it).ready for it in queues] == [0, 1]


def test_a_shared_plain_queue_is_left_to_the_application_that_handles_it(testbed):
    def handle(message: Ping):
        pass

    transports = {"work": {"dsn": "%env(NOT_SET)%", "options": {"queue_name": "jobs"}}}
    producer = add(testbed, transports=transports, routing={Ping: "work"})
    add(testbed, handle, transports=transports, routing={})
    producer.dispatch(Ping())

    assert testbed.drain() == 1
