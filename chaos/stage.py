"""The processes of one run, and the faults that can be done to them."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parent.parent
#: Seconds, for the lease, the heartbeat and the send timeout. Short, so that faults can outlast it.
PATIENCE = 2


class Stage(ExitStack):
    def __init__(self, folder, choices, variables):
        super().__init__()
        self.folder = folder
        self._choices = choices
        self._environment = os.environ | {"CHAOS_FOLDER": str(folder), **variables}
        self._processes = {}
        self.callback(lambda: [self._kill(name) for name in self._processes])

    def configure(self, dsn, queue_options):
        sending = {
            "exchange": {"name": "chaos", "type": "topic"},
            **dict.fromkeys(["lease", "heartbeat", "send_timeout"], PATIENCE),
        }
        queues = {"queues": {"numbers": {"binding_keys": ["chaos.#"], **queue_options}}}
        transports = {
            "work": {"dsn": dsn, "options": sending | queues, "retry_strategy": {"delay": 100}},
            "publishing": {"dsn": dsn, "options": sending},
        }
        settings = {"subscribers": "chaos.app", "transports": transports, "routing": {"*": "work"}}
        (self.folder / "messenger.yaml").write_text(json.dumps({"messenger": settings}))
        return self.folder / "messenger.yaml"

    def start(self, *names):
        consume = ["bridge", "-c", self.folder / "messenger.yaml", "consume", "work"]
        commands = {
            "publisher": ["chaos.publisher", self._choices.random()],
            "worker": consume,
            "threaded-worker": [*consume, "--concurrency=4"],
        }
        for name in names or commands:
            with (self.folder / f"{name}.log").open("ab") as log:
                self._processes[name] = subprocess.Popen(
                    [sys.executable, "-m", *map(str, commands[name])],
                    cwd=ROOT,
                    process_group=0,  # A stopped member gets an orphaned group hung up.
                    env=self._environment,
                    stdout=log,
                    stderr=log,
                )

    def require_alive(self):
        for name, process in self._processes.items():
            if process.poll() is not None:
                log = (self.folder / f"{name}.log").read_text()[-3000:]
                raise RuntimeError(f"The {name} exited by itself with {process.returncode}:\n{log}")

    def kill_a_worker(self):
        self._replace(self._a_worker())

    def kill_all_workers(self):
        self._replace("worker", "threaded-worker")

    def kill_everyone(self):
        self._replace(*self._processes)

    def kill_the_publisher(self):
        self._replace("publisher")

    def freeze_a_worker(self):
        process = self._processes[self._a_worker()]
        process.send_signal(signal.SIGSTOP)
        time.sleep(3 * PATIENCE + 1)  # RabbitMQ lets two heartbeats pass, and looks once in each.
        process.send_signal(signal.SIGCONT)

    def _a_worker(self):
        return self._choices.choice(["worker", "threaded-worker"])

    def _replace(self, *names):
        for name in names:
            self._kill(name)
        self.start(*names)

    def _kill(self, name):
        self._processes[name].kill()
        self._processes[name].wait()
