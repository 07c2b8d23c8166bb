"""Queues whose tables, clocks and neighbours change under a running worker."""

import time
from contextlib import suppress

import pytest
from sqlalchemy import create_engine, inspect, text

from bridge import TransportError
from bridge.stamps import DelayStamp, TransactionStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import take, wait_until
from bridge.transports import Packet
from bridge.transports.sql import scan_start
from tests.support.apps import on, on_all_databases, stored

on_servers = on("postgresql", "pgbouncer", "mysql", "mysql8")


class Queue:
    """A queue in a table of its own, and another application's way into that database."""

    def __init__(self, rig, **options):
        self.rig = rig
        self.name = rig.name("work")
        self.table = self.name.replace("-", "_")
        self.messenger = rig.open({"work": rig.queue("work", table_name=self.table, **options)})
        self.transport = self.messenger.transport("work")
        self.transport.setup()
        self.engine = create_engine(self.transport.database.url)
        rig.callback(self.engine.dispose)

    def receiver(self):
        return self.rig.receiver(self.messenger, "work", "work")

    def sql(self, statement):
        with self.engine.begin() as connection:
            connection.execute(text(statement))

    def index_names(self):
        return [index["name"] for index in inspect(self.engine).get_indexes(self.table)]

    def drop_index(self):
        place = f"ON {self.table}" if self.engine.name == "mysql" else ""
        self.sql(f"DROP INDEX {self.table}_next {place}")


@pytest.fixture
def queue(rig):
    return Queue(rig)


@pytest.fixture
def skipping(monkeypatch):
    """Every scan counts as slow, and no later sweep makes up for a row that the floor hides."""
    monkeypatch.setattr(scan_start, "_SLOW_SCAN_SECONDS", -1)
    monkeypatch.setattr(scan_start, "_SHORTEST_PAUSE", 600)
    monkeypatch.setattr(scan_start, "_LONGEST_PAUSE", 600)


def poll_until_the_floor_rises(receiver):
    def start():
        assert receiver.receive(1, 0) == []
        return receiver._scan_start.time

    began = wait_until(start)
    wait_until(lambda: (start() - began).total_seconds() >= 2)


@on("postgresql")
def test_a_poll_does_not_pass_the_rows_that_an_old_transaction_keeps(queue):
    receiver = queue.receiver()
    with queue.engine.connect() as old, queue.engine.connect() as explaining:
        old.execute(text("SELECT txid_current()"))
        queue.sql(
            f"INSERT INTO {queue.table} (body, headers, queue_name, created_at, available_at) "
            f"SELECT '', '', '{queue.name}', '2020-01-01', '2020-01-01' "
            "FROM generate_series(1, 100000)"
        )
        queue.sql(f"DELETE FROM {queue.table}")
        receiver.receive(1, 0)
        next_rows = receiver._next_rows.replace("?", f"'{queue.name}'")
        queue.transport.database.dialect.prefer_index(explaining)
        explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT id {next_rows} LIMIT 1"
        plan = explaining.exec_driver_sql(explain).scalar()[0]["Plan"]

    assert plan["Shared Hit Blocks"] + plan["Shared Read Blocks"] < 20


@on("mysql")
def test_a_poll_does_not_read_the_delayed_rows(queue, monkeypatch):
    """MariaDB is tempted to when it expects many rows to be due, as deleted ones make it."""
    monkeypatch.setattr(scan_start, "_SLOW_SCAN_SECONDS", 600)
    receiver, database = queue.receiver(), queue.transport.database

    def index_steps(connection):
        def so_far():
            status = connection.exec_driver_sql("SHOW SESSION STATUS LIKE 'Handler_icp_attempts'")
            return int(status.one()[1])

        before = so_far()
        receiver._is_any_ready(connection)
        return so_far() - before

    queue.transport.send([Packet(b"", {}, delay=3_600_000)] * 10_000)
    with queue.engine.connect() as old:
        old.execute(text("START TRANSACTION WITH CONSISTENT SNAPSHOT"))
        queue.transport.send([Packet(b"", {})] * 10_000)
        queue.sql(f"DELETE FROM {queue.table} WHERE available_at = created_at")
        receiver.receive(1, 0)

        assert database.read(index_steps) < 10


@on("mysql", "mysql8")
def test_a_running_receiver_outlasts_the_loss_of_its_index(queue):
    receiver = queue.receiver()
    receiver.receive(1, 0)
    queue.messenger.dispatch(Probe(1))

    queue.drop_index()
    with suppress(TransportError):  # A worker tries again.
        receiver.receive(1, 0)

    assert len(receiver.receive(1, 0)) == 1


@on_servers
def test_the_floor_hides_no_row_that_commits_late_or_is_given_back(queue, skipping):
    owner, receiver = queue.receiver(), queue.receiver()
    queue.messenger.dispatch_many([Probe(1), Probe(2)])
    released, abandoned = take(owner, 2)
    receiver.receive(1, 0)

    with queue.engine.begin() as connection:
        queue.messenger.dispatch(Probe(3), TransactionStamp(connection))
        poll_until_the_floor_rises(receiver)
    assert [b'"number":3' in delivery.body for delivery in receiver.receive(9, 0)] == [True]

    owner.release([released])
    assert [delivery.body for delivery in receiver.receive(9, 0)] == [released.body]

    queue.sql(
        f"UPDATE {queue.table} SET delivered_at = '2020-01-01' WHERE id = {abandoned.receipt}"
    )
    assert [delivery.body for delivery in receiver.receive(9, 0)] == [abandoned.body]


@on("postgresql", "mysql")
def test_a_sweep_finds_a_row_that_is_dated_below_the_floor(queue, monkeypatch):
    monkeypatch.setattr(scan_start, "_SLOW_SCAN_SECONDS", -1)
    receiver = queue.receiver()
    receiver.receive(1, 0)

    queue.sql(
        f"INSERT INTO {queue.table} (body, headers, queue_name, created_at, available_at) "
        f"VALUES ('late', '[]', '{queue.name}', '2020-01-01', '2020-01-01')"
    )

    assert [delivery.body for delivery in take(receiver, 1)] == [b"late"]


@on_all_databases
def test_a_worker_restores_the_index_that_doctrine_has_dropped(queue):
    queue.drop_index()

    queue.receiver().receive(1, 0)

    assert queue.index_names() == [f"{queue.table}_next"]


def test_without_auto_setup_a_missing_index_is_only_reported(rig, caplog):
    queue = Queue(rig, auto_setup=False)
    queue.drop_index()

    queue.receiver().receive(1, 0)

    assert queue.index_names() == []
    assert "messenger setup-transports" in caplog.text


@on_all_databases
def test_a_receiver_whose_table_is_dropped_gives_up_its_claims_and_goes_on(queue):
    receiver = queue.receiver()
    queue.messenger.dispatch(Probe(1))
    held = take(receiver, 1)

    queue.sql(f"DROP TABLE {queue.table}")
    receiver.ack(held)

    assert receiver.renew(held) == held
    assert receiver.receive(1, 0) == []


@on_all_databases
def test_sending_in_a_transaction_recovers_from_a_dropped_table(queue):
    def send(number):
        with queue.engine.begin() as connection:
            queue.messenger.dispatch(Probe(number), TransactionStamp(connection))

    send(1)
    queue.sql(f"DROP TABLE {queue.table}")
    if queue.engine.name == "postgresql":  # There, the error ends the caller's transaction.
        with suppress(TransportError):
            send(2)
    send(3)

    assert [b'"number":3' in delivery.body for delivery in stored(queue.messenger)] == [True]


def step_the_clock(queue, monkeypatch, hours):
    """SQLite's own clock cannot be changed, so the rows move the other way."""
    columns = ("created_at", "available_at", "delivered_at")
    moves = ", ".join(f"{name} = datetime({name}, '{-hours} hours')" for name in columns)
    queue.sql(f"UPDATE {queue.table} SET {moves}")
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + hours * 3600)


@pytest.mark.parametrize("is_running", [True, False])
def test_a_clock_stepped_back_neither_hides_nor_reorders_messages(queue, monkeypatch, is_running):
    receiver = queue.receiver()
    if is_running:
        receiver.receive(1, 0)
    queue.messenger.dispatch(Probe(1))
    queue.messenger.dispatch(Probe(2), DelayStamp(600_000))

    step_the_clock(queue, monkeypatch, -1)
    queue.messenger.dispatch(Probe(3))

    assert [delivery.receipt for delivery in receiver.receive(9, 0)] == [1, 3]


def test_a_claim_can_be_acknowledged_after_the_clock_is_stepped_back(queue, monkeypatch):
    receiver = queue.receiver()
    queue.messenger.dispatch(Probe(1))
    held = take(receiver, 1)

    step_the_clock(queue, monkeypatch, -1)
    receiver.ack(held)

    assert stored(queue.messenger) == []


def test_a_clock_stepped_forward_takes_no_message_from_its_worker(queue, monkeypatch):
    owner, other = queue.receiver(), queue.receiver()
    queue.messenger.dispatch(Probe(1))
    held = take(owner, 1)
    other.receive(1, 0)

    step_the_clock(queue, monkeypatch, 1)

    assert other.receive(1, 0) == []
    assert owner.renew(held) == []
