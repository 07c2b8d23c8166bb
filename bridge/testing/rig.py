"""A throwaway project on one broker, with real worker processes."""

import json
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import yaml

from bridge.messenger import Messenger
from bridge.testing.broker import Broker
from bridge.transports.base import Delivery, Receiver

Result = TypeVar("Result")


def wait_until(condition: Callable[[], Result], timeout: float = 60) -> Result:
    """The condition's first true result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"The condition did not come true within {timeout:g} s.")
        time.sleep(0.02)
    return result


def take(receiver: Receiver, count: int) -> list[Delivery]:
    taken: list[Delivery] = []

    def has_all() -> bool:
        taken.extend(receiver.receive(count - len(taken), 0.05))
        return len(taken) >= count

    wait_until(has_all)
    return taken


class Rig(ExitStack):
    """Names get a prefix of their own, so that tests can share a broker."""

    def __init__(self, broker: Broker, folder: Path) -> None:
        super().__init__()
        self.broker = broker
        self.folder = folder
        self.config = folder / "messenger.yaml"
        self._journal = folder / "journal"
        self._journal.touch()
        self._prefix = f"t{secrets.token_hex(4)}"
        self._logs: dict[int, Path] = {}

    def name(self, short: str) -> str:
        return f"{self._prefix}-{short}"

    def queue(self, short: str, **options: Any) -> dict[str, Any]:
        """A transport with one queue."""
        queues = {self.name(short): dict(self.broker.queue_options)}
        return self._transport(queue_name=self.name(short), queues=queues, **options)

    def exchange(
        self, bindings: Mapping[str, Iterable[str]], kind: str = "topic", **options: Any
    ) -> dict[str, Any]:
        """A transport on the rig's exchange. With no bindings it only publishes."""
        queues = {
            self.name(short): {"binding_keys": list(keys), **self.broker.queue_options}
            for short, keys in bindings.items()
        }
        exchange = {"name": self.name("events"), "type": kind}
        return self._transport(exchange=exchange, queues=queues or None, **options)

    def _transport(self, **options: Any) -> dict[str, Any]:
        return {
            "dsn": self.broker.dsn,
            "options": {**self.broker.options, **options},
            "retry_strategy": {"delay": 10},
        }

    def open(self, transports: Mapping[str, Any], **settings: Any) -> Messenger:
        """Write the configuration, with probes routed to the first transport, and load it."""
        services = {"bridge.testing.probe.ProbeSubscriber": {"arguments": [str(self._journal)]}}
        routing = {"*": next(iter(transports))}
        messenger = {"transports": dict(transports), "routing": routing, **settings}
        self.config.write_text(
            yaml.safe_dump({"services": services, "messenger": messenger}, sort_keys=False)
        )
        return self.enter_context(Messenger.from_yaml(self.config))

    def receiver(self, messenger: Messenger, transport: str, short: str) -> Receiver:
        receiver = messenger.transport(transport).receiver(self.name(short))
        self.callback(receiver.close)
        return receiver

    def start(self, *arguments: object) -> subprocess.Popen[bytes]:
        """Start a `messenger` command. It is killed when the rig closes."""
        log = self.folder / f"process-{len(self._logs)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(self._command(arguments), stdout=output, stderr=output)
        self._logs[process.pid] = log
        self.callback(lambda: print(self.log_of(process)[-5000:]))
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def log_of(self, process: subprocess.Popen[bytes]) -> str:
        return self._logs[process.pid].read_text()

    def run(self, *arguments: object, answers: str = "") -> subprocess.CompletedProcess[str]:
        command = self._command(arguments)
        return subprocess.run(command, input=answers, capture_output=True, text=True, timeout=120)

    def _command(self, arguments: Iterable[object]) -> list[str]:
        return [sys.executable, "-m", "bridge", "-c", str(self.config), *map(str, arguments)]

    def open_gate(self, gate: str) -> None:
        (self.folder / gate).touch()

    def entries(self, step: str = "handled") -> list[dict[str, Any]]:
        # The last piece is empty, or a line that is still being written.
        entries = map(json.loads, self._journal.read_bytes().split(b"\n")[:-1])
        return [entry for entry in entries if entry["step"] == step]

    def numbers(self, step: str = "handled") -> list[int]:
        return [entry["number"] for entry in self.entries(step)]
