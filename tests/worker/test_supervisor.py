import re

import psutil

from bridge.testing.probe import Probe
from bridge.testing.rig import wait_until


def consumers(rig, **settings):
    transports = {"work": rig.queue("work", lease=1), "idle": rig.queue("idle")}
    named = {"busy": {"transports": ["work"], **settings}, "quiet": {"transports": ["idle"]}}
    return rig.open(transports, consumers=named)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_consumers_are_replaced_at_max_messages_and_stop_together(rig):
    messenger = consumers(rig, processes=2, max_messages=2)
    messenger.dispatch_many(map(Probe, range(9)))
    supervisor = rig.start("run", "--health-dir", rig.folder / "health")

    wait_until(lambda: len(rig.numbers()) == 9 and (rig.folder / "health/ready").exists())
    children = psutil.Process(supervisor.pid).children()
    supervisor.terminate()

    assert (supervisor.wait(), len(children)) == (0, 3)
    assert all(map(is_gone, children))
    assert len({entry["pid"] for entry in rig.entries()}) >= 5
    assert re.search(r"busy +work +2 +2", rig.run("debug").stdout)


def test_a_consumer_that_keeps_dying_waits_longer_each_time(rig):
    consumers(rig).dispatch(Probe(1, kills=True))
    supervisor = rig.start("run", "busy")

    def pauses():
        return re.findall(r"exited with 9, restarting in ([\d.]+)", rig.log_of(supervisor))

    wait_until(lambda: len(pauses()) >= 3)
    supervisor.terminate()

    assert float(pauses()[0]) < float(pauses()[1]) < float(pauses()[2])
    assert supervisor.wait() == 0


def test_workers_finish_their_message_and_exit_when_the_supervisor_is_killed(rig):
    consumers(rig, processes=2).dispatch(Probe(1, gate="go"))
    supervisor = rig.start("run", "busy")
    wait_until(lambda: rig.numbers("started"))
    children = psutil.Process(supervisor.pid).children()

    supervisor.kill()
    wait_until(lambda: any(map(is_gone, children)))
    rig.open_gate("go")

    wait_until(lambda: all(map(is_gone, children)))
    assert (len(children), rig.numbers()) == (2, [1])


def test_cron_starts_only_what_has_work_and_is_not_running(rig):
    consumers(rig, max_messages=3).dispatch_many(Probe(n, gate="go") for n in range(5))
    first = rig.start("run", "--cron")
    wait_until(lambda: rig.numbers("started"))

    overlapping = rig.run("run", "--cron")
    rig.open_gate("go")

    assert "busy is running already" in overlapping.stderr
    assert "quiet has no work" in overlapping.stderr
    assert (first.wait(), rig.numbers()) == (0, [0, 1, 2])
    assert (rig.run("run", "--cron").returncode, len(rig.numbers())) == (0, 5)


def test_cron_leaves_out_a_consumer_that_opts_out(rig):
    consumers(rig, cron_run=False).dispatch(Probe(1))

    assert (rig.run("run", "--cron").returncode, rig.numbers()) == (0, [])
