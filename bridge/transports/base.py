"""What a transport must do: move batches of bytes and headers, and lose none of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bridge.headers import CRASHES, Headers, as_count
from bridge.transports.topology import Topology

State = Literal["ready", "delayed", "in progress"]


@dataclass(slots=True, eq=False)
class Packet:
    """A message on its way to a broker. Its routing key is one of its headers."""

    body: bytes
    headers: Headers
    #: Milliseconds before it may be delivered.
    delay: int = 0
    #: Store it in this queue alone, creating the queue if needed, and bypass the exchange.
    queue: str | None = None


@dataclass(slots=True, eq=False)
class Delivery:
    """A message as a broker holds it."""

    body: bytes
    headers: Headers
    queue: str
    #: Whatever the transport needs in order to find it again.
    receipt: Any
    #: A worker took it before, and neither acknowledged nor released it.
    redelivered: bool = False
    state: State = "ready"

    @property
    def crashes(self) -> int:
        return as_count(self.headers.get(CRASHES))


class Counts(NamedTuple):
    """The messages in a queue. None stands for what the broker cannot tell."""

    ready: int = 0
    delayed: int | None = 0
    in_progress: int | None = 0


class Listing(NamedTuple):
    """The messages that a queue held when the listing began, and ways to act on some."""

    messages: Iterator[Delivery]
    remove: Callable[[Sequence[Delivery]], None]
    #: Gives, for a `with` block, those that are still there and that nobody else has in hand.
    #: The default suits a broker on which listing a message already takes it.
    reserve: Callable[[Sequence[Delivery]], AbstractContextManager[Sequence[Delivery]]] = (
        nullcontext
    )


@dataclass
class TransportContext:
    """A transport's surroundings in its messenger."""

    transport_name: str
    #: Where relative paths start.
    root: Path
    #: Database URLs by name, for `doctrine://NAME`.
    connections: Mapping[str, str] = field(default_factory=dict)
    #: A place for state that the messenger's transports share.
    shared: dict[object, Any] = field(default_factory=dict)
    #: The transport has `peer: symfony`, so PHP sends or consumes with the same settings.
    peer_is_symfony: bool = False


class Receiver(ABC):
    """Takes messages from one queue. One thread at a time uses it.

    Every method may raise `TransportError`, and connects again when it is next called.
    """

    #: Seconds between calls of `renew`.
    renew_interval: float
    #: The broker pushes messages, within the window that `set_window` gives it.
    pushes = False
    #: The broker marks a released message as redelivered, just as it does after a crash.
    flags_releases = False

    @abstractmethod
    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        """Claim up to `limit` messages in order, waiting at most `timeout` seconds for one.

        With a positive limit, no timeout and no window, an empty answer means that none is ready.
        """

    @abstractmethod
    def ack(self, deliveries: Sequence[Delivery]) -> None:
        """Delete handled messages. A claim that has passed to another worker is left alone."""

    @abstractmethod
    def release(self, deliveries: Sequence[Delivery]) -> None:
        """Give back messages that were not run, in their old place and with no crash counted."""

    @abstractmethod
    def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """Extend the leases, and return the deliveries that are no longer ours."""

    @abstractmethod
    def record_crash(self, delivery: Delivery) -> Delivery | None:
        """Durably raise the crash count of a claimed message, and keep it claimed.

        Returns the delivery that takes its place, or None if the claim is lost.
        """

    def set_window(self, size: int) -> None:  # noqa: B027
        """For brokers that push: allow this many unacknowledged messages. 0 stops the pushing.

        `receive` then returns all that was pushed, whatever its limit.
        """

    def close(self) -> None:  # noqa: B027
        """Disconnect. Never raises."""


class Transport(ABC):
    """One configured way into a broker. Safe to use from threads, and after a fork.

    It is built as `Transport(dsn, options, context)`, which must not connect. Methods raise
    `TransportError`, and none waits without a deadline.
    """

    topology: Topology
    #: Where it connects, without credentials.
    address: str
    #: It can be an outbox: it has `can_join` and `send_within`.
    is_sql = False
    #: Where delayed messages end up if their way is deleted. Listing it gives them as failures.
    stranded_queue: str | None = None

    @abstractmethod
    def send(self, packets: Sequence[Packet]) -> list[Packet]:
        """Return once the broker has confirmed all packets, with those that no queue binds."""

    @abstractmethod
    def receiver(self, queue: str) -> Receiver:
        """A new receiver, not yet connected."""

    @abstractmethod
    def setup(self) -> None:
        """Create whatever is missing, even with `auto_setup` off."""

    @abstractmethod
    def prune(self) -> list[tuple[str, str]]:
        """Remove the bindings that our queues no longer declare. Returns (queue, key) pairs."""

    @abstractmethod
    def count(self, queue: str) -> Counts:
        """A queue that does not exist is empty."""

    @abstractmethod
    def browse(self, queue: str) -> AbstractContextManager[Listing]:
        """List a queue. Whatever is not removed stays in it."""

    def drop_oldest(self, queue: str, count: int) -> None:
        """Delete that many messages from the head of a queue."""
        with self.browse(queue) as listing:
            oldest = islice(listing.messages, count)
            while chunk := list(islice(oldest, 500)):
                listing.remove(chunk)

    def age_of_oldest(self, queue: str) -> float | None:
        """Seconds since the queue's oldest message fell due, or 0. None if the broker won't say."""
        return None

    def can_join(self, database_url: Any) -> bool:
        """Whether `send_within` can write in a transaction on that SQLAlchemy URL."""
        return False

    def send_within(self, connection: Any, packets: Sequence[Packet]) -> list[Packet]:
        """Like `send`, but in the caller's transaction, which decides whether they count."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Disconnect. Never raises."""
