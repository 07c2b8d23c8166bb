from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bridge import headers as header_names
from bridge.envelope import Envelope
from bridge.errors import InvalidMessage, NoSenderForMessage, require_known
from bridge.handlers.registry import HandlerRegistry
from bridge.messages import name_of
from bridge.middleware.base import CallNext, ChainedMiddleware
from bridge.middleware.stamp_checks import require_no_delay, require_priorities
from bridge.routing.outgoing import Outgoing, current_transaction
from bridge.routing.router import Router
from bridge.routing.sender import Sender, new_message_id
from bridge.stamps import (
    HeadersStamp,
    MessageIdStamp,
    QueryStamp,
    ReceivedStamp,
    SentStamp,
    StampKinds,
    TransactionStamp,
    TransportNamesStamp,
)
from bridge.transports.in_memory import SyncTransport

_OVERRIDES_ROUTING = StampKinds(ReceivedStamp, QueryStamp, TransportNamesStamp)
_HOLDS_PACKETS = StampKinds(TransactionStamp, Outgoing)


class _Way(NamedTuple):
    """Where a message goes."""

    senders: list[Sender]
    #: The `sync://` transports, for which it is handled at once.
    sync_names: list[str]
    stamps: tuple[SentStamp, ...]


class SendMiddleware(ChainedMiddleware):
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
        self._ways: dict[type, _Way | None] = {}

    def before(self, call_next: CallNext) -> CallNext:
        def send(envelope: Envelope) -> Envelope:
            way = self._way_of(envelope)
            if way is None:
                return call_next(envelope)
            if way.sync_names:
                self._require_fit_for_sync(envelope, way.sync_names)
            given_id = envelope.last(MessageIdStamp)
            if given_id is None:
                envelope = envelope.with_own_stamp(MessageIdStamp(new_message_id()))
            elif not str(given_id.message_id).strip():
                raise InvalidMessage(
                    f"The message id {given_id.message_id!r} is blank, so an inbox would take all "
                    "such messages for one. Give an id, or leave the MessageIdStamp out."
                )
            if way.senders:
                self._send(envelope, way.senders)
            sent = envelope.with_stamps(*way.stamps)
            for name in way.sync_names:
                sent = call_next(sent.with_stamps(ReceivedStamp(name, name, _headers_of(sent))))
            return sent

        return send

    def is_only_sent(self, envelope: Envelope) -> bool:
        way = self._way_of(envelope)
        return way is not None and not way.sync_names

    def require_sendable(self, envelope: Envelope) -> None:
        """Checks the fields of a message that is to be sent later."""
        try:
            way = self._way_of(envelope)
        except NoSenderForMessage:
            return  # Middleware may yet name a transport.
        if way is None:
            return
        for sender in way.senders:
            # A serializer of the user's may need stamps that middleware has yet to add.
            if codec_of := getattr(sender.bare_serializer, "codec", None):
                codec_of(type(envelope.message)).dump(envelope.message)

    def transport_names(self, envelope: Envelope) -> list[str]:
        way = self._way_of(envelope)
        return [stamp.transport_name for stamp in way.stamps] if way else []

    def _require_fit_for_sync(self, envelope: Envelope, sync_names: list[str]) -> None:
        require_no_delay(envelope, sync_names[0])
        is_held = envelope.last(TransactionStamp) or envelope.last(Outgoing)
        if not is_held and not current_transaction():
            for name in sync_names:
                self._senders[name].require_no_transaction()

    def _send(self, envelope: Envelope, senders: list[Sender]) -> None:
        # Everything is packed first, so that a refusal by one transport sends to none.
        packed = [(sender, sender.pack(envelope)) for sender in senders]
        if header_names.PRIORITY in packed[0][1].headers:
            require_priorities(envelope, senders)
        stamp: Any = None
        chunk: Any = None
        for candidate in envelope.stamps:
            kind = _HOLDS_PACKETS[type(candidate)]
            if kind is TransactionStamp:
                stamp = candidate
            elif kind is Outgoing:
                chunk = candidate
        transaction = current_transaction()
        if transaction and (stamp is None or stamp.session is transaction.session):
            transaction.add(packed)
        elif chunk and chunk.is_open:
            chunk.add(packed)
        else:
            alone = Outgoing()
            alone.add(packed)
            alone.flush(stamp.session if stamp else None)

    def _way_of(self, envelope: Envelope) -> _Way | None:
        chosen: Any = None
        for stamp in envelope.stamps:
            if _OVERRIDES_ROUTING[type(stamp)]:
                chosen = stamp
        if chosen is None:
            message_class = type(envelope.message)
            if message_class not in self._ways:
                self._ways[message_class] = self._route(message_class)
            return self._ways[message_class]
        if _OVERRIDES_ROUTING[type(chosen)] is TransportNamesStamp:
            names = chosen.transport_names
            return self._way_through([names] if isinstance(names, str) else [*dict.fromkeys(names)])
        return None

    def _route(self, message_class: type) -> _Way | None:
        if not self._allow_no_senders and not self._router.routes_of(message_class):
            raise NoSenderForMessage(
                f"{name_of(message_class)} has no route, and its bus sets allow_no_senders to "
                "false. Add it under `routing:`."
            )
        is_handled = bool(self._handlers.matching(message_class))
        return self._way_through(self._router.senders_of(message_class, is_handled=is_handled))

    def _way_through(self, names: Sequence[str]) -> _Way | None:
        if not names:
            return None
        for name in names:
            require_known("transport", name, self._senders)
        sync_names = [it for it in names if type(self._senders[it].transport) is SyncTransport]
        senders = [self._senders[name] for name in names if name not in sync_names]
        return _Way(senders, sync_names, tuple(map(SentStamp, names)))


def _headers_of(envelope: Envelope) -> dict[str, Any]:
    """The plain headers that a handler would find if the message had crossed a broker."""
    headers: dict[str, Any] = {}
    for stamp in envelope.all(HeadersStamp):
        headers |= stamp.headers
    return headers
