import os
import shutil
import stat
import time

import pytest

from bridge.errors import TransportMisconfigured
from bridge.stamps import DelayStamp
from bridge.testing.probe import Probe
from bridge.testing.rig import take, wait_until
from bridge.transports import Packet
from bridge.transports.filesystem import clock
from bridge.worker.failures import Selection
from tests.support.apps import on, running, stored

pytestmark = on("filesystem")

HOUR_MS = 3_600_000


def set_the_system_clock(monkeypatch, hours):
    real_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real_ns() + hours * HOUR_MS * 10**6)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)


def let_time_pass(monkeypatch, milliseconds):
    uptime = clock._uptime
    monkeypatch.setattr(clock, "_uptime", lambda: uptime() + milliseconds * 10**6)


def names_read_by_a_poll(receiver, monkeypatch):
    names, listdir = [], os.listdir

    def record(folder):
        found = listdir(folder)
        names.extend(found)
        return found

    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", record)
        assert receiver.receive(1, 0) == []
    return names


@pytest.mark.parametrize("are_among_the_ready", [False, True])
def test_a_poll_reads_no_delayed_message(rig, monkeypatch, are_among_the_ready):
    messenger = rig.open({"work": rig.queue("work")})
    transport, queue = messenger.transport("work"), rig.name("work")
    transport.send([Packet(b"{}", {}, HOUR_MS + number * 1000) for number in range(200)])
    receiver = rig.receiver(messenger, "work", "work")
    if are_among_the_ready:
        for delivery in stored(messenger):
            delivery.receipt.rename(transport.folders_of(queue).waiting / delivery.receipt.name)

    wait_until(lambda: len(names_read_by_a_poll(receiver, monkeypatch)) < 10, 20)

    assert transport.count(queue) == (0, 200, 0)


def test_long_delays_end_in_order_and_leave_no_folders(rig, monkeypatch):
    messenger = rig.open({"work": rig.queue("work")})
    for hours in (1000, 1, 30):
        messenger.dispatch(Probe(hours), DelayStamp(hours * HOUR_MS))

    let_time_pass(monkeypatch, 29 * HOUR_MS)
    assert messenger.consume(until_empty=True) == 1
    let_time_pass(monkeypatch, 2000 * HOUR_MS)
    messenger.consume(until_empty=True)

    assert rig.numbers() == [1, 30, 1000]
    assert not list((rig.folder / "queues" / rig.name("work") / "delayed").iterdir())


def test_a_clock_that_is_set_back_hides_nothing_and_keeps_the_order(rig, monkeypatch):
    rig.open({"work": rig.queue("work")}).dispatch(Probe(1))

    set_the_system_clock(monkeypatch, -1)
    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch(Probe(2))
    messenger.consume(until_empty=True)

    assert rig.numbers() == [1, 2]


def test_a_clock_that_is_set_forward_ends_no_delay_and_no_lease(rig, monkeypatch):
    messenger = rig.open({"work": rig.queue("work")})
    messenger.dispatch(Probe(1))
    messenger.dispatch(Probe(2), DelayStamp(600_000))
    take(rig.receiver(messenger, "work", "work"), 1)

    set_the_system_clock(monkeypatch, 1)

    assert rig.open({"work": rig.queue("work")}).consume(until_empty=True) == 0


def test_a_reboot_with_the_clock_behind_hides_nothing(rig, monkeypatch):
    rig.open({"work": rig.queue("work")}).dispatch(Probe(1))

    monkeypatch.setattr(clock, "boot_name", lambda: "next")
    set_the_system_clock(monkeypatch, -1000)

    assert rig.open({"work": rig.queue("work")}).consume(limit=1, time_limit=20) == 1


def test_the_folders_of_a_delay_are_as_open_to_other_users_as_their_queue(rig):
    messenger = rig.open({"work": rig.queue("work")})
    messenger.setup_transports()
    queue = rig.folder / "queues" / rig.name("work")
    queue.chmod(0o2770)

    messenger.dispatch(Probe(1), DelayStamp(HOUR_MS))

    folders = [path for path in queue.glob("delayed/**") if path.is_dir()]
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in folders} == {0o2770}


def test_counting_creates_no_folder(rig):
    messenger = rig.open({"work": rig.queue("work")})

    assert messenger.transport("work").count(rig.name("work")) == (0, 0, 0)
    assert not (rig.folder / "queues").exists()


def test_a_folder_that_is_removed_under_a_worker_and_a_sender_comes_back(rig):
    worker = rig.open({"in": rig.exchange({"in": ["#"]})})
    sender = rig.open({"out": rig.exchange({})})
    worker.setup_transports()
    with running(worker):
        sender.dispatch(Probe(1))
        wait_until(lambda: rig.numbers() and not stored(worker, "in"))

        (rig.folder / "queues").rename(rig.folder / "removed")
        wait_until(lambda: list(rig.folder.glob("queues/.bindings/*/*.json")))
        sender.dispatch(Probe(2))

        wait_until(lambda: 2 in rig.numbers())


def test_a_removed_folder_is_no_outage_to_a_sender_that_may_not_create_it(rig):
    messenger = rig.open({"work": rig.queue("work", auto_setup=False)})
    messenger.setup_transports()
    messenger.dispatch(Probe(1))

    shutil.rmtree(rig.folder / "queues")

    with pytest.raises(TransportMisconfigured):
        messenger.dispatch(Probe(2))


@pytest.mark.parametrize("deleted", ["*.json", "version"])
def test_a_sender_notices_changed_bindings_whichever_file_is_deleted(rig, deleted):
    rig.open({"in": rig.exchange({"a": ["#"]})}).setup_transports()
    [folder] = (rig.folder / "queues/.bindings").iterdir()
    os.utime(folder, (0, 0))  # A folder's time moves in ticks, and this test may fit in one.
    sender = rig.open({"out": rig.exchange({})})
    sender.dispatch(Probe(1))

    for file in [*folder.glob("*.json"), *folder.glob(deleted)]:
        file.unlink(missing_ok=True)
    sender.dispatch(Probe(2))

    assert len(stored(sender, "out", rig.name("a"))) == 1
    assert len(list(sender.failures.find(Selection(transport="out")))) == 1
