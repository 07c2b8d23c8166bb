"""The whole pipeline of one messenger, as its workers and commands use it."""

import logging
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bridge.errors import ConfigError, TransportError, UnrecoverableError
from bridge.publish.capture.installer import Installer
from bridge.publish.events import Republish, Resync
from bridge.publish.pipeline import Pipeline, outlasting_outages
from bridge.publish.reader import Reader
from bridge.publish.settings import PublishConfig
from bridge.publish.synchronizer import Synchronizer
from bridge.publish.targets.base import Target
from bridge.text import suggest

logger = logging.getLogger(__name__)

_WATCH_INTERVAL = 1


@dataclass
class Publishing:
    config: PublishConfig
    root: Path
    pipelines: Mapping[str, Pipeline]
    targets: Mapping[str, Target]
    synchronizer: Synchronizer
    #: None in an application that has no access to the database.
    installer: Installer | None
    #: The transports whose workers depend on the triggers, and watch the targets.
    transports: Collection[str]
    #: For `messenger debug`: which event reaches which publisher, queue and target.
    event_map: list[dict[str, str]]

    def setup(self) -> None:
        """Install or update the triggers and tables."""
        if self.installer:
            self.installer.apply(self.installer.plan())

    def require_setup(self) -> None:
        if self.installer and (differences := self.installer.plan().differences):
            raise ConfigError(
                f"Changes would go unpublished: {'; '.join(differences)}. "
                "Run `messenger publish:setup`."
            )

    def reader(self, target: str) -> Reader:
        dsn = self.config.targets.get(target)
        if dsn is None:
            raise ConfigError(f"No target '{target}' has a DSN. {suggest(target, self.targets)}")
        params = {name: resource.params for name, resource in self.config.resources.items()}
        return Reader(dsn, params=params, root=self.root)

    def handle_request(self, message: Republish | Resync) -> None:
        pipeline = self.pipelines.get(message.resource)
        if pipeline is None:
            raise UnrecoverableError(f"There is no resource '{message.resource}' to publish.")
        with outlasting_outages():
            if isinstance(message, Resync):
                pipeline.resync(message.after)
            else:
                pipeline.publisher.publish(message.ids)

    @contextmanager
    def beside_a_worker(self) -> Iterator[None]:
        """Refuses to start without the right triggers, and watches the targets until the end."""
        self.require_setup()
        for pipeline in self.pipelines.values():
            _ = pipeline.publisher
        stopping = threading.Event()

        def watch() -> None:
            while not stopping.wait(_WATCH_INTERVAL):
                self._look_at_targets()

        self._look_at_targets()
        watcher = threading.Thread(target=watch, name="targets", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            stopping.set()
            watcher.join(_WATCH_INTERVAL)

    def close(self) -> None:
        for target in self.targets.values():
            target.close()
        for pipeline in self.pipelines.values():
            pipeline.database.close()

    def _look_at_targets(self) -> None:
        for name in self.pipelines:
            try:
                self.synchronizer.refill_if_emptied(name)
            except TransportError as error:
                # The next write reports it, if it lasts.
                logger.debug("Cannot look at the target of %s: %s", name, error)
