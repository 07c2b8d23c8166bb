"""Publishing one resource: lock, then read, then diff, and commit the sync messages with it.

Events only say what to look at. Each publish reads the source after it has locked the entity,
so whichever runs last sees the final state, and order and duplicates do no harm.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, IntegrityError

from bridge.errors import BridgeError, Postponed, TransportError
from bridge.messages import NamedMessage
from bridge.publish.building import KeyBuilder, Wanted
from bridge.publish.diffing import Diff, diff
from bridge.publish.events import Entry, Republish, Resync, Sync
from bridge.publish.mirror import Mirror, Row, State
from bridge.publish.publisher import Publisher
from bridge.publish.settings import ResourceConfig
from bridge.publish.source import SourceTable
from bridge.routing.sender import Sender
from bridge.text import describe
from bridge.transports.sql.database import Database

Result = TypeVar("Result")

CHUNK = 500
_SYNC_BYTES = 500_000
_MAX_ROUNDS = 5


class PublishFailed(BridgeError):
    """An entity's documents could not be built, or one of its keys belongs to another."""


class _LostRace(Exception):
    """Another transaction has added a key that we meant to add."""


class Pipeline:
    def __init__(
        self,
        name: str,
        config: ResourceConfig,
        database: Database,
        source: SourceTable,
        make_publisher: Callable[[], Publisher],
        queues: tuple[Sender, Sender],
    ) -> None:
        self.name = name
        self.config = config
        self.database = database
        self.source = source
        self.mirror = Mirror(database, name)
        self.state = State(database)
        self._make_publisher = make_publisher
        self._event_queue, self._sync_queue = queues
        max_bytes = self._sync_queue.transport.topology.options.max_message_bytes
        self._sync_bytes = min(_SYNC_BYTES, max_bytes // 4)
        self._builder = KeyBuilder(name, config, max_bytes)

    @cached_property
    def publisher(self) -> Publisher:
        publisher = self._make_publisher()
        publisher.pipeline = self
        return publisher

    def handle(self, events: Sequence[Any]) -> None:
        by_name = defaultdict(list)
        # Left as it is, handle_bulk takes them all at once, and builds each entity once.
        is_overridden = type(self.publisher).handle_bulk is not Publisher.handle_bulk
        for event in events:
            by_name[event.message_name if is_overridden else ""].append(event)
        with outlasting_outages():
            for name, named in by_name.items():
                self.publisher.handle_bulk(named, name)

    def affected_ids(self, events: Sequence[Any]) -> list[Any]:
        def find(connection: Connection) -> list[Any]:
            return self._users_code(lambda: list(self.publisher.affected_ids(events, connection)))

        return self.database.read(find)

    def publish(self, ids: Iterable[Any]) -> None:
        """An id that fails goes on as a message of its own, so that it holds up no other."""
        owners = sorted({str(value) for value in ids if value is not None})
        for first in range(0, len(owners), CHUNK):
            failures = self.try_publish(owners[first : first + CHUNK])
            if failures and len(owners) == 1:
                raise failures[owners[0]]
            if failures:
                self.queue_republish([[owner] for owner in failures])

    def try_publish(self, owners: Sequence[str]) -> dict[str, Exception]:
        """Returns the ids that failed. The others are published."""
        try:
            return self._publish_together(owners)
        except PublishFailed as error:
            if len(owners) == 1:
                return {owners[0]: error}
        half = len(owners) // 2
        return self.try_publish(owners[:half]) | self.try_publish(owners[half:])

    def compare(self, owners: Collection[str], connection: Connection, *, lock: bool) -> Diff:
        wanted = self._users_code(partial(self._build, sorted(owners), connection))
        current = self.mirror.owned_by(connection, owners)
        other_keys = {want.key for want in wanted} - current.keys()
        current |= self.mirror.with_keys(connection, other_keys, lock=lock)
        return diff(owners, wanted, current)

    def count_source(self) -> int:
        return self.database.read(self.source.count)

    def source_pages(self) -> Iterator[list[Any]]:
        last = None
        while ids := self.database.read(partial(self.source.ids_after, last, CHUNK)):
            yield ids
            last = ids[-1]

    def queue_republish(self, chunks: Iterable[Sequence[Any]]) -> None:
        messages = [Republish(self.name, list(map(str, ids))) for ids in chunks]
        self.database.write(lambda connection: _enqueue(self._event_queue, messages, connection))

    def queue_resync(self, connection: Connection, after: str = "") -> None:
        _enqueue(self._event_queue, [Resync(self.name, after)], connection)

    def resync(self, after: str) -> None:
        def send_page(connection: Connection) -> None:
            if rows := self.sync_page(after, connection):
                self.queue_resync(connection, rows[-1].key)

        self.database.write(send_page)

    def sync_page(self, after: str, connection: Connection) -> list[Row]:
        epoch = self.state.epoch(connection)
        rows = self.mirror.page_after(connection, after, CHUNK)
        self.queue_sync(epoch, rows, connection)
        return rows

    def sync_owners(self, owners: Collection[str], connection: Connection) -> int:
        epoch = self.state.epoch(connection)
        rows = self.mirror.owned_by(connection, owners, with_tombstones=True)
        self.queue_sync(epoch, rows.values(), connection)
        return len(rows)

    def queue_sync(self, epoch: int, rows: Iterable[Row], connection: Connection) -> None:
        _enqueue(self._sync_queue, self.sync_messages(epoch, rows), connection)

    def sync_messages(self, epoch: int, rows: Iterable[Row]) -> list[Sync]:
        chunks: list[list[Entry]] = []
        size = 0
        for row in rows:
            length = len(row.key) + len(row.data or "")
            if not chunks or len(chunks[-1]) == CHUNK or size + length > self._sync_bytes:
                chunks.append([])
                size = 0
            chunks[-1].append(Entry(row.key, row.version, row.data))
            size += length
        return [Sync(self.name, self.config.target, epoch, it, self.config.params) for it in chunks]

    def _publish_together(self, owners: Sequence[str]) -> dict[str, Exception]:
        """Whoever holds a key that one of them wants joins in: it may be about to drop it."""
        conflicts = self._commit(set(owners))
        together: set[str] = set()
        for _ in range(_MAX_ROUNDS):
            involved = {*conflicts, *(holder for _, holder in conflicts.values())}
            if involved <= together:
                break
            together |= involved
            conflicts = self._commit(together)
        return {
            owner: PublishFailed(f"{self.name} {owner} wants the key {key}, which {holder} has.")
            for owner, (key, holder) in conflicts.items()
            if owner in owners
        }

    def _commit(self, owners: set[str]) -> dict[str, tuple[str, str]]:
        def work(connection: Connection) -> Diff:
            epoch = self.state.epoch(connection)
            self.mirror.lock_subjects(connection, owners)
            changes = self.compare(owners, connection, lock=True)
            try:
                self.mirror.add(connection, changes.added)
            except IntegrityError:
                raise _LostRace from None
            self.mirror.replace(connection, changes.changed)
            self.queue_sync(epoch, [*changes.added, *changes.changed], connection)
            return changes

        for _ in range(_MAX_ROUNDS * 10):
            try:
                return self.database.write(work).conflicts
            except _LostRace:
                continue
            except TransportError as error:
                if self.database.is_outage(error):
                    raise
                raise PublishFailed(str(error)) from error
        raise PublishFailed(f"The mirror keeps refusing the keys of {self.name}.")

    def _build(self, owners: Sequence[str], connection: Connection) -> list[Wanted]:
        ids = self.source.typed(owners, connection)
        return self._builder.build(owners, self.publisher.documents(ids, connection) if ids else ())

    def _users_code(self, work: Callable[[], Result]) -> Result:
        """Tells a publisher's mistakes from the database's troubles, which are waited out."""
        try:
            return work()
        except Exception as error:
            if isinstance(error, DBAPIError) and (
                error.connection_invalidated
                or self.database.dialect.is_contention(error.orig or error)
            ):
                raise
            reason = describe(getattr(error, "orig", None) or error)
            raise PublishFailed(f"Publishing {self.name} failed: {reason}") from error


@contextmanager
def outlasting_outages() -> Iterator[None]:
    """A database or target that is down parks nothing, however long it stays so."""
    try:
        yield
    except TransportError as error:
        raise Postponed(str(error)) from error


def _enqueue(sender: Sender, messages: Sequence[NamedMessage], connection: Connection) -> None:
    if messages:
        sender.first_stop.deliver_within(connection, list(map(sender.pack_new, messages)))
