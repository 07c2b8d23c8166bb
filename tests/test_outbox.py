import asyncio
import random
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from bridge import ConfigError, Envelope, HandlerFailed, MessageBus, TransportError, handler
from bridge.stamps import (
    DelayStamp,
    DispatchAfterCurrentBusStamp,
    MessageIdStamp,
    TransactionStamp,
)
from bridge.testing.rig import wait_until
from bridge.transports import Packet
from tests.support.apps import (
    QUICK,
    Ping,
    Pong,
    failures,
    local,
    on,
    on_all_databases,
    on_databases,
    queued,
    running,
    stored,
)
from tests.support.ledger import Booked, book
from tests.support.servers import Redis, free_port

TRANSACTIONAL = {"main": {"middleware": ["transaction"]}}


class Shop:
    """An application with a table of effects, an outbox, and a broker elsewhere."""

    def __init__(self, rig):
        self.rig = rig
        self.table = rig.name("effects").replace("-", "_")
        self.database = rig.open({"outbox": rig.queue("outbox")}).transport("outbox").database
        self.engine = create_engine(self.database.url)
        rig.callback(self.engine.dispose)
        with self.engine.begin() as connection:
            connection.execute(text(f"CREATE TABLE {self.table} (number INTEGER)"))

    def settings(self, work=None, **others):
        outbox = self.rig.queue("outbox", lease=2) | {"dsn": "doctrine://default"}
        return {
            "connections": {"default": self.rig.broker.dsn},
            "buses": TRANSACTIONAL,
            "transports": {
                "work": self.rig.queue("work", lease=2) | {"dsn": "in-memory://"} | (work or {}),
                "outbox": outbox,
                **others,
            },
        }

    def open(self, *subscribers, routing=None, **transports):
        routing = routing or {"*": "work"}
        return self.rig.enter_context(
            local(*subscribers, routing=routing, **self.settings(**transports))
        )

    def booked(self, number):
        return Booked(number, self.table)

    def effects(self):
        with self.engine.connect() as connection:
            return sorted(connection.scalars(text(f"SELECT number FROM {self.table}")))


@pytest.fixture
def shop(rig):
    return Shop(rig)


@on_all_databases
@pytest.mark.parametrize("kind", ["session", "connection"])
def test_only_a_committed_transaction_sends(shop, kind):
    messenger = shop.open(work={"outbox": "outbox"})

    with Session(shop.engine) if kind == "session" else shop.engine.connect() as session:
        for number, end in ((1, session.rollback), (2, session.commit)):
            session.execute(shop.booked(number).insert)
            messenger.dispatch(Ping(number), TransactionStamp(session))
            messenger.dispatch_many([Pong(number)], TransactionStamp(session))
            end()
    assert stored(messenger) == []
    messenger.consume("outbox", until_empty=True)

    assert [delivery.body for delivery in stored(messenger)] == [b'{"number":2}'] * 2
    assert (shop.effects(), stored(messenger, "outbox")) == ([2], [])


@on_all_databases
def test_an_async_session_is_joined(shop):
    messenger = shop.open(work={"outbox": "outbox"})

    async def main():
        engine = create_async_engine(
            shop.database.url.set(drivername=shop.database.dialect.async_driver)
        )
        async with AsyncSession(engine) as session:
            for end in (session.rollback, session.commit):
                await session.execute(shop.booked(1).insert)
                await messenger.dispatch_async(Ping(), TransactionStamp(session))
                await end()
        await engine.dispose()

    asyncio.run(main())

    assert len(stored(messenger, "outbox")) == 1


def test_a_destination_that_cannot_join_raises(shop):
    for work in ({}, {"dsn": f"sqlite:///{shop.rig.folder}/another.db"}):
        messenger = shop.open(work=work)
        with Session(shop.engine) as session, pytest.raises(ConfigError, match="cannot join"):
            messenger.dispatch(Ping(), TransactionStamp(session))


def test_a_transaction_can_be_required(shop):
    def forwards(message: Pong, bus: MessageBus):
        bus.dispatch(Ping())

    work = {"outbox": "outbox", "require_transaction": True}
    messenger = shop.open(forwards, work=work, routing={Ping: "work"})

    with pytest.raises(ConfigError, match="require_transaction"):
        messenger.dispatch(Ping())
    messenger.dispatch(Pong())
    assert len(stored(messenger, "outbox")) == 1


def test_the_relay_keeps_keys_ids_and_delays_and_needs_no_classes(shop):
    work = shop.rig.exchange({"work": ["test.ping"]}) | {"dsn": "in-memory://", "outbox": "outbox"}
    shop.open(work=work).dispatch_many([Envelope(Ping(), [MessageIdStamp("m")]), Pong()])
    shop.open(work=work).dispatch(Ping(), DelayStamp(3_600_000))
    relay = shop.open(work=work)

    relay.consume("outbox", until_empty=True)

    assert [delivery.headers["X-Bridge-Id"] for delivery in stored(relay)] == ["m"]
    assert [delivery.state for delivery in stored(relay, "outbox")] == ["delayed"]
    assert ["No queue binds 'test.pong'" in it.error for it in failures(relay)] == [True]


@on_databases
def test_the_relay_waits_out_an_outage_and_keeps_the_order(shop, rig, own_server):
    server = own_server(Redis())
    server.stop()
    messenger = rig.open(**shop.settings(work={"dsn": server.dsn, "outbox": "outbox"}))
    messenger.dispatch_many(map(Ping, range(300)))
    relay = rig.start("consume", "outbox", "--until-empty")

    wait_until(lambda: rig.log_of(relay).count("Cannot send to work") >= 6)
    server.start()

    assert relay.wait() == 0
    assert [it.body for it in stored(messenger)] == [b'{"number":%d}' % n for n in range(300)]
    assert (failures(messenger), stored(messenger, "outbox")) == ([], [])


@on("postgresql", "pgbouncer", "mysql", "mysql8")
def test_a_row_that_commits_late_is_still_relayed(shop):
    messenger = shop.open(work={"outbox": "outbox"})

    with Session(shop.engine) as slow:
        messenger.dispatch(Ping(1), TransactionStamp(slow))
        messenger.dispatch(Ping(2))
        assert messenger.consume("outbox", until_empty=True) == 1
        slow.commit()

    assert messenger.consume("outbox", until_empty=True) == 1


@on_all_databases
def test_handlers_and_what_they_dispatch_commit_or_roll_back_together(shop):
    attempts = []

    def books_and_tells(message: Booked, session: Session, bus: MessageBus):
        session.execute(message.insert)
        session.commit()
        bus.dispatch(Ping())
        bus.dispatch(Pong(), DispatchAfterCurrentBusStamp())

    def fails_once(message: Booked):
        attempts.append(shop.effects())
        if len(attempts) == 1:
            raise ValueError

    messenger = shop.open(
        books_and_tells,
        fails_once,
        joined=QUICK | {"outbox": "outbox"},
        after=QUICK,
        routing={Booked: "work", Ping: "joined", Pong: "after"},
    )
    messenger.dispatch(shop.booked(1))
    messenger.consume("work", until_empty=True)

    assert (attempts, shop.effects()) == ([[], []], [1])
    assert [len(stored(messenger, name)) for name in ("outbox", "after")] == [1, 1]


@on_all_databases
def test_async_handlers_get_an_async_session(shop):
    async def books(message: Booked, session: AsyncSession, bus: MessageBus):
        await session.execute(message.insert)
        await bus.dispatch_async(Ping())
        if message.number == 0:
            raise ValueError

    messenger = shop.open(books, work={"inbox": True}, routing={Booked: "work", Ping: "outbox"})
    messenger.dispatch_many(map(shop.booked, range(40)))
    messenger.consume("work", until_empty=True, concurrency=40)

    assert shop.effects() == list(range(1, 40))
    assert len(stored(messenger, "outbox")) == 39


def test_local_handlers_join_the_transaction_of_their_caller(shop):
    def nests(message: Ping, bus: MessageBus):
        bus.dispatch(shop.booked(2))
        raise ValueError

    messenger = shop.open(book, nests, routing={Pong: "work"})

    with Session(shop.engine) as session:
        messenger.dispatch(shop.booked(1), TransactionStamp(session))
        session.rollback()
    with pytest.raises(HandlerFailed, match="ValueError"):
        messenger.dispatch(Ping())
    messenger.dispatch(shop.booked(3))

    assert shop.effects() == [3]


def test_a_handler_that_rolls_back_is_not_taken_for_a_success(shop):
    def rolls_back(message: Booked, session: Session):
        session.rollback()

    messenger = shop.open(book, rolls_back)
    messenger.dispatch(shop.booked(1))
    messenger.consume("work", until_empty=True)

    assert "begin_nested" in failures(messenger)[0].error


@on_all_databases
def test_the_inbox_gives_each_handler_one_effect(shop):
    @handler(batch_size=10)
    def books_many(messages: list[Booked], session: Session):
        for message in messages:
            session.execute(shop.booked(-message.number).insert)

    messenger = shop.open(book, books_many, work={"inbox": True})
    for number in (1, 2, 1, 1, 2, 3):
        messenger.dispatch(shop.booked(number), MessageIdStamp(f"id-{number}"))

    assert messenger.consume("work", until_empty=True, concurrency=3) == 6
    assert shop.effects() == [-3, -2, -1, 1, 2, 3]


@dataclass(frozen=True)
class Paid(Booked):
    message_name = "ledger.paid"

    @property
    def idempotency_key(self):
        return self.number


@pytest.mark.parametrize("no_id", [{}, {"X-Bridge-Id": ""}])
def test_a_message_without_an_id_needs_an_idempotency_key(shop, no_id):
    messenger = shop.open(book, work={"inbox": True})
    body = b'{"number":1,"table":"%s"}' % shop.table.encode()
    names = ("ledger.paid", "ledger.paid", "ledger.booked")
    messenger.transport("work").send([Packet(body, {"type": name} | no_id) for name in names])

    messenger.consume("work", until_empty=True)

    assert shop.effects() == [1]
    assert ["idempotency_key" in it.error for it in failures(messenger)] == [True]


@on_all_databases
def test_the_inbox_forgets_after_its_time(shop):
    messenger = shop.open(book, work={"inbox": {"keep": "100ms"}})

    def is_handled_again():
        messenger.dispatch(Paid(1, shop.table))
        messenger.consume("work", until_empty=True)
        return len(shop.effects()) > 1

    assert wait_until(is_handled_again)


@on_all_databases
def test_what_could_not_leave_after_the_commit_leaves_on_the_retry(shop, monkeypatch):
    def books_and_tells(message: Booked, session: Session, bus: MessageBus):
        session.execute(message.insert)
        bus.dispatch(Ping())

    routing = {Booked: "work", Ping: "after"}
    messenger = shop.open(books_and_tells, work={"inbox": True}, after=QUICK, routing=routing)

    def fail_once(packets):
        monkeypatch.undo()
        raise TransportError("down")

    monkeypatch.setattr(messenger.transport("after"), "send", fail_once)
    for _ in range(2):
        messenger.dispatch(shop.booked(1), MessageIdStamp("same"))
        messenger.consume("work", until_empty=True)

    assert (shop.effects(), len(stored(messenger, "after"))) == ([1], 1)


def test_an_inbox_needs_the_transaction_middleware():
    with pytest.raises(ConfigError, match=r"needs `middleware: \[transaction\]`"):
        queued(book, transport={"inbox": True})


@on_databases
@pytest.mark.timeout(400)
def test_ten_thousand_messages_have_ten_thousand_effects_under_sigkill(shop, rig, servers):
    work = {"dsn": servers("redis").dsn, "outbox": "outbox", "inbox": True}
    messenger = rig.open(**shop.settings(work=work), subscribers=["tests.support.ledger.book"])
    chance = random.Random(1)
    names = ("outbox", "outbox", "work", "work")
    workers = [rig.start("consume", name) for name in names]

    def is_empty():
        return not any(sum(messenger.transport(it).count(rig.name(it))) for it in names[1:3])

    def replace(index):
        workers[index].kill()
        workers[index] = rig.start("consume", names[index])

    for sent in range(1000, 10_001, 1000):
        with Session(shop.engine) as session, session.begin():
            messages = map(shop.booked, range(sent - 1000, sent))
            messenger.dispatch_many(messages, TransactionStamp(session))
        wait_until(lambda: messenger.transport("outbox").count(rig.name("outbox")).ready < 1000)
        replace(chance.choice([0, 1]))
        wait_until(lambda goal=sent - 700: len(shop.effects()) >= goal)
        replace(chance.choice([2, 3]))
    wait_until(is_empty, timeout=300)

    assert shop.effects() == list(range(10_000))
    assert failures(messenger) == []


def test_a_savepoint_undoes_what_was_dispatched_and_handled_in_it(shop):
    def books_and_fails(message: Booked, session: Session, bus: MessageBus):
        session.execute(message.insert)
        bus.dispatch(Pong(message.number))
        raise ValueError

    def carries_on(message: Ping, session: Session, bus: MessageBus):
        bus.dispatch(Pong(7))
        with suppress(HandlerFailed), session.begin_nested() if message.number else nullcontext():
            bus.dispatch(shop.booked(1))

    messenger = shop.open(books_and_fails, carries_on, routing={Pong: "outbox"})

    with pytest.raises(HandlerFailed):
        messenger.dispatch(Ping(0))
    messenger.dispatch(Ping(1))

    assert shop.effects() == []
    assert [delivery.body for delivery in stored(messenger, "outbox")] == [b'{"number":7}']


@on("postgresql")
@pytest.mark.parametrize("is_async", [False, True])
def test_a_swallowed_database_error_is_not_taken_for_a_commit(shop, is_async):
    def swallows(message: Booked, session: Session):
        with suppress(DBAPIError):
            session.execute(text("SELECT * FROM nowhere"))

    async def swallows_async(message: Booked, session: AsyncSession):
        await session.run_sync(lambda inner: swallows(message, inner))

    messenger = shop.open(swallows_async if is_async else swallows)
    messenger.dispatch(shop.booked(1))

    assert messenger.consume("work", until_empty=True) == 0
    assert "after a database error" in failures(messenger)[0].error


def test_nested_handlers_share_a_callers_connection(shop):
    def nests(message: Ping, bus: MessageBus):
        bus.dispatch(Pong())

    def tells(message: Pong, bus: MessageBus):
        bus.dispatch(shop.booked(1))

    messenger = shop.open(nests, tells, routing={Booked: "outbox"})
    with shop.engine.begin() as connection:
        messenger.dispatch(Ping(), TransactionStamp(connection))

    assert len(stored(messenger, "outbox")) == 1


def test_a_relay_that_waits_for_its_broker_holds_up_no_other_transport(shop):
    handled = []

    def on_pong(message: Pong):
        handled.append(message)

    down = {"dsn": f"redis://127.0.0.1:{free_port()}", "outbox": "outbox"}
    messenger = shop.open(on_pong, work=down, jobs=QUICK, routing={Ping: "work", Pong: "jobs"})
    messenger.dispatch_many([*map(Ping, range(2000)), Pong()])

    with running(messenger, "outbox", "jobs"):
        wait_until(lambda: handled)
    assert len(stored(messenger, "outbox")) == 2000


def test_unrouted_messages_stay_bounded_in_transactions(shop):
    messenger = shop.open(work=shop.rig.exchange({}, unrouted_limit=2))

    def is_trimmed():
        with shop.engine.begin() as connection:
            messenger.dispatch_many([Ping()] * 3, TransactionStamp(connection))
        return stored(messenger, queue=shop.rig.name("events.unrouted"))[0].receipt > 1

    assert wait_until(is_trimmed)


@on("sqlite", "postgresql", "mysql")
def test_an_inbox_whose_table_is_dropped_creates_it_again(shop):
    messenger = shop.open(book, work={"inbox": True})
    messenger.dispatch(shop.booked(1))
    messenger.consume("work", until_empty=True)
    with shop.engine.begin() as connection:
        connection.execute(text("DROP TABLE messenger_inbox"))

    messenger.dispatch(shop.booked(2))
    with running(messenger, "work"):
        wait_until(lambda: shop.effects() == [1, 2])
