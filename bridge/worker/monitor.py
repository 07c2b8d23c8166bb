"""The thread that watches the clock while handlers run: limits, stop requests, health files."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bridge.errors import ConfigError
from bridge.worker.control_files import latest_stop_request, write_health
from bridge.worker.feeder import Feeder
from bridge.worker.settings import WorkerSettings

logger = logging.getLogger(__name__)

_TICK = 0.1


class Monitor:
    def __init__(
        self,
        settings: WorkerSettings,
        runtime_dir: Path,
        feeders: Sequence[Feeder],
        stop: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._runtime_dir = runtime_dir
        self._feeders = feeders
        self._stop = stop
        self._known_request = latest_stop_request(runtime_dir)
        #: For each thread in a sync handler that has a limit: (deadline, handler, limit).
        self._deadlines: dict[object, tuple[float, str, float]] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)

    def start(self) -> None:
        self._report_health()
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._report_health()

    def guard(self, function: Callable[..., Any], name: str, seconds: float) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            self._deadlines[guarded] = (time.monotonic() + seconds, name, seconds)
            try:
                return function(*args, **kwargs)
            finally:
                del self._deadlines[guarded]

        return guarded

    def _run(self) -> None:
        started = checked_files_at = time.monotonic()
        while not self._closing.wait(_TICK):
            now = time.monotonic()
            for deadline, name, seconds in list(self._deadlines.values()):
                if now > deadline:
                    self._end_process(name, seconds)
            if self._settings.time_limit and now - started >= self._settings.time_limit:
                self._stop("the time limit was reached")
            if now - checked_files_at >= 0.5:
                checked_files_at = now
                if latest_stop_request(self._runtime_dir) not in (None, self._known_request):
                    self._stop("stop-workers was run")
                with suppress(ConfigError):  # The probe then fails, which is the right report.
                    self._report_health()

    def _report_health(self) -> None:
        if self._settings.health_dir:
            is_connected = all(feeder.is_connected for feeder in self._feeders)
            is_ready = is_connected and not self._closing.is_set()
            write_health(self._settings.health_dir, is_ready=is_ready)

    def _end_process(self, name: str, seconds: float) -> None:
        """Python cannot interrupt a thread. The message counts a crash, and comes back."""
        logger.critical("%s has run past its limit of %g s. Ending the process.", name, seconds)
        for feeder in self._feeders:
            feeder.close(timeout=5)
        logging.shutdown()
        os._exit(1)
