"""What a case is given: a broker, a fresh queue name, and ways to start and check processes."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from bridge import Messenger

ROOT = Path(__file__).parent.parent


class Run:
    def __init__(self, dsn, folder):
        self.dsn = dsn
        self.folder = folder
        self.queue = f"bench{secrets.token_hex(4)}"
        self.config = folder / f"{self.queue}.yaml"

    def messenger(self, handler="plain", *, options=None, work=None, also=(), **settings):
        """Everything is routed to the transport `work`, which the arguments can add to."""
        options = {"queue_name": self.queue} | (options(self.queue) if options else {})
        transports = {"work": {"dsn": self.dsn, "options": options, **(work or {})}}
        settings["transports"] = transports | settings.get("transports", {})
        subscribers = [*also, f"benchmarks.handlers.{handler}"]
        settings = {"subscribers": subscribers, "routing": {"*": "work"}} | settings
        self.config.write_text(json.dumps({"messenger": settings}))
        messenger = Messenger.from_yaml(self.config)
        messenger.setup_transports()
        return messenger

    @contextmanager
    def python(self, *arguments, count=0):
        environment = {"BENCH_COUNT": str(count), "BENCH_DSN": self.dsn, "BENCH_QUEUE": self.queue}
        environment["dramatiq_queue_prefetch"] = "1000"
        log = self.config.with_suffix(".log")
        with (
            log.open("ab") as errors,
            subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | environment,
                stdout=subprocess.PIPE,
                stderr=errors,
            ) as process,
        ):
            try:
                yield process
            except Exception as error:
                error.add_note(log.read_text()[-3000:])
                raise
            finally:
                process.terminate()

    def command(self, *arguments, count=0):
        return self.python("bridge", "-c", self.config, *arguments, count=count)

    def worker(self, *flags, count=0):
        return self.command("consume", *flags, count=count)

    def seconds_of(self, *arguments):
        started = time.perf_counter()
        with self.command(*arguments) as process:
            process.communicate()
            require(process.returncode, 0, "as the exit status")
        return time.perf_counter() - started


def seconds_reported(workers, count):
    """From the first message that any worker's stopwatch saw to the last."""
    firsts, lasts, seen = zip(*(json.loads(it.stdout.readline()) for it in workers), strict=True)
    require(len(set().union(*seen)), count, "messages handled")
    return max(lasts) - min(firsts)


def peak_memory(process):
    """In MiB. The figure from wait4 would include our own memory, from before the exec."""
    status, peak = Path(f"/proc/{process.pid}/status"), 0
    while process.poll() is None:
        if found := re.search(r"VmHWM:\s+(\d+)", status.read_text()):
            peak = int(found[1])
        time.sleep(0.02)
    return peak / 1024


def require(found, expected, what):
    if found != expected:
        raise RuntimeError(f"Expected {expected} {what}, and found {found}.")
