"""One importer's turn in `messenger import`: progress, rejects and the summary."""

import json
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

import typer

from bridge.cli.output import progress_bar
from bridge.errors import BridgeError, ConfigError
from bridge.importer.importer import Importer
from bridge.importer.rejects import Reject, write_rejects
from bridge.messenger import Messenger
from bridge.text import printable
from bridge.worker.events import MessageFailed, MessageHandled
from bridge.worker.worker import EMPTY

_SHOWN = 20


class ImportRun:
    def __init__(
        self, messenger: Messenger, importer: Importer, rejects_file: Path | None, *, dry_run: bool
    ) -> None:
        self._messenger = messenger
        self._importer = importer
        self._declared = messenger.settings.messenger.importers[importer.name]
        self._rejects_file = rejects_file
        self._dry_run = dry_run
        self._transport = None if dry_run else importer.config.transport
        self._read = self._queued = self._stored = self._rejected = self._parked = 0
        self._has_read_queue = False

    @property
    def has_failed(self) -> bool:
        return bool(self._rejected or self._parked)

    def __enter__(self) -> Self:
        self._spool = tempfile.TemporaryFile("w+")
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._spool:
            if self._rejected > _SHOWN:
                typer.echo(f"... and {self._rejected - _SHOWN} more.", err=True)
            if kind is None or self._read:
                print(self._summary())
            self._spool.seek(0)
            if self._rejects_file:
                rejects = (Reject(*json.loads(line)) for line in self._spool)
                try:
                    for path in write_rejects(self._rejects_file, rejects):
                        print(f"Fix the rows in {path}, and import that file.")
                except OSError as error:
                    raise BridgeError(
                        f"Cannot write {self._rejects_file}: {error.strerror}."
                    ) from None

    def read_file(
        self,
        path: Path | None,
        spelling: Mapping[str, str],
        offset: int,
        limit: int | None,
        events: bool,
        may_lack_a_file: bool,
    ) -> None:
        importer = self._importer
        config = importer.config.parse({**self._declared, **spelling})
        path = path or (self._messenger.settings.root / config.source if config.source else None)
        if path is None:
            if self._transport and may_lack_a_file:
                return
            raise ConfigError(f"The importer '{importer.name}' has no source. Give --file.")
        file, last_line = importer.open(path, config), 0
        with progress_bar(importer.name, file.line_count) as advance:
            for chunk in importer.chunks(file, config, offset, limit, events):
                if self._transport:
                    rejects = importer.send(chunk, self._messenger.source(self._transport).sender)
                    self._queued += len(chunk.rows) - len(rejects)
                else:
                    rejects = importer.store_directly(chunk, dry_run=self._dry_run)
                    self._stored += len(chunk.rows) - len(rejects)
                self._read += len(chunk.rows)
                self._set_aside(rejects)
                advance(chunk.lines[-1] - last_line)
                last_line = chunk.lines[-1]

    def read_queue(self) -> None:
        """Also waits for what other readers hold, dead ones included, so that done means done."""
        if not self._transport:
            return
        importer, source = self._importer, self._messenger.source(self._transport)
        importer.prepare_reading()
        self._has_read_queue = True
        with progress_bar(importer.name, self._queued or None) as advance:

            def count(event: MessageHandled | MessageFailed) -> None:
                if isinstance(event, MessageHandled):
                    advance(len(getattr(event.envelope.message, "rows", ())))
                elif not event.will_retry:
                    self._parked += 1

            while source.queues:
                worker = self._messenger.worker(source.name, until_empty=True, listeners=[count])
                worker.run()
                if worker.stop_reason != EMPTY:
                    raise BridgeError(
                        f"Stopped, as {worker.stop_reason}. The rest is in the queue."
                    )
                if not any(any(source.transport.count(queue)) for queue in source.queues):
                    break
                time.sleep(0.2)
        self._stored = importer.tally.stored
        self._read = self._read or importer.tally.stored + importer.tally.rejected
        self._set_aside(importer.reject_log.report(importer.runs))

    def _set_aside(self, rejects: Iterable[Reject]) -> None:
        for reject in rejects:
            self._rejected += 1
            if self._rejected <= _SHOWN:
                typer.echo(printable(str(reject)), err=True)
            if self._rejects_file:
                print(json.dumps(reject), file=self._spool)

    def _summary(self) -> str:
        stored = f"{self._stored} {'would be ' * self._dry_run}stored"
        if self._transport and not self._has_read_queue:
            stored = f"{self._queued} queued"
        parked = f" {self._parked} chunks were parked: see `messenger failed:show`." * bool(
            self._parked
        )
        counts = f"{self._read} read, {stored}, {self._rejected} rejected"
        return f"{self._importer.name}: {counts}.{parked}"
