"""One importer: its two halves, which a direct import runs without a queue between them."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Table

from bridge.errors import InvalidMessage, MessageRejected, Postponed, TransportError
from bridge.importer.chunks import Chunk
from bridge.importer.files import SourceFile, UnreadableFile
from bridge.importer.names import Names
from bridge.importer.parsing import RowParser
from bridge.importer.positions import POSITIONS, Positions
from bridge.importer.reject_log import REJECTS, RejectLog
from bridge.importer.rejects import Reject
from bridge.importer.schemas import NoSchema, Schema, TableSchema
from bridge.importer.settings import ImporterConfig
from bridge.importer.storing import ChunkStore, Step
from bridge.importer.writers import TableWriter, Writer, prepare_for_import
from bridge.routing.sender import Sender
from bridge.routing.unrouted import Unroutable
from bridge.text import printable, shorten
from bridge.transports.sql.database import Database
from bridge.transports.sql.tables import reflect
from bridge.worker.backoff import Backoff

logger = logging.getLogger(__name__)

_CHUNK_CHARACTERS = 1_000_000
_PATIENCE = 300


@dataclass
class Tally:
    """What this process has stored, or has set aside, from the queue."""

    stored: int = 0
    rejected: int = 0


class Importer:
    def __init__(
        self,
        name: str,
        config: ImporterConfig,
        database: Database,
        schema: Schema | None,
        build_parts: Callable[[], tuple[Sequence[Step], Writer | None]],
        events_disabled: Callable[[Connection], AbstractContextManager[None]] | None,
    ) -> None:
        self.name = name
        self.config = config
        self.database = database
        self.reject_log = RejectLog(database, name)
        self.tally = Tally()
        self.runs: set[int] = set()
        self._users_schema = schema
        self._build_parts = build_parts
        self._events_disabled = events_disabled
        self._has_tables = False

    def open(self, path: Path, config: ImporterConfig) -> SourceFile:
        """`config` is ours, with whatever the command line has changed."""
        _ = self._parts  # A wrong writer or step must show before any row is queued.
        file = SourceFile(path, config.encoding, config.delimiter, self._names)
        found = [self._names.resolve(column) for column in file.columns]
        # A schema or a step may make the key from other columns.
        needed = () if self._users_schema or config.steps else config.writer.key
        missing = [name for name in needed if name not in found]
        is_foreign = (
            self._schema.names and not config.steps and not {*found} & {*self._schema.names}
        )
        if file.columns and (missing or is_foreign):
            raise UnreadableFile(
                f"{path} has no header with {', '.join(missing or self._schema.names)}. "
                f"The closest line has: {printable(shorten(', '.join(file.columns), 200))}."
            )
        if unknown := [
            it for it in found if it and it not in self._schema.names and not self._keeps_unknown
        ]:
            logger.warning("Ignoring what the schema lacks: %s", printable(", ".join(unknown)))
        return file

    def chunks(
        self, file: SourceFile, config: ImporterConfig, offset: int, limit: int | None, events: bool
    ) -> Iterator[Chunk]:
        template = Chunk(
            *(self.name, time.time_ns() // 1000, [], [], file.columns, str(file.path)),
            *(file.delimiter, config.decimal, config.date_order, events),
        )
        lines: list[int] = []
        rows: list[Any] = []
        size = 0
        try:
            for line, row in islice(file.rows(), offset, None if limit is None else offset + limit):
                lines.append(line)
                rows.append(row)
                size += len(row if type(row) is str else "".join(row))
                if len(rows) == config.chunk_size or size > _CHUNK_CHARACTERS:
                    yield replace(template, lines=lines, rows=rows)
                    lines, rows, size = [], [], 0
        except UnreadableFile:
            # The error says that the rows above it were read.
            yield from [replace(template, lines=lines, rows=rows)] if rows else ()
            raise
        if rows:
            yield replace(template, lines=lines, rows=rows)

    def store_directly(self, chunk: Chunk, *, dry_run: bool) -> list[Reject]:
        """Waits out an outage for a while. No row is rejected because of one."""

        def rehearse(connection: Connection) -> list[Reject]:
            with connection.begin_nested() as savepoint:
                rejects = store(connection)
                savepoint.rollback()
            return rejects

        store = partial(self._store, self._direct_store, chunk)
        work = rehearse if dry_run else store
        backoff, give_up_at = Backoff(), time.monotonic() + _PATIENCE
        while True:
            try:
                return self.database.write(work)
            except TransportError as error:
                if not self.database.is_outage(error) or time.monotonic() > give_up_at:
                    raise
                logger.warning("Waiting for the database: %s", error)
                time.sleep(backoff.next())

    def send(self, chunk: Chunk, sender: Sender) -> list[Reject]:
        """A chunk that is too big for the broker is halved. Returns rows that are, even alone."""
        try:
            packet = sender.pack_new(chunk)
            sender.first_stop.deliver([packet])
        except Unroutable:
            raise
        except (InvalidMessage, MessageRejected) as error:
            if len(chunk.rows) <= 1:
                where = (chunk.file, chunk.lines[0], None, str(error))
                return [Reject(*where, chunk.rows[0], chunk.columns, chunk.delimiter)]
            halves = slice(len(chunk.rows) // 2), slice(len(chunk.rows) // 2, None)
            parts = [replace(chunk, lines=chunk.lines[it], rows=chunk.rows[it]) for it in halves]
            return [reject for part in parts for reject in self.send(part, sender)]
        return []

    def handle(self, chunk: Chunk) -> None:
        """The worker acknowledges the chunk when this returns, which is after the commit."""

        def store(connection: Connection) -> list[Reject]:
            rejects = self._store(self._queued_store, chunk, connection)
            self.reject_log.add(connection, chunk.run, rejects)
            return rejects

        try:
            self.prepare_reading()
            rejects = self.database.write(store)
        except TransportError as error:
            raise (
                Postponed(str(error)) if self.database.is_outage(error) else error
            ) from error.__cause__
        self.tally.stored += len(chunk.rows) - len(rejects)
        self.tally.rejected += len(rejects)
        if rejects:
            logger.warning(
                "%s: set aside %d rows, first %s",
                self.name,
                len(rejects),
                printable(str(rejects[0])),
            )

    def prepare_reading(self) -> None:
        _ = self._queued_store
        if not self._has_tables:
            self.database.create([POSITIONS, REJECTS])
            self._has_tables = True

    def _store(self, store: ChunkStore, chunk: Chunk, connection: Connection) -> list[Reject]:
        if chunk.run not in self.runs:
            self.runs.add(chunk.run)
            for step in self._parts[0]:
                getattr(step, "start_run", lambda: None)()
        disable = None if chunk.events else self._events_disabled
        with disable(connection) if disable else nullcontext():
            return store.store(chunk, connection)

    @cached_property
    def _table(self) -> Table:
        writer = self.config.writer
        self.database.make_folder()
        table = self.database.read(lambda it: reflect(it, writer.table or "", *writer.key))
        return prepare_for_import(table)

    @cached_property
    def _schema(self) -> Schema:
        if self._users_schema or not self.config.writer.table:
            return self._users_schema or NoSchema(self.config.writer.key)
        return self._table_schema

    @cached_property
    def _table_schema(self) -> TableSchema:
        return TableSchema(self._table, is_sqlite=self.database.dialect.name == "sqlite")

    @cached_property
    def _names(self) -> Names:
        return Names(self._schema.names)

    @property
    def _keeps_unknown(self) -> bool:
        return bool(self.config.steps) or self._users_schema is None

    @cached_property
    def _parts(self) -> tuple[Sequence[Step], Writer]:
        steps, writer = self._build_parts()
        if writer:
            return steps, writer
        if steps or self._users_schema:
            steps = [*steps, self._table_schema.fit]
        return steps, TableWriter(self.database, self._table, self.config.writer.key)

    @cached_property
    def _direct_store(self) -> ChunkStore:
        return self._chunk_store(None)

    @cached_property
    def _queued_store(self) -> ChunkStore:
        key = self.config.writer.key
        return self._chunk_store(Positions(self.database, self.name, key) if key else None)

    def _chunk_store(self, positions: Positions | None) -> ChunkStore:
        parser = RowParser(self._schema, self._names, keeps_unknown=self._keeps_unknown)
        return ChunkStore(parser, *self._parts, self.config.writer.key, positions)
