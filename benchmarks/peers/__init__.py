"""The fastest peer on each broker, doing the same work: a typed object, and an ack after it.

Run as a module, each fills its queue and prints how many seconds that took.
"""

import subprocess
from pathlib import Path

from benchmarks.run import seconds_reported


def send(run, peer, count=20_000):
    with run.python(f"benchmarks.peers.{peer}_app", count=count) as filler:
        return count / float(filler.communicate()[0])


def consume(run, peer, count=20_000):
    send(run, peer, count)
    app = f"benchmarks.peers.{peer}_app"
    command = {
        "dramatiq": ("dramatiq", app, "--processes=1", "--threads=1"),
        "taskiq": ("taskiq", "worker", f"{app}:broker", "--workers=1", "--log-level=ERROR"),
        "huey": ("huey.bin.huey_consumer", f"{app}.huey", "--quiet"),
    }
    with run.python(*command.get(peer, (app, "consume")), count=count) as worker:
        return count / seconds_reported([worker], count)


def symfony_in_process(run, count=300_000):
    script = Path(__file__).with_name("symfony.php")
    return count / float(subprocess.check_output(["php", script, str(count)]))
