"""One run: faults strike while messages flow, and then every confirmed number is looked for."""

import json
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bridge import Messenger, TransportError
from bridge.stamps import DelayStamp
from chaos.app import Numbered, is_poison, read
from chaos.scenarios import SCENARIOS
from chaos.stage import Stage


class Result(NamedTuple):
    faults: int
    confirmed: int
    parked: int
    #: Parked though its handler would have succeeded.
    wrongly_parked: int
    duplicates: int
    lost: int
    may_lose: bool


def run(name, count, *, seed=1, rounds=2, acks_first=False, quiet_seconds=60, keep_in=None):
    """`quiet_seconds` without progress end the search for what is missing."""
    choices = random.Random(f"{name} {seed}")
    # In the control run the handler is slow, so that a kill is sure to find a message in hand.
    variables = {"CHAOS_ACK_FIRST": "1", "CHAOS_HANDLER_SECONDS": "0.01"} if acks_first else {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Stage(Path(keep_in or scratch), choices, variables) as stage,
    ):
        setting = SCENARIOS[name](stage)
        messenger = Messenger.from_yaml(stage.configure(setting.dsn, setting.queue_options))
        stage.enter_context(messenger)
        _wait(stage, lambda: _tried(messenger.setup_transports) is not False)
        if setting.dsn.startswith("amqp"):
            _let_quorum_queues_settle(messenger, stage)
        common = [stage.kill_a_worker, stage.kill_all_workers, stage.kill_the_publisher]
        faults = [*common, stage.freeze_a_worker, *setting.faults] * rounds
        choices.shuffle(faults)
        faults += setting.last_faults
        _allow(stage, 0)
        stage.start()
        share = count // (len(faults) + 1)
        for index, fault in enumerate(faults):
            _strike(stage, fault, round((index + choices.random()) * share), (index + 2) * share)
        _allow(stage, count)
        _wait(stage, lambda: len(read(stage.folder / "confirmed")) >= count)
        return Result(len(faults), *_account(stage, messenger, quiet_seconds), setting.may_lose)


def _let_quorum_queues_settle(messenger, stage):
    """RabbitMQ damages one if it is killed just after creating it. See docs/reliability.md."""
    _wait(stage, lambda: _tried(lambda: messenger.dispatch(Numbered(-1), DelayStamp(300))))
    time.sleep(7)


def _strike(stage, fault, at, allowed):
    """Once `at` messages are confirmed, and while both sides are at work."""
    confirmed, handled = stage.folder / "confirmed", stage.folder / "handled"
    handled_before = len(read(handled))
    _allow(stage, allowed)
    _wait(stage, lambda: len(read(confirmed)) >= at and len(read(handled)) > handled_before)
    fault()


def _allow(stage, count):
    with (stage.folder / "allowed").open("a") as file:
        file.write(f"\n{count}.")


def _wait(stage, condition):
    deadline = time.monotonic() + 150
    while not condition():
        stage.require_alive()
        if time.monotonic() > deadline:
            logs = [f"{it.name}:\n{it.read_text()[-1500:]}" for it in stage.folder.glob("*.log")]
            raise RuntimeError("\n".join(["Messages have stopped flowing.", *logs]))
        time.sleep(0.05)


def _tried(action):
    with suppress(TransportError):
        return action()
    return False


def _account(stage, messenger, quiet_seconds):
    confirmed = set(read(stage.folder / "confirmed"))
    parked, missing, progress_at = set(), confirmed, time.monotonic()

    def list_parked():
        found = messenger.failures.find(messenger.failures.select())
        parked.update(json.loads(it.delivery.body)["number"] for it in found)

    while missing and time.monotonic() < progress_at + quiet_seconds:
        time.sleep(0.5)
        stage.require_alive()
        _tried(list_parked)
        handled = read(stage.folder / "handled")
        if (still_missing := confirmed - set(handled) - parked) != missing:
            missing, progress_at = still_missing, time.monotonic()
    wrongly_parked = [number for number in parked if not is_poison(number)]
    duplicates = len(handled) - len(set(handled))
    return len(confirmed), len(parked), len(wrongly_parked), duplicates, len(missing)
