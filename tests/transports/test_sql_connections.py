"""The pool that all users of a database share."""

import asyncio
import gc
import sqlite3
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from bridge import TransportError
from bridge.errors import Postponed
from bridge.stamps import TransactionStamp, TransportNamesStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import wait_until
from bridge.transports.dsn import Dsn
from bridge.transports.sql import lenders, stock
from bridge.transports.sql.connectors import mysql
from bridge.transports.sql.permits import NoFreeConnection, Permits
from bridge.transports.sql.urls import endpoint_of
from tests.support.apps import Ping, Pong, failures, local, on, running, stored
from tests.support.forks import in_child

TRANSACTIONAL = {"main": {"middleware": ["transaction"]}}
TEN = [f"t{number}" for number in range(10)]


class LimitedUser:
    """A user of the rig's PostgreSQL, whom the server allows only so many connections."""

    def __init__(self, rig, limit):
        self.name = rig.name("user").replace("-", "_")
        self.admin = rig.enter_context(psycopg.connect(rig.broker.dsn, autocommit=True))
        self.admin.execute(f"CREATE USER {self.name} CONNECTION LIMIT {limit}")
        self.admin.execute(f"CREATE SCHEMA AUTHORIZATION {self.name}")
        self.admin.execute(f"ALTER USER {self.name} SET search_path = {self.name}")
        self.dsn = rig.broker.dsn.replace("app@", f"{self.name}@")

    def connections(self):
        statement = "SELECT count(*) FROM pg_stat_activity WHERE usename = %s"
        return self.admin.execute(statement, [self.name]).fetchone()[0]

    def ten_transports(self, rig):
        transports = {name: rig.queue(name) | {"dsn": "doctrine://default"} for name in TEN}
        return rig.open(transports, connections={"default": self.dsn})


@on("postgresql")
def test_an_idle_worker_of_ten_transports_needs_six_connections(rig, caplog):
    messenger = LimitedUser(rig, 6).ten_transports(rig)

    with running(messenger, *TEN):
        for number, name in enumerate(TEN * 2):
            messenger.dispatch(Probe(number), TransportNamesStamp([name]))
            wait_until(lambda number=number: number in rig.numbers())

    assert "too many connections" not in caplog.text


@on("postgresql")
def test_forty_sending_threads_wait_their_turn_and_give_the_connections_back(rig, monkeypatch):
    monkeypatch.setattr(stock, "_MOST_IDLE_SECONDS", 1)
    user = LimitedUser(rig, 12)
    messenger = user.ten_transports(rig)
    messenger.setup_transports()

    def send(number):
        for name in TEN:
            messenger.dispatch(Probe(number), TransportNamesStamp([name]))

    with ThreadPoolExecutor(40) as threads:
        list(threads.map(send, range(40)))

    assert [len(stored(messenger, name)) for name in TEN] == [40] * 10
    wait_until(lambda: user.connections() == 0)


@on("postgresql")
def test_senders_behind_a_locked_table_fail_by_their_deadline(rig):
    user = LimitedUser(rig, 20)
    messenger = rig.open({"work": rig.queue("work", send_timeout=1) | {"dsn": user.dsn}})
    messenger.dispatch(Probe(0))

    with ThreadPoolExecutor(20) as threads, user.admin.transaction():
        user.admin.execute(f"LOCK TABLE {user.name}.messenger_messages")
        sends = [threads.submit(messenger.dispatch, Probe(1)) for _ in range(20)]
        errors = {type(send.exception(timeout=30)) for send in sends}

    assert errors == {TransportError}


@on("postgresql")
def test_handlers_that_hold_their_whole_share_hold_up_no_send_and_no_claim(rig):
    holding, release = threading.Event(), threading.Event()

    def holds(message: Ping, session: Session):
        session.execute(text("SELECT 1"))
        holding.set()
        release.wait(60)

    messenger = local(
        holds,
        connections={"default": f"{LimitedUser(rig, 5).dsn}?connection_limit=5"},
        buses=TRANSACTIONAL,
        transports={"work": "doctrine://default", "other": "doctrine://default?queue_name=other"},
        routing={Ping: "work", Pong: "other"},
    )
    messenger.dispatch_many(map(Ping, range(8)))
    receiver = messenger.transport("other").receiver("other")

    with messenger, closing(receiver), running(messenger, "work", concurrency=8):
        holding.wait(60)
        messenger.dispatch(Pong())
        receiver.ack(receiver.receive(1, 0))
        assert stored(messenger, "other") == []
        release.set()
        wait_until(lambda: not stored(messenger))
        assert failures(messenger) == []


def with_smallest_pool(dsn, *handlers):
    """Sync handlers have one connection, and async ones another."""
    connections = {"default": f"{dsn}?connection_limit=5"}
    return local(*handlers, connections=connections, buses=TRANSACTIONAL)


@on("postgresql")
def test_all_event_loops_share_one_limit_for_handlers(rig):
    running_at_once = []
    count = text(
        "SELECT count(*) FROM pg_stat_activity "
        "WHERE usename = current_user AND xact_start IS NOT NULL"
    )

    async def on_loop(message: Pong, session: AsyncSession):
        running_at_once.append(await session.scalar(count))
        await asyncio.sleep(0.02)

    messenger = with_smallest_pool(LimitedUser(rig, 20).dsn, on_loop)

    with messenger, ThreadPoolExecutor(6) as threads:
        list(threads.map(messenger.dispatch, [Pong()] * 12))

    assert running_at_once == [1] * 12


@on("postgresql")
def test_async_handlers_that_hold_their_whole_share_can_wait_for_a_sync_one(rig):
    def finds(message: Ping, session: Session):
        return session.scalar(text("SELECT 7"))

    async def asks(message: Pong, session: AsyncSession):
        await session.execute(text("SELECT 1"))
        return await asyncio.get_running_loop().run_in_executor(None, messenger.query, Ping())

    with with_smallest_pool(rig.broker.dsn, finds, asks) as messenger:
        assert messenger.query(Pong()) == 7


@on("postgresql")
def test_a_handler_that_waits_for_its_own_connection_is_told_so(rig, monkeypatch):
    monkeypatch.setattr(lenders, "_STANDSTILL_SECONDS", 0.2)

    def takes_two(message: Ping, session: Session):
        session.execute(text("SELECT 1"))
        with pytest.raises(Postponed, match="connection_limit"):
            session.get_bind().connect()

    with with_smallest_pool(rig.broker.dsn, takes_two) as messenger:
        messenger.dispatch(Ping())


@on("postgresql")
@pytest.mark.parametrize("message", [Ping(), Pong()], ids=["sync", "async"])
def test_handlers_wait_for_as_long_as_their_queue_moves(rig, monkeypatch, message):
    monkeypatch.setattr(lenders, "_STANDSTILL_SECONDS", 1.5)
    slow = text("SELECT 1 FROM pg_sleep(0.1)")

    def in_thread(message: Ping, session: Session):
        return session.scalar(slow)

    async def on_loop(message: Pong, session: AsyncSession):
        return await session.scalar(slow)

    messenger = with_smallest_pool(rig.broker.dsn, in_thread, on_loop)

    with messenger, ThreadPoolExecutor(24) as threads:
        assert list(threads.map(messenger.query, [message] * 24)) == [1] * 24


@pytest.mark.parametrize("limit", [5, 6, 7, 12, 81, 200])
def test_the_shares_and_the_listener_add_up_to_the_limit(limit, tmp_path):
    dsn = Dsn.parse(f"postgresql://127.0.0.1:1/shop?connection_limit={limit}")
    endpoint = endpoint_of(dsn, tmp_path)

    assert min(endpoint.limits.values()) >= 1
    assert sum(endpoint.limits.values()) + int(endpoint.may_listen) == limit


@on("postgresql", "mysql")
def test_event_loops_that_have_stopped_keep_no_connection_beyond_the_limit(rig):
    if rig.broker.dsn.startswith("mysql"):
        own_id, all_ids = "SELECT connection_id()", "SELECT id FROM information_schema.processlist"
    else:
        own_id, all_ids = "SELECT pg_backend_pid()", "SELECT pid FROM pg_stat_activity"
    used = set()

    async def on_loop(message: Pong, session: AsyncSession):
        used.add(await session.scalar(text(own_id)))

    database = rig.open({"work": rig.queue("work")}).transport("work").database
    runners = [rig.enter_context(asyncio.Runner()) for _ in range(4)]

    with with_smallest_pool(rig.broker.dsn, on_loop) as messenger:
        for runner in runners:
            runner.run(messenger.dispatch_async(Pong()))

        wait_until(lambda: len(used & {row[0] for row in database.run(all_ids)}) == 1)


@on("postgresql")
def test_what_a_handler_sets_on_its_connection_does_not_reach_the_queues(rig):
    def switches_tenant(message: Ping, session: Session):
        session.execute(text("SET search_path = nowhere"))

    messenger = local(
        switches_tenant,
        connections={"default": LimitedUser(rig, 5).dsn},
        buses=TRANSACTIONAL,
        transports={"work": "doctrine://default"},
        routing={Pong: "work"},
    )

    with messenger:
        messenger.dispatch(Ping())
        messenger.dispatch(Pong())

        assert len(stored(messenger)) == 1


@on("postgresql")
def test_messengers_that_are_never_closed_leave_nothing_behind(rig):
    user = LimitedUser(rig, 2)
    databases = weakref.WeakSet()

    for number in range(10):
        messenger = local(transports={"work": user.dsn}, routing={"*": "work"})
        messenger.dispatch(Ping(number))
        databases.add(messenger.transport("work").database)
    del messenger
    gc.collect()

    assert not databases


@on("sqlite", "postgresql", "mysql")
def test_children_forked_while_other_threads_send_can_send_too(rig):
    messenger = rig.open({"work": rig.queue("work", send_timeout=20)})
    messenger.dispatch(Probe(0))
    is_done = threading.Event()

    def keep_sending():
        while not is_done.wait(0.001):
            messenger.dispatch(Probe(0))

    with ThreadPoolExecutor(3) as threads:
        senders = [threads.submit(keep_sending) for _ in range(3)]
        children = [in_child(lambda: messenger.dispatch(Probe(1))) for _ in range(8)]
        is_done.set()

    assert [outcome() for outcome in children] == [""] * 8
    assert [sender.exception() for sender in senders] == [None] * 3
    assert sum(b'"number":1' in delivery.body for delivery in stored(messenger)) == 8


@on("mysql")
def test_a_child_inherits_no_lock_from_a_thread_that_is_connecting(rig, monkeypatch):
    openssl_lock, is_locked, make_context = threading.Lock(), threading.Event(), mysql._context

    def make_context_slowly(tls):
        with openssl_lock:
            is_locked.set()
            time.sleep(0.2)
            return make_context(tls)

    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch(Probe(0))
    messenger.transport("work").close()
    monkeypatch.setattr(mysql, "_context", make_context_slowly)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(messenger.dispatch, Probe(1))
        assert is_locked.wait(30)
        outcome = in_child(lambda: messenger.dispatch(Probe(2)))

    assert outcome() == ""


def test_a_child_forked_inside_an_sqlite_transaction_is_told_why_it_cannot_send(rig):
    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch(Probe(0))

    def fork(_):
        return in_child(lambda: messenger.dispatch(Probe(1)))()

    assert "forked during a transaction" in messenger.transport("work").database.write(fork)


@pytest.mark.parametrize("suffixes", [[""], ["", "-wal", "-shm"]])
def test_a_deleted_sqlite_file_is_left_by_the_worker_and_the_sender(rig, suffixes):
    messenger = rig.open({"work": rig.queue("work")})
    work = messenger.transport("work")
    path = work.database.url.database
    rig.start("consume", "work")
    messenger.dispatch(Probe(1))
    wait_until(lambda: rig.numbers() and not stored(messenger))

    for suffix in reversed(suffixes):
        Path(path + suffix).unlink()
    wait_until(lambda: work.database.has(work.tables[0]))
    messenger.dispatch(Probe(2))

    wait_until(lambda: rig.numbers() == [1, 2])
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@on("postgresql")
def test_sending_in_a_transaction_needs_no_second_connection(rig):
    """Behind a pooler, the transactions that wait for one could hold them all."""
    user = LimitedUser(rig, 5)
    transports = {"work": rig.exchange({"work": ["#"]}) | {"dsn": user.dsn}}
    with rig.open(transports) as deploying:
        deploying.setup_transports()
    messenger = rig.open(transports)
    engine = create_engine(messenger.transport("work").database.url, poolclass=NullPool)

    with engine.begin() as connection:
        user.admin.execute(f"ALTER USER {user.name} CONNECTION LIMIT 0")
        messenger.dispatch(Probe(1), TransactionStamp(connection))

        assert connection.scalar(text("SELECT count(*) FROM messenger_messages")) == 1


def test_a_permit_goes_to_whoever_has_waited_and_not_to_a_newcomer():
    permits = Permits(1)
    permits.acquire(None)

    async def overtake():
        waiting = asyncio.create_task(permits.acquire_async(None))
        await asyncio.sleep(0)
        permits.release()
        with pytest.raises(NoFreeConnection):
            permits.acquire(0)
        await waiting

    asyncio.run(overtake())


def test_a_cancelled_wait_costs_no_permit():
    permits = Permits(1)
    permits.acquire(None)

    async def cancel_as_the_permit_comes():
        waiting = asyncio.create_task(permits.acquire_async(None))
        await asyncio.sleep(0)
        permits.release()
        waiting.cancel()
        await asyncio.wait([waiting])

    asyncio.run(cancel_as_the_permit_comes())

    assert permits.free == 1
