import signal
import subprocess
import sys
import time

import pytest

from bridge.routing.copies import parked_copy
from bridge.testing.probe import Probe
from bridge.transports import Delivery
from bridge.worker.failures import Selection
from tests.support.apps import on

PEAK_MEMORY = """
import atexit, sys
from bridge.cli import main
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
main()
"""


def park(rig, messenger, count):
    failed = Delivery(b"x" * 500, {"type": "probe.sent"}, rig.name("work"), None)
    for _ in range(0, count, 1000):
        copies = [
            parked_copy(failed, ValueError("no"), "work", rig.name("work.error"))
            for _ in range(min(count, 1000))
        ]
        messenger.transport("work").send(copies)


def peak_mebibytes(rig, *arguments):
    command = [sys.executable, "-c", PEAK_MEMORY, "-c", rig.config, *arguments]
    finished = subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True
    )
    return int(finished.stderr.partition(b"VmHWM:")[2].split()[0]) / 1024


@on("sqlite", "postgresql", "redis")
def test_a_hundred_thousand_failures_take_no_more_memory_than_a_thousand(rig):
    messenger = rig.open({"work": rig.queue("work")})
    park(rig, messenger, 1000)
    few = peak_mebibytes(rig, "failed:retry", "--all")
    park(rig, messenger, 100_000)

    assert peak_mebibytes(rig, "failed:show", "--all", "--format", "json") < few + 15
    assert peak_mebibytes(rig, "failed:retry", "--all") < few + 15
    assert messenger.transport("work").count(rig.name("work")).ready == 101_000
    assert messenger.transport("work").count(rig.name("work.error")).ready == 0


def test_a_replay_keeps_to_its_rate_and_ignores_later_failures(rig):
    messenger = rig.open({"work": rig.queue("work")})
    park(rig, messenger, 11)
    started, replayed = time.monotonic(), 0

    for _ in messenger.failures.retry(Selection(), per_second=10):
        replayed += 1
        park(rig, messenger, 1)

    assert (replayed, time.monotonic() - started >= 1) == (11, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_replay_repeats_nothing_and_tells_how_far_it_got(rig, number):
    messenger = rig.open({"work": rig.queue("work") | {"retry_strategy": {"max_retries": 0}}})
    messenger.dispatch_many(Probe(n, failures=1) for n in range(500))
    messenger.consume(until_empty=True)
    interrupted_after_a_send = f"""
import signal
from bridge.cli import main
from bridge.worker.failures import Failures

# A test run in the background ignores Ctrl-C, and passes that on.
signal.signal(signal.SIGINT, signal.default_int_handler)
replay = Failures._replay
Failures._replay = lambda *given: [replay(*given), signal.raise_signal({int(number)})][0]
main(["-c", {str(rig.config)!r}, "failed:retry", "--all"])
"""

    finished = subprocess.run([sys.executable, "-c", interrupted_after_a_send], capture_output=True)

    assert finished.returncode != 0
    assert b"Retried 200 messages." in finished.stdout
    assert messenger.transport("work").count(rig.name("work")).ready == 200
    assert messenger.transport("work").count(rig.name("work.error")).ready == 300
