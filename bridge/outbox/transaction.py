"""The `transaction` middleware."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from sqlalchemy import event
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, SessionTransaction

from bridge.awaiting import is_on_loop, off_loop, on_loop, run_coroutine, wait_for
from bridge.envelope import Envelope
from bridge.errors import ConfigError, HandlerFailed, TransportError, UnrecoverableError
from bridge.handlers.discovery import Handler
from bridge.handlers.registry import HandlerRegistry
from bridge.middleware.base import CallNext
from bridge.outbox.inbox import Admission, Inbox
from bridge.outbox.sessions import Sessions, url_of, was_aborted
from bridge.routing.outgoing import (
    OpenTransaction,
    current_transaction,
    open_transaction,
    with_session,
)
from bridge.routing.sender import Sender
from bridge.stamps import HandledStamp, TransactionStamp
from bridge.transports.sql.database import Database
from bridge.transports.sql.transport import SqlTransport


class TransactionMiddleware:
    """Runs a message's handlers in one transaction, which what they dispatch joins if it can."""

    def __init__(
        self,
        database: Database,
        sessions: Sessions,
        inbox: Inbox,
        handlers: HandlerRegistry,
        is_only_sent: Callable[[Envelope], bool],
        senders: Mapping[str, Sender],
    ) -> None:
        self._database = database
        self._sessions = sessions
        self._inbox = inbox
        self._handlers = handlers
        self._is_only_sent = is_only_sent
        self._senders = senders
        self._must_set_up_queues = database.dialect.name == "postgresql"

    def __call__(self, envelope: Envelope, call_next: CallNext) -> Envelope:
        handlers = self._handlers.due(envelope)
        if not handlers or self._is_only_sent(envelope):
            return call_next(envelope)
        outer, stamp = current_transaction(), envelope.last(TransactionStamp)
        if stamp and not (outer and outer.session is stamp.session):
            return self._in_callers_transaction(stamp.session, envelope, call_next)
        if outer and (stamp or self._database.is_reached_by(url_of(outer.session))):
            try:
                return call_next(envelope.with_stamps(TransactionStamp(outer.session)))
            except HandlerFailed as failure:
                outer.failure = failure
                raise
        # The session and the handlers stay together: all on a loop, or all in one thread.
        if not _needs_async_session(handlers):
            return off_loop(self._in_own, self._sessions.open(), handlers, envelope, call_next)
        if not is_on_loop():
            return run_coroutine(on_loop(self, envelope, call_next))
        return self._in_own(wait_for(self._sessions.open_async()), handlers, envelope, call_next)

    def _in_callers_transaction(
        self, session: Any, envelope: Envelope, call_next: CallNext
    ) -> Envelope:
        transaction = OpenTransaction(session)
        handled = _run_handlers(transaction, envelope, call_next)
        transaction.flush(session)
        return handled

    def _in_own(
        self, session: Any, handlers: Sequence[Handler], envelope: Envelope, call_next: CallNext
    ) -> Envelope:
        transaction, admission = OpenTransaction(session), Admission(envelope)
        if self._must_set_up_queues:
            off_loop(self._set_up_queues)
        has_inbox = self._inbox.covers(envelope)
        if has_inbox:
            off_loop(self._inbox.tend)
        try:
            begun = with_session(session, Session.begin)
            if has_inbox:
                admission = with_session(session, partial(self._inbox.admit, envelope, handlers))
            if admission.envelope:
                stamped = admission.envelope.with_stamps(TransactionStamp(session))
                envelope = _run_handlers(transaction, stamped, call_next).without(TransactionStamp)
            with_session(session, partial(self._commit, begun, transaction, admission))
        finally:
            with_session(session, Session.close)
        transaction.add(admission.owed)
        transaction.flush()
        if admission.owing_ids:
            off_loop(self._inbox.mark_sent, admission.owing_ids)
        return envelope

    def _set_up_queues(self) -> None:
        """It takes another connection, and behind a pooler our handlers may later hold them all."""
        for sender in self._senders.values():
            transport = sender.transport
            if isinstance(transport, SqlTransport) and transport.can_join(self._database.url):
                with suppress(TransportError):  # A handler that sends there meets it again.
                    transport.ensure_setup()
        self._must_set_up_queues = False

    def _commit(
        self, begun: Any, transaction: OpenTransaction, admission: Admission, session: Session
    ) -> None:
        if session.get_transaction() is not begun or was_aborted(session):
            raise UnrecoverableError(
                "A handler rolled back its session, or went on after a database error. Let the "
                "error propagate, or use `with session.begin_nested():` to undo only a part."
            )
        for sender in list(transaction.packets):
            if sender.first_stop.can_join(self._database.url):
                packets = transaction.packets.pop(sender)
                sender.first_stop.deliver_within(session.connection(), packets)
            else:
                sender.require_no_transaction()
        if admission.new_ids:
            self._inbox.remember_unsent(admission, transaction, session)
        Session.commit(session)


def _run_handlers(
    transaction: OpenTransaction, envelope: Envelope, call_next: CallNext
) -> Envelope:
    token = open_transaction.set(transaction)
    try:
        with _following_savepoints(transaction):
            handled = call_next(envelope)
        if transaction.failure:
            raise transaction.failure
        return handled
    except HandlerFailed as failure:
        # The rollback undoes the handlers that succeeded as well, so a retry must run them.
        failure.envelope = failure.envelope.without(HandledStamp)
        raise
    finally:
        transaction.is_open = False
        open_transaction.reset(token)


@contextmanager
def _following_savepoints(transaction: OpenTransaction) -> Iterator[None]:
    """What was dispatched inside `begin_nested()` is undone with it."""
    session = getattr(transaction.session, "sync_session", transaction.session)
    bookmarks: dict[SessionTransaction, Callable[[], None]] = {}

    def begun(_: Session, inner: SessionTransaction) -> None:
        if inner.nested:
            bookmarks[inner] = transaction.bookmark()

    def rolled_back(_: Session, inner: SessionTransaction) -> None:
        if inner in bookmarks:
            bookmarks.pop(inner)()

    listeners = {"after_transaction_create": begun, "after_soft_rollback": rolled_back}
    with ExitStack() as listening:
        for name, listener in listeners.items() if isinstance(session, Session) else ():
            event.listen(session, name, listener)
            listening.callback(event.remove, session, name, listener)
        yield


def _needs_async_session(handlers: Sequence[Handler]) -> bool:
    wanted = {kind for handler in handlers for kind in handler.needs.values()}
    if Session in wanted and AsyncSession in wanted:
        raise ConfigError(
            f"{' and '.join(handler.name for handler in handlers)} share a transaction, so they "
            "cannot take both a Session and an AsyncSession. Use one kind."
        )
    return Session not in wanted and any(handler.is_async for handler in handlers)
