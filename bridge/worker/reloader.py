"""Restarts a worker whenever the project's code or configuration changes."""

import logging
from collections.abc import Sequence
from pathlib import Path

from watchfiles import Change, DefaultFilter, watch

from bridge.worker.signals import stopping_on_signals
from bridge.worker.supervisor import Child, Supervisor

logger = logging.getLogger(__name__)


class _SourceFiles(DefaultFilter):
    def __call__(self, change: Change, path: str) -> bool:
        name = Path(path).name
        is_source = name.endswith((".py", ".yaml", ".yml")) or name.startswith(".env")
        return is_source and super().__call__(change, path)


def run_reloading(command: Sequence[str], root: Path) -> None:
    """A worker that fails waits for the next change. One that finishes ends the watching."""
    child = Child("the worker", command)
    supervisor = Supervisor([child])
    with stopping_on_signals(supervisor.stop):
        process = None
        for changes in watch(
            root, watch_filter=_SourceFiles(), rust_timeout=200, yield_on_timeout=True
        ):
            if supervisor.is_stopping or (process and process.poll() == 0):
                break
            if changes:
                logger.info("%s changed, restarting.", min(path for _, path in changes))
            if changes or process is None:
                supervisor.stop_children()
                process = supervisor.start(child)
        supervisor.stop_children()
