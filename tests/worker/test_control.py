"""Priorities, limits, events and debugging aids."""

import json
import signal
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from bridge import UnrecoverableError
from bridge.stamps import TransportNamesStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import take, wait_until
from bridge.transports import Packet
from bridge.worker.events import MessageFailed, MessageHandled, WorkerEvent
from bridge.worker.window import Pace
from tests.support.apps import Ping, failures, on, queued, running, stored
from tests.support.servers import SERVERS, Redis, free_port


def ready(rig, messenger):
    return messenger.transport("work").count(rig.name("work")).ready


@on("sqlite", "rabbitmq", "redis")
def test_an_earlier_transport_is_emptied_first(rig):
    messenger = rig.open({"low": rig.queue("low"), "high": rig.queue("high")})
    messenger.dispatch_many(map(Probe, range(300, 600)))
    messenger.dispatch_many(map(Probe, range(300)), TransportNamesStamp("high"))

    messenger.consume("high", "low", limit=600)

    assert rig.numbers() == list(range(600))


def test_queues_of_one_transport_take_turns_unless_one_is_chosen(rig):
    messenger = rig.open({"all": rig.exchange({"a": ["#"], "b": ["#"], "c": ["#"]})})
    messenger.dispatch_many(Probe(number, seconds=0.02) for number in range(10))

    rig.run("consume", "--until-empty", "--queues", rig.name("c"))
    messenger.consume(limit=10)

    queues = [entry["queue"][-1] for entry in rig.entries()]
    assert (queues[:10], set(queues[10:])) == (["c"] * 10, {"a", "b"})


@on("sqlite", "rabbitmq", "redis", "postgresql")
def test_no_worker_hoards_slow_messages(rig):
    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch_many(Probe(number, gate="go", seconds=1) for number in range(40))
    workers = [rig.start("consume", "--until-empty") for _ in range(4)]
    wait_until(lambda: len(rig.entries("started")) == 4)

    assert ready(rig, messenger) == 36
    rig.open_gate("go")

    assert [worker.wait() for worker in workers] == [0] * 4
    shares = Counter(entry["pid"] for entry in rig.entries()).values()
    assert (sum(shares), max(shares) <= 11) == (40, True)


@on("sqlite", "rabbitmq", "redis")
def test_while_a_slow_message_runs_the_finished_are_acked_and_the_rest_go_back(rig):
    messenger = rig.open({"work": rig.queue("work", lease=2)})
    messenger.dispatch_many(Probe(n, gate="go" if n == 200 else "") for n in range(400))
    slow = rig.start("consume")
    wait_until(lambda: 200 in rig.numbers("started"))

    rig.start("consume")
    wait_until(lambda: len(rig.numbers()) == 399)
    slow.kill()
    rig.open_gate("go")

    wait_until(lambda: 200 in rig.numbers())
    assert sorted(rig.numbers()) == list(range(400))


@on("sqlite", "rabbitmq")
def test_clean_stops_are_never_counted_as_crashes(rig):
    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch_many(map(Probe, range(200)))
    handled = []

    def stop_often(event: MessageHandled):
        handled.append(event)
        if len(handled) % 20 == 0:
            event.worker.stop()

    messenger.listen(stop_often)
    while messenger.consume(until_empty=True):
        pass

    assert (rig.numbers(), failures(messenger)) == (list(range(200)), [])


@on("sqlite", "rabbitmq")
def test_among_concurrent_handlers_only_the_killer_is_parked(rig):
    messenger = rig.open({"work": rig.queue("work", lease=1)})
    messenger.dispatch_many(Probe(n, kills=n == 9, seconds=0.05) for n in range(24))
    work = messenger.transport("work")

    while len(set(rig.numbers())) < 23 or not work.count(rig.name("work.error")).ready:
        rig.run("consume", "--concurrency", 8, "--time-limit", 2)

    assert rig.numbers("started").count(9) == 5
    assert [json.loads(it.delivery.body)["number"] for it in failures(messenger)] == [9]


def test_a_sync_handler_past_its_limit_ends_the_process_and_loses_nothing(rig):
    messenger = rig.open({"work": rig.queue("work", lease=1)})
    messenger.dispatch_many([Probe(1), Probe(2, gate="go"), Probe(3)])

    finished = rig.run("consume", "--handler-timeout", 0.5)
    assert (finished.returncode, "past its limit of 0.5 s" in finished.stderr) == (1, True)
    rig.open_gate("go")
    messenger.consume(limit=2)

    assert sorted(rig.numbers()) == [1, 2, 3]


@pytest.mark.parametrize(
    ("flags", "reason", "started"),
    [
        (["--time-limit", 1], "time limit", 3),
        (["--memory-limit", "1M"], "memory limit", 1),
        (["--failure-limit", 2], "failure limit", 2),
    ],
)
def test_a_limit_stops_the_worker_cleanly(rig, flags, reason, started):
    messenger = rig.open({"work": rig.queue("work") | {"retry_strategy": {"max_retries": 0}}})
    messenger.dispatch_many(Probe(number, failures=9) for number in range(3))

    finished = rig.run("consume", *flags)

    assert (finished.returncode, reason in finished.stderr) == (0, True)
    assert (len(failures(messenger)), ready(rig, messenger)) == (started, 3 - started)


def test_stop_workers_stops_those_running_and_no_later_one(rig):
    messenger = rig.open({"work": rig.queue("work")})
    worker = rig.start("consume")
    wait_until(lambda: "Consuming" in rig.log_of(worker))

    rig.run("stop-workers")
    assert worker.wait() == 0

    messenger.dispatch_many([Probe(1, seconds=1), Probe(2)])
    assert messenger.consume(limit=2) == 2


def test_a_rate_limit_holds_back_one_transport_only(rig):
    limited = rig.queue("limited") | {"rate_limiter": {"limit": 3, "interval": "1s"}}
    messenger = rig.open({"limited": limited, "free": rig.queue("free")})
    messenger.dispatch_many(map(Probe, range(7)))
    messenger.dispatch(Probe(99), TransportNamesStamp("free"))

    started = time.time()
    messenger.consume(until_empty=True)

    times = [entry["time"] - started for entry in rig.entries() if entry["number"] != 99]
    assert all(moment >= index // 3 for index, moment in enumerate(times))
    assert (len(times), rig.numbers()[-1]) == (7, 6)


def test_listeners_see_every_step_and_cannot_break_the_worker(caplog):
    events = []

    def fails_for_one(message: Ping):
        if message.number:
            raise UnrecoverableError

    def record(event: WorkerEvent):
        events.append(type(event).__name__)

    def broken(event: MessageFailed):
        raise RuntimeError(f"will_retry={event.will_retry}")

    messenger = queued(fails_for_one, listeners=[record, broken])
    messenger.dispatch_many([Ping(0), Ping(1)])
    messenger.consume(until_empty=True)

    steps = ["MessageReceived", "MessageHandled", "MessageReceived", "MessageFailed"]
    assert events == ["WorkerStarted", *steps, "WorkerStopped"]
    assert ("will_retry=False" in caplog.text, len(failures(messenger))) == (True, 1)


@on("sqlite", "filesystem", *SERVERS)
def test_peek_and_no_ack_consume_nothing(rig):
    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch_many([Probe(1), Probe(2, failures=9), Probe(3)])

    peeked = json.loads(rig.run("peek", "work", "--format", "json").stdout)
    wait_until(lambda: ready(rig, messenger) == 3)
    rehearsed = rig.run("consume", "--no-ack")
    wait_until(lambda: ready(rig, messenger) == 3)

    assert [message["name"] for message in peeked] == ["probe.sent"] * 3
    assert (rehearsed.returncode, "probe 2 failed" in rehearsed.stderr) == (0, True)
    assert (rig.numbers("started"), failures(messenger)) == ([1, 2, 3], [])
    assert not any(delivery.crashes for delivery in stored(messenger))


def test_the_ready_file_follows_the_broker(rig, own_server):
    server, health = own_server(Redis()), rig.folder / "health"
    rig.open({"work": server.dsn})
    worker = rig.start("consume", "--health-dir", health)
    wait_until((health / "ready").exists)

    server.stop()
    wait_until(lambda: not (health / "ready").exists())
    touched = (health / "alive").stat().st_mtime
    wait_until(lambda: (health / "alive").stat().st_mtime > touched)
    server.start()
    wait_until((health / "ready").exists)

    server.stop()
    worker.send_signal(signal.SIGTERM)
    assert (worker.wait(), (health / "ready").exists()) == (0, False)


def test_reload_restarts_the_worker_on_new_code(rig):
    code = rig.folder / "reloaded.py"
    template = (
        "from bridge import handler\nfrom bridge.testing.probe import Probe\n"
        "@handler\ndef show(message: Probe): print({!r}, flush=True)\n"
    )
    code.write_text(template.format("first version"))
    messenger = rig.open({"work": rig.queue("work")}, subscribers=["reloaded"])
    watcher = rig.start("consume", "--reload")
    messenger.dispatch(Probe(1))
    wait_until(lambda: "first version" in rig.log_of(watcher))

    code.write_text("syntax error here")
    wait_until(lambda: "SyntaxError" in rig.log_of(watcher))
    code.write_text(template.format("the second version"))
    messenger.dispatch(Probe(2))

    wait_until(lambda: "second version" in rig.log_of(watcher))
    watcher.terminate()
    assert watcher.wait() == 0


@on("sqlite", "rabbitmq")
def test_a_message_that_merely_fails_beside_a_killer_is_not_blamed(rig):
    messenger = rig.open({"work": rig.queue("work", lease=1)})
    messenger.dispatch_many(
        [*map(Probe, range(300)), Probe(300, failures=1), Probe(301, kills=True)]
    )

    while not messenger.transport("work").count(rig.name("work.error")).ready:
        rig.run("consume", "--time-limit", 2)
    messenger.consume(until_empty=True)

    assert [json.loads(it.delivery.body)["number"] for it in failures(messenger)] == [301]


@on("rabbitmq")
def test_what_another_worker_released_is_not_hoarded_either(rig):
    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch_many(Probe(number, gate="go") for number in range(20))
    other = rig.receiver(messenger, "work", "work")
    held = take(other, 20)
    messenger.dispatch_many(map(Probe, range(100, 400)))
    rig.start("consume")
    wait_until(lambda: len(rig.numbers()) == 300)

    other.release(held)

    wait_until(lambda: len(rig.numbers("started")) == 301 and ready(rig, messenger) == 19)


def test_a_suspect_that_cannot_be_parked_holds_up_nothing(rig):
    down = f"redis://127.0.0.1:{free_port()}"
    messenger = rig.open({"work": rig.queue("work"), "failed": down}, failure_transport="failed")
    messenger.transport("work").send([Packet(b"{}", {"X-Bridge-Crashes": 4})])
    messenger.dispatch_many(map(Probe, range(5)))

    with running(messenger):
        wait_until(lambda: len(rig.numbers()) == 5)
    assert len(stored(messenger)) == 1


def test_a_buffer_is_kept_only_while_it_is_worked_off_briskly(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("bridge.worker.window.time", SimpleNamespace(monotonic=lambda: now[0]))
    pace, verdicts = Pace(), []
    for taken, waiting in [(3000, 4000), (500, 4000), (5, 1), (0, 1)]:
        pace.taken, now[0] = taken, now[0] + 1
        pace.measure()
        verdicts.append(pace.soon_clears(waiting))

    assert verdicts == [True, False, False, False]
