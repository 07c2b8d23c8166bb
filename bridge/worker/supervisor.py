"""Keeps worker processes running, or for cron starts them once. None outlives its parent."""

import fcntl
import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from urllib.parse import quote

from bridge.worker.backoff import Backoff
from bridge.worker.bell import Bell
from bridge.worker.control_files import write_health
from bridge.worker.signals import stopping_on_signals

logger = logging.getLogger(__name__)

_LIFELINE = "MESSENGER_LIFELINE"
_ORPHAN_GRACE = 30
_HEALTHY_AFTER = 30
_TICK = 0.1


@dataclass(eq=False)
class Child:
    name: str
    command: Sequence[str]
    #: Open for as long as the consumer runs, so that cron can tell that it does.
    lock: IO[bytes] | None = None
    health_dir: Path | None = None
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0
    restart_at: float = 0
    backoff: Backoff = field(default_factory=lambda: Backoff(0.5, 30))

    @property
    def is_ready(self) -> bool:
        return bool(self.process and self.health_dir and (self.health_dir / "ready").exists())


class Supervisor:
    def __init__(self, children: Sequence[Child], health_dir: Path | None = None) -> None:
        self._children = children
        self._health_dir = health_dir
        self._bell = Bell()
        self.is_stopping = False
        # Children read this pipe. It ends when we do, however we die.
        self._lifeline, self._held_end = os.pipe()

    def keep_running(self) -> None:
        """Restart each child that exits, until a signal comes."""
        with stopping_on_signals(self.stop):
            while not self.is_stopping:
                for child in self._children:
                    self._tend(child)
                if self._health_dir:
                    is_ready = all(child.is_ready for child in self._children)
                    write_health(self._health_dir, is_ready=is_ready)
                self._bell.wait(_TICK)
            if self._health_dir:
                write_health(self._health_dir, is_ready=False)
            self.stop_children()

    def run_once(self) -> bool:
        """Start the children and wait for them. Returns whether all of them succeeded."""
        with stopping_on_signals(self.stop):
            processes = [self.start(child) for child in self._children]
            for lock in filter(None, (child.lock for child in self._children)):
                lock.close()
            while not self.is_stopping and any(process.poll() is None for process in processes):
                self._bell.wait(_TICK)
            self.stop_children()
        return all(process.returncode in (0, -signal.SIGTERM) for process in processes)

    def start(self, child: Child) -> subprocess.Popen[bytes]:
        if child.health_dir:
            (child.health_dir / "ready").unlink(missing_ok=True)
        child.started_at = time.monotonic()
        child.process = subprocess.Popen(
            child.command,
            stdin=subprocess.DEVNULL,
            pass_fds=[self._lifeline, *([child.lock.fileno()] if child.lock else [])],
            env=os.environ | {_LIFELINE: str(self._lifeline)},
            # Ctrl-C then reaches only us, and each child gets exactly one signal.
            process_group=0,
        )
        logger.info("Started %s (pid %d).", child.name, child.process.pid)
        return child.process

    def stop(self, reason: str) -> None:
        self.is_stopping = True
        self._bell.ring()

    def stop_children(self) -> None:
        processes = [child.process for child in self._children if child.process]
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()

    def _tend(self, child: Child) -> None:
        now = time.monotonic()
        if child.process and (status := child.process.poll()) is not None:
            if status == 0 or now - child.started_at > _HEALTHY_AFTER:
                child.backoff.reset()
            pause = child.backoff.next() if status else 0
            level = logging.WARNING if status else logging.INFO
            logger.log(level, "%s exited with %d, restarting in %.1f s.", child.name, status, pause)
            child.process, child.restart_at = None, now + pause
        if child.process is None and now >= child.restart_at:
            self.start(child)


def lock_consumer(runtime_dir: Path, name: str, *, exclusive: bool) -> IO[bytes] | None:
    """None if the consumer is running already. The lock ends with the last process that has it."""
    runtime_dir.mkdir(parents=True, exist_ok=True)
    lock = (runtime_dir / f"{quote(name, safe='')}.lock").open("ab")
    try:
        fcntl.flock(lock, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def follow_supervisor() -> None:
    """In a supervised process: stop cleanly once the supervisor is gone."""

    def watch(lifeline: int) -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_ORPHAN_GRACE)
        os._exit(1)

    if lifeline := os.environ.pop(_LIFELINE, None):
        threading.Thread(target=watch, args=[int(lifeline)], name="lifeline", daemon=True).start()
