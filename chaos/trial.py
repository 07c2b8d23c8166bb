"""One run: faults strike while messages flow, and then every confirmed number is looked for."""

import random
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bridge import Messenger, TransportError
from chaos.accounts import Accounts
from chaos.app import is_poison, read
from chaos.scenarios import SCENARIOS
from chaos.stage import Stage
from tests.support.deleting import delete

_FIRST_SENDS = 20


class Result(NamedTuple):
    faults: int
    confirmed: int
    parked: int
    #: Parked though its handler would have succeeded.
    wrongly_parked: int
    #: Sent while a binding was missing, and kept for replay.
    unrouted: int
    duplicates: int
    lost: int


def run(name, count, *, seed=1, rounds=2, acks_first=False, quiet_seconds=None, keep_in=None):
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
        accounts = Accounts(stage, messenger, quiet_seconds or setting.quiet_seconds)
        deleting = partial(_delete, stage, messenger.transport("work"))
        faults = [
            stage.kill_a_worker,
            stage.kill_all_workers,
            stage.kill_the_publisher,
            stage.freeze_a_worker,
            partial(deleting, "exchange"),
            partial(deleting, "binding"),
            partial(_once_drained, stage, accounts, partial(deleting, "queue")),
            *setting.faults,
        ] * rounds
        choices.shuffle(faults)
        faults += setting.last_faults

        _allow(stage, _FIRST_SENDS)
        stage.start()
        _strike_at_the_start(stage, setting.kill_the_broker or stage.kill_everyone, choices)
        share = count // (len(faults) + 1)
        for index, fault in enumerate(faults):
            _strike(stage, fault, round((index + choices.random()) * share), (index + 2) * share)
        _allow(stage, count)
        _await_confirmations(stage)
        return _result(stage, accounts, len(faults) + 2)


def _strike_at_the_start(stage, kill, choices):
    """On an empty broker: while the first send is declaring, and as soon as one is confirmed."""
    _wait(stage, (stage.folder / "attempted").exists, step=0.001)
    time.sleep(choices.random() / 2)
    kill()
    _allow(stage, 2 * _FIRST_SENDS)
    _wait(stage, (stage.folder / "confirmed").exists, step=0.001)
    kill()


def _strike(stage, fault, at, allowed):
    """Once `at` messages are confirmed, and while both sides are at work."""
    confirmed, handled = stage.folder / "confirmed", stage.folder / "handled"
    handled_before = len(read(handled))
    _allow(stage, allowed)

    def is_time():
        sent = len(read(confirmed))
        is_working = len(read(handled)) > handled_before
        if not is_working and sent >= max(read(stage.folder / "allowed")):
            # All that was allowed went to the unrouted messages, before the bindings were back.
            _allow(stage, sent + _FIRST_SENDS)
        return sent >= at and is_working

    _wait(stage, is_time)
    fault()


def _delete(stage, transport, part):
    def is_deleted():
        # The last deletion may not be mended yet, or the broker not yet be back.
        with suppress(TransportError, OSError):
            delete(transport, part)
            return True
        return False

    _wait(stage, is_deleted)


def _once_drained(stage, accounts, fault):
    """Deleting a queue deletes what is in it, which would be the operator's doing and no loss."""
    _await_confirmations(stage)
    accounts.find_missing()
    fault()


def _allow(stage, count):
    with (stage.folder / "allowed").open("a") as file:
        file.write(f"\n{count}.")


def _await_confirmations(stage):
    allowed = max(read(stage.folder / "allowed"))
    _wait(stage, lambda: len(read(stage.folder / "confirmed")) >= allowed)


def _wait(stage, condition, step=0.05):
    deadline = time.monotonic() + 150
    while not condition():
        stage.require_alive()
        if time.monotonic() > deadline:
            logs = [f"{it.name}:\n{it.read_text()[-1500:]}" for it in stage.folder.glob("*.log")]
            raise RuntimeError("\n".join(["Messages have stopped flowing.", *logs]))
        time.sleep(step)


def _result(stage, accounts, faults):
    missing = accounts.find_missing()
    handled = read(stage.folder / "handled")
    return Result(
        faults=faults,
        confirmed=len(set(read(stage.folder / "confirmed"))),
        parked=len(accounts.parked),
        wrongly_parked=sum(not is_poison(number) for number in accounts.parked),
        unrouted=len(accounts.unrouted),
        duplicates=len(handled) - len(set(handled)),
        lost=len(missing),
    )
