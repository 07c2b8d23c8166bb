"""Lists, replays and removes parked messages, a chunk at a time."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from bridge import headers as names
from bridge.errors import require_known
from bridge.interrupts import uninterrupted
from bridge.routing.copies import replay_copy
from bridge.routing.sender import Sender
from bridge.serializer import MessageCatalog
from bridge.transports.base import Listing, Packet
from bridge.worker.source import Source
from bridge.worker.stored import StoredMessage

_CHUNK = 200
_TAKEN = "another process has it in hand, or has already taken it out"


class Place(NamedTuple):
    """A queue that holds parked messages."""

    sender: Sender
    queue: str
    is_unrouted: bool = False
    #: All transports of a broker may share it, and each lists only its own messages there.
    is_stranded: bool = False

    @property
    def identity(self) -> object:
        owner = self.sender.name if self.is_stranded else None
        return self.sender.transport.address, self.queue, owner


@dataclass(frozen=True)
class Selection:
    ids: Collection[str] = ()
    transport: str | None = None
    #: Patterns, of which the message's name must match one.
    names: Collection[str] = ()
    #: Text that the error must contain, in any case.
    error: str | None = None

    def matches(self, message: StoredMessage) -> bool:
        return (
            (not self.ids or message.id in self.ids)
            and (not self.names or any(fnmatchcase(message.name or "", n) for n in self.names))
            and (not self.error or self.error.casefold() in (message.error or "").casefold())
        )


#: A message, and why it was left in place, if it was.
Outcome = tuple[StoredMessage, str | None]
Approve = Callable[[StoredMessage], bool] | None


class Chunk(NamedTuple):
    place: Place
    messages: Sequence[StoredMessage]
    listing: Listing


class Failures:
    def __init__(self, sources: Mapping[str, Source], catalog: MessageCatalog) -> None:
        self._sources = sources
        self._catalog = catalog

    def select(
        self,
        ids: Collection[str] = (),
        transport: str | None = None,
        name: str | None = None,
        error: str | None = None,
    ) -> Selection:
        """`name` may hold `*`. On the wire, a message may go by an alias or by its PHP class."""
        classes = self._catalog.classes.items()
        others = [known for known, it in classes if name and fnmatchcase(it.message_name, name)]
        return Selection(frozenset(ids), transport, [name, *others] if name else [], error)

    def places(self, transport: str | None = None) -> list[Place]:
        """Unrouted messages belong to every publisher on an exchange, so they must be asked for."""
        if transport is None:
            sources = list(self._sources.values())
        else:
            sources = [self._sources[require_known("transport", transport, self._sources)]]
        places = [
            Place(*place)
            for source in sources
            for queue in source.queues
            for place in source.parking_places(queue)
        ]
        if transport:
            source, topology = sources[0], sources[0].transport.topology
            if source.holds_failures:
                places.insert(0, Place(source.sender, source.queues[0]))
            if topology.exchange:
                places.append(Place(source.sender, topology.unrouted_queue, is_unrouted=True))
        for source in sources:
            if queue := source.transport.stranded_queue:
                places.append(Place(source.sender, queue, is_stranded=True))
        return list({place.identity: place for place in places}.values())

    def find(self, selection: Selection) -> Generator[StoredMessage, None, None]:
        for _, chunk, _ in self._chunks(selection, 1, None):
            yield from chunk

    def remove(
        self, selection: Selection, approve: Approve = None, per_second: float | None = None
    ) -> Iterator[Outcome]:
        for chunk in self._paced(selection, approve, per_second):
            yield from _take_out(chunk, lambda messages: {})

    def retry(
        self, selection: Selection, approve: Approve = None, per_second: float | None = None
    ) -> Iterator[Outcome]:
        """Each goes back to the queue that failed it, and is removed once that is confirmed."""
        for chunk in self._paced(selection, approve, per_second):
            yield from _take_out(chunk, partial(self._replay, chunk.place))

    def _paced(
        self, selection: Selection, approve: Approve, per_second: float | None
    ) -> Iterator[Chunk]:
        size = max(min(int(per_second / 10), _CHUNK), 1) if per_second else _CHUNK
        next_at = 0.0
        # Someone who is asked about each message expects each answer to take effect.
        for chunk in self._chunks(selection, 1 if approve else size, approve):
            if per_second:
                time.sleep(max(next_at - time.monotonic(), 0))
                next_at = time.monotonic() + len(chunk.messages) / per_second
            yield chunk

    def _replay(self, place: Place, chunk: Sequence[StoredMessage]) -> dict[StoredMessage, str]:
        problems = {}
        copies: defaultdict[Sender, dict[Packet, StoredMessage]] = defaultdict(dict)
        for message in chunk:
            had_no_queue = place.is_stranded and names.FAILED_QUEUE not in message.delivery.headers
            is_for_exchange = place.is_unrouted or had_no_queue
            try:
                sender, queue = (place.sender, None) if is_for_exchange else self._home(message)
                copies[sender][replay_copy(message.delivery, queue)] = message
            except LookupError as error:
                problems[message] = str(error)
        for sender, messages in copies.items():
            for packet in sender.transport.send([*messages]):
                problems[messages[packet]] = "still no queue binds its routing key"
        return problems

    def _home(self, message: StoredMessage) -> tuple[Sender, str]:
        headers, source = message.delivery.headers, self._sources.get(message.origin or "")
        if source is None:
            raise LookupError(f"it failed on '{message.origin}', which is no transport of ours")
        queue = headers.get(names.FAILED_QUEUE)
        if queue is None:
            # PHP parked it. Its retries on AMQP leave the queue's name as the routing key.
            queue = source.queues[0] if len(source.queues) == 1 else headers.get(names.ROUTING_KEY)
        if queue not in source.queues:
            raise LookupError(f"it failed in '{queue}', which is no queue of '{source.name}'")
        return source.sender, str(queue)

    def _chunks(self, selection: Selection, size: int, approve: Approve) -> Iterator[Chunk]:
        missing = set(selection.ids)
        for place in self.places(selection.transport):
            with place.sender.transport.browse(place.queue) as listing:
                chunk = []
                for message in map(StoredMessage, listing.messages):
                    if selection.matches(message) and self._belongs(message, place, selection):
                        missing.discard(message.id)
                        chunk += [message] if approve is None or approve(message) else []
                    if len(chunk) == size:
                        yield Chunk(place, chunk, listing)
                        chunk = []
                    if selection.ids and not missing:
                        break
                if chunk:
                    yield Chunk(place, chunk, listing)
            if selection.ids and not missing:
                return

    def _belongs(self, message: StoredMessage, place: Place, selection: Selection) -> bool:
        """A failure transport is shared, so a transport's name selects only its own there."""
        return selection.transport in (None, place.sender.name, message.origin)


def _take_out(
    chunk: Chunk, prepare: Callable[[Sequence[StoredMessage]], Mapping[StoredMessage, str]]
) -> Iterator[Outcome]:
    """Reserve the messages, and remove those for which `prepare` names no problem."""
    by_delivery = {message.delivery: message for message in chunk.messages}
    outcomes: list[Outcome] = []
    try:
        with uninterrupted(), chunk.listing.reserve([*by_delivery]) as reserved:
            ours = [by_delivery.pop(delivery) for delivery in reserved]
            problems = {**prepare(ours), **dict.fromkeys(by_delivery.values(), _TAKEN)}
            if done := [message.delivery for message in ours if message not in problems]:
                chunk.listing.remove(done)
            outcomes = [(message, problems.get(message)) for message in chunk.messages]
    finally:
        # An interrupt comes at the end of the block, and the caller must still learn what was done.
        yield from outcomes
