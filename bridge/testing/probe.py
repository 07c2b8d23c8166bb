"""A message that tells its handler how to behave, and a handler that keeps a journal."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from bridge.envelope import Envelope
from bridge.handlers import Subscriber
from bridge.messages import NamedMessage
from bridge.stamps import ReceivedStamp, RoutingKeyStamp
from bridge.worker.retry import retries_of


@dataclass(frozen=True)
class Probe(NamedMessage):
    message_name = "probe.sent"

    number: int
    text: str = ""
    #: The handler raises while the retries so far are fewer than this.
    failures: int = 0
    #: It raises only in the queue whose name ends so.
    fails_in: str = ""
    #: The handler goes on only once a file of this name is beside the journal.
    gate: str = ""
    seconds: float = 0
    kills: bool = False


class ProbeSubscriber(Subscriber):
    def __init__(self, journal: str) -> None:
        self._journal = Path(journal)

    def __call__(self, message: Probe, envelope: Envelope) -> None:
        queue, key = envelope.all(ReceivedStamp)[-1].queue, envelope.last(RoutingKeyStamp)
        entry = {
            "number": message.number,
            "text": message.text,
            "queue": queue,
            "key": key and key.routing_key,
            "pid": os.getpid(),
        }
        self._write({**entry, "step": "started", "time": time.time()})
        if message.kills:
            os._exit(9)
        while message.gate and not self._journal.with_name(message.gate).exists():
            time.sleep(0.01)
        time.sleep(message.seconds)
        if retries_of(envelope) < message.failures and queue.endswith(message.fails_in):
            raise RuntimeError(f"probe {message.number} failed")
        self._write({**entry, "step": "handled", "time": time.time()})

    def _write(self, entry: object) -> None:
        with self._journal.open("ab", buffering=0) as journal:
            journal.write(json.dumps(entry).encode() + b"\n")
