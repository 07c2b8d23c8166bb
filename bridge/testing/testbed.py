"""Applications under test: their real configuration and serializers, on brokers in memory."""

import asyncio
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bridge import headers as names
from bridge.config.tree import ConfigTree
from bridge.envelope import Envelope
from bridge.errors import ConfigError
from bridge.headers import Headers
from bridge.inspection.discovery import meeting_place, only_sends_to
from bridge.messenger import Messenger
from bridge.serializer import Serializer
from bridge.stamps import MessageIdStamp
from bridge.testing.stand_in import Departure, StandIn
from bridge.text import SECOND, AnyDuration, duration_in
from bridge.transports.base import Transport, TransportContext
from bridge.transports.in_memory import InMemoryBroker, SyncTransport
from bridge.worker.events import MessageFailed
from bridge.worker.stored import StoredMessage
from bridge.worker.worker import EMPTY


@dataclass(frozen=True)
class Sent:
    message: Any
    transport: str
    routing_key: str | None
    #: Milliseconds.
    delay: int
    body: bytes = field(repr=False)
    headers: Headers = field(repr=False)


class Testbed(ExitStack):
    """Applications that name the same exchange meet on it. Time passes only when you say so."""

    __test__ = False

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        super().__init__()
        self._root = Path(root)
        self._now = 0.0
        self._brokers: dict[str, InMemoryBroker] = {}
        self.messengers: list[InMemoryMessenger] = []

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        services: Mapping[str, object] | None = None,
        env: Mapping[str, str] | None = None,
        container: Any = None,
    ) -> "InMemoryMessenger":
        """`services` replace those of the same name. APP_ENV is `test`, unless `env` has it."""
        tree = ConfigTree.from_file(self._root / path, {"APP_ENV": "test", **(env or {})})
        for name, stand_in in (services or {}).items():
            tree.replace_service(name, stand_in)
        return self.add(tree, container)

    def add(self, tree: ConfigTree, container: Any = None) -> "InMemoryMessenger":
        for other in self.messengers:
            _require_own_modules(tree.root, other.settings.root)
        tree.do_without_brokers()
        self.messengers.append(self.enter_context(InMemoryMessenger(tree, container, self)))
        return self.messengers[-1]

    def broker(self, place: str) -> InMemoryBroker:
        return self._brokers.setdefault(place, InMemoryBroker(clock=lambda: self._now))

    def advance(self, duration: AnyDuration) -> None:
        """Let so many seconds pass. What falls due is handled by the next `drain`."""
        self._now += _seconds(duration)

    def drain(self, *, within: AnyDuration = 0, raise_errors: bool = True) -> int:
        """Handle what is due in every application, and what follows. Returns how many.

        `within` lets that much time pass meanwhile. Without `raise_errors`, a handler's error
        leads to a retry or to parking, as it does in production.
        """
        __tracebackhide__ = True
        end, handled = self._now + _seconds(within), 0
        while True:
            while ready := [it for it in self.messengers if it.has_work()]:
                handled += sum(it.work(raise_errors=raise_errors) for it in ready)
            if self._now >= end:
                return handled
            due_times = (at for it in self._brokers.values() for at in it.due_times())
            self._now = min([end, *(at for at in due_times if at > self._now)])

    async def drain_async(self, *, within: AnyDuration = 0, raise_errors: bool = True) -> int:
        """For async tests: `drain` in another thread."""
        return await asyncio.to_thread(self.drain, within=within, raise_errors=raise_errors)


class InMemoryMessenger(Messenger):
    def __init__(self, tree: ConfigTree, container: Any, testbed: Testbed) -> None:
        self._testbed = testbed
        self._departures: list[Departure] = []
        self._messages: dict[tuple[str, bytes], Any] = {}
        super().__init__(tree, container)
        self.drain, self.drain_async = testbed.drain, testbed.drain_async
        self.advance = testbed.advance
        for source in self.sources.values():
            source.rate = None
            source.sender.serializer = _Remembering(source.sender.serializer, self._messages)

    @property
    def sent(self) -> list[Sent]:
        """What this application has sent, in order. Retries and rollbacks are left out."""
        found = []
        for transport, packet, is_rolled_back in self._departures:
            headers = packet.headers
            target = headers.get(names.OUTBOX_TARGET)
            is_first = target or (packet.queue is None and not self.source(transport).sender.outbox)
            if is_first and not is_rolled_back():
                message = self._messages.get((headers.get(names.MESSAGE_ID, ""), packet.body))
                details = headers.get(names.ROUTING_KEY), packet.delay, packet.body, headers
                found.append(Sent(message, target or transport, *details))
        return found

    @property
    def failed(self) -> list[StoredMessage]:
        """What is parked, each with its `name` and `error`."""
        ours = {queue for source in self.sources.values() for queue in source.queues}
        found = self.failures.find(self.failures.select())
        return [it for it in found if it.delivery.headers.get(names.FAILED_QUEUE) in ours]

    def has_work(self) -> bool:
        for source in self.sources.values():
            if isinstance(source.transport, StandIn):
                source.transport.deliver_held()
        sources = map(self.source, self._consumed())
        return any(it.transport.count(queue).ready for it in sources for queue in it.queues)

    def _consumed(self) -> list[str]:
        """A sender declares a plain queue just as its consumer does."""
        others = [it for it in self._testbed.messengers if it is not self]
        theirs = {place for it in others for name in it.consumable for place in it._queues(name)}
        return [
            name
            for name in self.consumable
            if not (theirs & self._queues(name) and only_sends_to(self, self.source(name)))
        ]

    def _queues(self, name: str) -> set[tuple[int, str]]:
        source = self.source(name)
        broker = getattr(source.transport, "broker", source.transport)
        return {(id(broker), queue) for queue in source.queues}

    def work(self, *, raise_errors: bool) -> int:
        __tracebackhide__ = True
        errors = []

        def note(event: MessageFailed) -> None:
            if raise_errors:
                errors.append(event.error)
                event.worker.stop()

        settings = {"until_empty": True, "awaits_retries": False, "shares_event_loop": False}
        worker = self.worker(self._consumed(), listeners=[note], **settings)
        handled = worker.run()
        if errors:
            raise errors[0]
        if worker.stop_reason != EMPTY and "SIG" in str(worker.stop_reason):
            raise KeyboardInterrupt
        return handled

    def _create_transport(
        self, dsn: str, options: Mapping[str, Any], context: TransportContext
    ) -> Transport:
        real = super()._create_transport(dsn, options, context)
        publish = self.settings.messenger.publish
        connection = publish and (publish.get("connection") or "default")
        is_written_by_triggers = connection in context.connections and real.can_join(
            self.settings.open_database(str(connection)).url
        )
        if isinstance(real, SyncTransport) or is_written_by_triggers:
            return real
        broker = self._testbed.broker(meeting_place(real, context.root))
        return StandIn(real, broker, context.transport_name, self._departures, not publish)


class _Remembering:
    def __init__(self, serializer: Serializer, messages: dict[tuple[str, bytes], Any]) -> None:
        self.serializer = serializer
        self._messages = messages

    def encode(self, envelope: Envelope) -> tuple[bytes, Headers]:
        body, headers = self.serializer.encode(envelope)
        if stamp := envelope.last(MessageIdStamp):
            self._messages[stamp.message_id, body] = envelope.message
        return body, headers

    def decode(self, body: bytes, headers: Mapping[str, Any]) -> Envelope:
        return self.serializer.decode(body, headers)


def _seconds(duration: AnyDuration) -> float:
    with suppress(ValueError):
        seconds = duration_in(SECOND, duration)
        if seconds >= 0:
            return seconds
    raise ValueError(
        f"Time cannot pass by {duration!r}. Give seconds, a timedelta, or text such as '90s'."
    )


def _require_own_modules(root: Path, other_root: Path) -> None:
    """Or the second application would silently run the first one's code."""
    for path in root.iterdir() if root != other_root else ():
        file = getattr(sys.modules.get(path.name.removesuffix(".py")), "__file__", None)
        is_theirs = file and Path(file).resolve().is_relative_to(other_root / path.name)
        if is_theirs and path.stem not in ("conftest", "tests"):
            raise ConfigError(
                f"{root} and {other_root} both have the module '{path.stem}', and one process "
                "can import only one. Name each service's package after the service."
            )
