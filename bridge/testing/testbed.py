"""Applications under test: their real configuration and serializers, on brokers in memory."""

import asyncio
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from bridge import headers as names
from bridge.config.document import Document
from bridge.envelope import Envelope
from bridge.errors import ConfigError
from bridge.headers import Headers
from bridge.inspection.survey import meeting_place
from bridge.messenger import Messenger
from bridge.serializer import Serializer
from bridge.stamps import MessageIdStamp
from bridge.testing.stand_in import Departure, StandIn
from bridge.transports.base import Transport, TransportContext
from bridge.transports.in_memory import InMemoryBroker, SyncTransport
from bridge.worker.events import MessageFailed
from bridge.worker.failures import StoredMessage
from bridge.worker.worker import EMPTY

Duration = float | timedelta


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
        self._messengers: list[InMemoryMessenger] = []

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        services: Mapping[str, object] | None = None,
        env: Mapping[str, str] | None = None,
        container: Any = None,
    ) -> "InMemoryMessenger":
        """`services` replace those of the same name. APP_ENV is `test`, unless `env` has it."""
        document = Document.from_file(self._root / path, {"APP_ENV": "test", **(env or {})})
        for name, stand_in in (services or {}).items():
            document.replace_service(name, stand_in)
        return self.add(document, container)

    def add(self, document: Document, container: Any = None) -> "InMemoryMessenger":
        for other in self._messengers:
            _require_own_modules(document.root, other.settings.root)
        document.do_without_brokers()
        self._messengers.append(self.enter_context(InMemoryMessenger(document, container, self)))
        return self._messengers[-1]

    def broker(self, place: str) -> InMemoryBroker:
        return self._brokers.setdefault(place, InMemoryBroker(clock=lambda: self._now))

    def advance(self, duration: Duration) -> None:
        """Let so many seconds pass. What falls due is handled by the next `drain`."""
        self._now += _seconds(duration)

    def drain(self, *, within: Duration = 0, raise_errors: bool = True) -> int:
        """Handle what is due in every application, and what follows. Returns how many.

        `within` lets that much time pass meanwhile. Without `raise_errors`, a handler's error
        leads to a retry or to parking, as it does in production.
        """
        __tracebackhide__ = True
        end, handled = self._now + _seconds(within), 0
        while True:
            while ready := [it for it in self._messengers if it.has_work()]:
                handled += sum(it.work(raise_errors=raise_errors) for it in ready)
            if self._now >= end:
                return handled
            due_times = (at for it in self._brokers.values() for at in it.due_times())
            self._now = min([end, *(at for at in due_times if at > self._now)])

    async def drain_async(self, *, within: Duration = 0, raise_errors: bool = True) -> int:
        """For async tests. Async handlers run on a loop of their own, as in a worker."""
        return await asyncio.to_thread(self.drain, within=within, raise_errors=raise_errors)


class InMemoryMessenger(Messenger):
    def __init__(self, document: Document, container: Any, testbed: Testbed) -> None:
        self._testbed = testbed
        self._departures: list[Departure] = []
        self._messages: dict[str, Any] = {}
        super().__init__(document, container)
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
                message = self._messages.get(headers.get(names.MESSAGE_ID, ""))
                details = headers.get(names.ROUTING_KEY), packet.delay, packet.body, headers
                found.append(Sent(message, target or transport, *details))
        return found

    @property
    def failed(self) -> list[StoredMessage]:
        """What is parked, each with its `name` and `error`."""
        return list(self.failures.find(self.failures.select()))

    def has_work(self) -> bool:
        for source in self.sources.values():
            if isinstance(source.transport, StandIn):
                source.transport.deliver_held()
        queues = self.queues_of(self.consumable) if self.consumable else []
        return any(source.transport.count(queue).ready for source, queue in queues)

    def work(self, *, raise_errors: bool) -> int:
        __tracebackhide__ = True
        errors = []

        def note(event: MessageFailed) -> None:
            if raise_errors:
                errors.append(event.error)
                event.worker.stop()

        worker = self.worker(listeners=[note], until_empty=True, awaits_retries=False)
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
        is_written_by_triggers = self.settings.messenger.publish and hasattr(real, "send_within")
        if isinstance(real, SyncTransport) or is_written_by_triggers:
            return real
        broker = self._testbed.broker(meeting_place(real, context.root))
        return StandIn(real, broker, context.transport_name, self._departures)


class _Remembering:
    def __init__(self, serializer: Serializer, messages: dict[str, Any]) -> None:
        self.serializer = serializer
        self._messages = messages

    def encode(self, envelope: Envelope) -> tuple[bytes, Headers]:
        if stamp := envelope.last(MessageIdStamp):
            self._messages[stamp.message_id] = envelope.message
        return self.serializer.encode(envelope)

    def decode(self, body: bytes, headers: Mapping[str, Any]) -> Envelope:
        return self.serializer.decode(body, headers)


def _seconds(duration: Duration) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not seconds >= 0:
        raise ValueError(f"Time cannot pass by {duration!r}. Give seconds, or a timedelta.")
    return seconds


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
