"""The message bus: a name, and a chain of middleware."""

from collections.abc import Iterable, Sequence
from typing import Any

from bridge.awaiting import on_loop
from bridge.envelope import Envelope
from bridge.errors import InvalidMessage, NoHandlerForMessage, TransportError, UnsupportedMessage
from bridge.messages import NamedMessage, name_of
from bridge.middleware.base import Middleware, chain
from bridge.middleware.stamp_checks import require_fit_for_query, require_no_new_delay
from bridge.routing.courier import CHUNK_BYTES, CHUNK_MESSAGES
from bridge.routing.outgoing import Outgoing
from bridge.stamps import HandledStamp, MessageIdStamp, QueryStamp, TransactionStamp


class MessageBus:
    def __init__(self, name: str, middleware: Sequence[Middleware] = ()) -> None:
        self.name = name
        self._supported: set[type] = set()
        self.use(middleware)

    def use(self, middleware: Sequence[Middleware]) -> None:
        """Set the chain. It is a second step because middleware may itself need a bus."""
        self.middleware = tuple(middleware)
        #: Passes a ready envelope through the middleware, as a worker does.
        self.run = chain(self.middleware)

    def dispatch(self, message: NamedMessage | Envelope, *stamps: object) -> Envelope:
        """Handle the message here, or send it and return once the broker has confirmed.

        Stamps may come one by one or in a list. What is no stamp is a `TypeError`.
        Raises `UnsupportedMessage`, `NoHandlerForMessage`, `HandlerFailed` or `TransportError`.
        """
        if type(message) not in self._supported:
            if isinstance(message, Envelope):
                envelope = message.with_stamps(*stamps)
                require_no_new_delay(envelope)
                return self.dispatch(envelope.message, *envelope.stamps)
            _require_message(message)
            self._supported.add(type(message))
        return self.run(Envelope(message, stamps))

    def dispatch_many(self, messages: Iterable[NamedMessage | Envelope], *stamps: object) -> int:
        """Dispatch each message with the stamps, waiting once for each chunk. Returns how many.

        Whatever stops it, the messages before that point have been sent. The exception is a
        `TransportError`, which says how far the confirmations got.
        """
        shared = Envelope(None, stamps)
        if shared.last(MessageIdStamp):
            raise InvalidMessage(
                "dispatch_many would give one MessageIdStamp to every message, and an inbox would "
                "take them for repeats. Give each its own: Envelope(message, [MessageIdStamp(id)])."
            )
        stamps, transaction = shared.stamps, shared.last(TransactionStamp)
        outgoing = Outgoing()
        chunk: list[NamedMessage | Envelope] = []
        confirmed = 0

        def flush() -> None:
            nonlocal confirmed, chunk
            sending, chunk = chunk, []
            try:
                outgoing.flush(transaction.session if transaction else None)
            except TransportError as error:
                error.confirmed, error.unconfirmed = confirmed, sending
                error.add_note(f"The first {confirmed} messages were confirmed.")
                raise
            confirmed += len(sending)

        try:
            for message in messages:
                # An envelope that brings its own transaction cannot share the chunk's.
                is_apart = isinstance(message, Envelope) and bool(message.all(TransactionStamp))
                self.dispatch(message, *stamps, *(() if is_apart else (outgoing,)))
                chunk.append(message)
                if len(chunk) == CHUNK_MESSAGES or outgoing.size >= CHUNK_BYTES:
                    flush()
        finally:
            outgoing.is_open = False
            if chunk or outgoing.packets:
                flush()
        return confirmed

    def query(self, message: NamedMessage, *stamps: object) -> Any:
        """The result of the message's one local handler. A query is never sent."""
        if stamps:
            given = Envelope(message, stamps)
            require_fit_for_query(given)
            stamps = given.stamps
        handled = self.dispatch(message, *stamps, QueryStamp()).last(HandledStamp)
        if handled is None:
            raise NoHandlerForMessage(f"The bus '{self.name}' did not handle the query.")
        return handled.result

    async def dispatch_async(self, message: NamedMessage | Envelope, *stamps: object) -> Envelope:
        """`dispatch` without blocking the loop. Concurrent sends share their confirmations."""
        return await on_loop(self.dispatch, message, *stamps)

    async def dispatch_many_async(
        self, messages: Iterable[NamedMessage | Envelope], *stamps: object
    ) -> int:
        """`dispatch_many` without blocking the loop."""
        return await on_loop(self.dispatch_many, messages, *stamps)

    async def query_async(self, message: NamedMessage, *stamps: object) -> Any:
        """`query` without blocking the loop."""
        return await on_loop(self.query, message, *stamps)

    def __repr__(self) -> str:
        return f"MessageBus({self.name!r})"


def _require_message(candidate: object) -> None:
    if isinstance(candidate, type):
        raise UnsupportedMessage(
            f"{candidate.__qualname__} is a class. Dispatch an instance of a class that sets "
            f"message_name, as in {candidate.__name__}(...)."
        )
    if isinstance(candidate, list | tuple) and not isinstance(candidate, NamedMessage):
        raise UnsupportedMessage(
            f"A {type(candidate).__name__} is not a message. For several, use dispatch_many."
        )
    name_of(type(candidate))
