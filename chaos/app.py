"""The application under attack. Its journals are written unbuffered, so SIGKILL loses no line."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from bridge import Envelope, NamedMessage, UnrecoverableError, handler
from bridge.stamps import RedeliveryStamp
from bridge.worker.feeder import Feeder

FOLDER = Path(os.environ.get("CHAOS_FOLDER", ""))


@dataclass(frozen=True)
class Numbered(NamedMessage):
    message_name = "chaos.numbered"

    number: int


def is_poison(number):
    return number % 1009 == 500


def note(journal, numbers):
    with (FOLDER / journal).open("ab", buffering=0) as file:
        file.write("".join(f"\n{number}." for number in numbers).encode())


def read(path):
    """A line without its full stop was cut short."""
    lines = path.read_text().split() if path.exists() else []
    return [int(line[:-1]) for line in lines if line.endswith(".")]


@handler
def handle(message: Numbered, envelope: Envelope):
    time.sleep(float(os.environ.get("CHAOS_HANDLER_SECONDS", "0")))
    if is_poison(message.number):
        raise UnrecoverableError("poison")
    if message.number % 97 == 0 and not envelope.last(RedeliveryStamp):
        raise TimeoutError("fails once")
    note("handled", [message.number])


def _acknowledge_before_the_handler():
    accept = Feeder._accept

    def accept_and_acknowledge(feeder, deliveries):
        feeder._receiver.ack(deliveries)
        accept(feeder, deliveries)

    Feeder._accept = accept_and_acknowledge


if os.environ.get("CHAOS_ACK_FIRST"):
    _acknowledge_before_the_handler()
