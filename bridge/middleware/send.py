from collections.abc import Mapping
from typing import Any

from bridge.envelope import Envelope
from bridge.errors import ConfigError, NoSenderForMessage
from bridge.handlers.registry import HandlerRegistry
from bridge.messages import name_of
from bridge.middleware.base import CallNext
from bridge.routing.outgoing import Outgoing, current_transaction
from bridge.routing.router import Router
from bridge.routing.sender import Sender, new_message_id
from bridge.stamps import (
    MessageIdStamp,
    QueryStamp,
    ReceivedStamp,
    SentStamp,
    TransactionStamp,
    TransportNamesStamp,
)
from bridge.text import suggest
from bridge.transports.base import Packet
from bridge.transports.in_memory import SyncTransport

_OVERRIDES_ROUTING: Any = (ReceivedStamp, QueryStamp, TransportNamesStamp)


class SendMiddleware:
    """Sends a routed message to its transports. It is then handled where it is consumed."""

    def __init__(
        self,
        router: Router,
        senders: Mapping[str, Sender],
        handlers: HandlerRegistry,
        allow_no_senders: bool,
    ) -> None:
        self._router = router
        self._senders = senders
        self._handlers = handlers
        self._allow_no_senders = allow_no_senders
        self._routed: dict[type, list[Sender]] = {}

    def __call__(self, envelope: Envelope, call_next: CallNext) -> Envelope:
        senders = self._senders_of(envelope)
        if not senders:
            return call_next(envelope)
        if envelope.last(MessageIdStamp) is None:
            envelope = envelope.with_stamps(MessageIdStamp(new_message_id()))
        # Everything is packed first, so that a refusal by one transport sends to none.
        if packed := [(sender, sender.pack(envelope)) for sender in senders if _is_real(sender)]:
            self._send(envelope, packed)
        sent = envelope.with_stamps(*[SentStamp(sender.name) for sender in senders])
        for sender in senders:
            if not _is_real(sender):
                sent = call_next(sent.with_stamps(ReceivedStamp(sender.name, sender.name, {})))
        return sent

    def is_only_sent(self, envelope: Envelope) -> bool:
        senders = self._senders_of(envelope)
        return bool(senders) and all(map(_is_real, senders))

    def _send(self, envelope: Envelope, packed: list[tuple[Sender, Packet]]) -> None:
        stamp, transaction = envelope.last(TransactionStamp), current_transaction()
        if transaction and (stamp is None or stamp.session is transaction.session):
            transaction.add(packed)
        elif (chunk := envelope.last(Outgoing)) and chunk.is_open:
            chunk.add(packed)
        else:
            alone = Outgoing()
            alone.add(packed)
            alone.flush(stamp.session if stamp else None)

    def _senders_of(self, envelope: Envelope) -> list[Sender]:
        chosen = envelope.last(_OVERRIDES_ROUTING)
        if isinstance(chosen, TransportNamesStamp):
            names = chosen.transport_names
            return [self._named(name) for name in ([names] if isinstance(names, str) else names)]
        if chosen:
            return []
        message_class = type(envelope.message)
        senders = self._routed.get(message_class)
        if senders is None:
            senders = self._routed[message_class] = self._route(message_class)
        return senders

    def _route(self, message_class: type) -> list[Sender]:
        if not self._allow_no_senders and not self._router.routes_of(message_class):
            raise NoSenderForMessage(
                f"{name_of(message_class)} has no route, and its bus sets allow_no_senders to "
                "false. Add it under `routing:`."
            )
        is_handled = bool(self._handlers.matching(message_class))
        names = self._router.senders_of(message_class, is_handled=is_handled)
        return [self._senders[name] for name in names]

    def _named(self, name: str) -> Sender:
        if name not in self._senders:
            raise ConfigError(f"There is no transport '{name}'. {suggest(name, self._senders)}")
        return self._senders[name]


def _is_real(sender: Sender) -> bool:
    return type(sender.transport) is not SyncTransport
