import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle

import psycopg
import pytest

from bridge import MessageRejected, TransportError
from bridge.stamps import DelayStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import take, wait_until
from bridge.transports import Packet
from tests.support.apps import failures, local, on, on_all_databases, running, stored


def execute(transport, statement, *parameters):
    database = transport.database
    return database.write(lambda connection: database.execute(connection, statement, *parameters))


def peek(rig, *arguments):
    listed = json.loads(rig.run("peek", "work", "--format", "json", *arguments).stdout)
    return {json.loads(it["body"])["number"]: (it["state"], it["attempts"]) for it in listed}


@on_all_databases
def test_each_message_shows_its_state_and_attempts(rig):
    retry_late = {"retry_strategy": {"delay": 3_600_000}}
    messenger = rig.open({"work": rig.queue("work") | retry_late})
    messenger.dispatch(Probe(1, failures=1))
    messenger.consume(limit=1)
    messenger.dispatch_many([Probe(2), Probe(3)])
    messenger.dispatch(Probe(4), DelayStamp(3_600_000))
    take(rig.receiver(messenger, "work", "work"), 1)

    assert peek(rig) == {
        1: ("retrying", 1),
        2: ("in progress", 0),
        3: ("ready", 0),
        4: ("delayed", 0),
    }


@on_all_databases
def test_handled_messages_are_kept_for_a_while_and_waiting_ones_for_ever(rig):
    messenger = rig.open({"work": rig.queue("work", keep_handled="1h")})
    messenger.dispatch_many([Probe(1), Probe(2)])
    messenger.consume(limit=1)
    assert peek(rig, "--handled") == {1: ("handled", 0)}

    work = messenger.transport("work")
    long_ago = "created_at = '2020-01-01 00:00:00', available_at = '2020-01-01 00:00:00'"
    execute(work, f"UPDATE {work.table} SET {long_ago} WHERE queue_name LIKE ?", rig.name("%"))
    messenger.consume(until_empty=True)

    assert peek(rig, "--handled") == {2: ("handled", 0)}


@on_all_databases
def test_a_fan_out_that_fails_leaves_no_copy(rig, monkeypatch):
    messenger = rig.open({"work": rig.exchange({"a": ["#"], "b": ["#"]})})
    work = messenger.transport("work")
    insert_of, tables = work._insert_of, cycle([work.table, "missing"])
    monkeypatch.setattr(
        work, "_insert_of", lambda rows: insert_of(rows).replace(work.table, next(tables), 1)
    )

    with pytest.raises(TransportError, match="missing"):
        messenger.dispatch(Probe(1, "Each copy needs a statement of its own. " * 20_000))

    assert stored(messenger, queue=rig.name("a")) == stored(messenger, queue=rig.name("b")) == []


@on_all_databases
@pytest.mark.parametrize("headers", ["[]", "{}", "", "not json", '{"broken', ' {"a": "ż"}'])
def test_a_row_with_odd_headers_is_parked(rig, headers):
    messenger = rig.open({"work": rig.queue("work")})
    work = messenger.transport("work")
    work.send([Packet(b"body", {})])
    execute(
        work, f"UPDATE {work.table} SET headers = ? WHERE queue_name = ?", headers, rig.name("work")
    )

    messenger.consume(until_empty=True)

    assert [parked.delivery.body for parked in failures(messenger)] == [b"body"]
    assert stored(messenger) == []


@on("postgresql")
def test_a_notification_ends_the_wait(rig):
    messenger = rig.open({"work": rig.queue("work")})
    receiver = rig.receiver(messenger, "work", "work")
    receiver.receive(1, 0.01)
    rig.start("dispatch", "probe.sent", '{"number": 1}')
    gives_up_at = time.monotonic() + 60

    while not (deliveries := receiver.receive(1, 60)) and time.monotonic() < gives_up_at:
        pass  # The start of listening also ends a wait.

    assert (len(deliveries), time.monotonic() < gives_up_at) == (1, True)


@on("mysql")
def test_a_message_past_the_servers_limit_is_rejected_clearly(rig):
    messenger = rig.open({"work": rig.queue("work")})

    with pytest.raises(MessageRejected, match="max_allowed_packet"):
        messenger.dispatch(Probe(1, '"' * 6_000_000))


@on("postgresql", "pgbouncer")
def test_a_row_that_nobody_announces_is_found(rig):
    messenger = rig.open({"work": rig.queue("work"), "other": rig.queue("other")})
    messenger.dispatch(Probe(1))
    with running(messenger, "other", "work"):
        wait_until(rig.numbers)
        execute(
            messenger.transport("work"),
            "INSERT INTO messenger_messages (body, headers, queue_name, created_at, available_at) "
            "VALUES (?, ?, ?, '2020-01-01', '2020-01-01')",
            *('{"number": 2}', '{"type": "probe.sent"}', rig.name("work")),
        )

        wait_until(lambda: rig.numbers() == [1, 2])


def test_an_acknowledgement_waits_out_a_locked_database(rig, monkeypatch):
    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch(Probe(1))
    receiver, database = (
        rig.receiver(messenger, "work", "work"),
        messenger.transport("work").database,
    )
    deliveries, refusals = take(receiver, 1), []
    judge = database.dialect.is_contention
    monkeypatch.setattr(
        database.dialect, "is_contention", lambda it: refusals.append(it) or judge(it)
    )

    def acknowledge_under_the_lock(_):
        acknowledged = thread.submit(receiver.ack, deliveries)
        wait_until(lambda: refusals)
        return acknowledged

    with ThreadPoolExecutor(1) as thread:
        database.write(acknowledge_under_the_lock).result()

    assert stored(messenger) == []


@on("postgresql")
@pytest.mark.parametrize("use_notify", [True, False])
def test_a_send_notifies_unless_that_is_off(rig, use_notify):
    messenger = rig.open({"work": rig.queue("work", use_notify=use_notify)})
    with psycopg.connect(rig.broker.dsn, autocommit=True) as listener:
        listener.execute("LISTEN messenger_messages")
        messenger.dispatch(Probe(1))
        listener.execute("NOTIFY messenger_messages, 'last'")

        first, *_ = listener.notifies(timeout=60, stop_after=1)

    assert first.payload == (rig.name("work") if use_notify else "last")


@on("postgresql", "pgbouncer", "mysql", "mysql8")
def test_a_worker_that_hangs_in_mid_claim_blocks_its_rows_only_for_a_while(rig):
    messenger = rig.open({"work": rig.queue("work", send_timeout=1)})
    messenger.dispatch(Probe(1))
    hanging, other = (rig.receiver(messenger, "work", "work") for _ in range(2))
    taken = []

    def claim_and_hang(connection):
        if hanging._claim_rows(1, connection):
            taken.extend(take(other, 1))

    with suppress(TransportError):
        messenger.transport("work").database.write(claim_and_hang)

    assert len(taken) == 1


@on_all_databases
def test_the_reservation_of_a_killed_replay_expires(rig):
    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch(Probe(1))

    reserved = messenger.transport("work")._reserve(stored(messenger), 0.2)

    [delivery] = take(rig.receiver(messenger, "work", "work"), 1)
    assert [delivery.body] == [abandoned.body for abandoned in reserved]


@on_all_databases
def test_a_reservation_that_has_expired_does_not_end_the_next_one(rig):
    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch(Probe(1))
    work = messenger.transport("work")
    expired = work._reserve(stored(messenger), 0.05)
    wait_until(lambda: work._reserve(stored(messenger), 60))

    work._unreserve(expired)

    assert [delivery.state for delivery in stored(messenger)] == ["in progress"]


@pytest.mark.parametrize("interval", ["90s", "90000"])
def test_symfonys_intervals_take_a_duration_or_milliseconds(interval):
    messenger = local(transports={"work": f"sqlite:///unused.db?check_delayed_interval={interval}"})

    assert messenger.transport("work").options.check_delayed_interval == 90_000
