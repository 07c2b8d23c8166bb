"""The handlers of one bus."""

from collections.abc import Iterable

from bridge.envelope import Batch, Envelope
from bridge.handlers.discovery import Handler
from bridge.stamps import ReceivedStamp, SkipHandlersStamp

_NONE: frozenset[str] = frozenset()


class HandlerRegistry:
    def __init__(self, handlers: Iterable[Handler]) -> None:
        self.all = sorted(handlers, key=lambda handler: -handler.options.priority)
        self._batch_handlers = {it.name: it for it in self.all if it.options.batch_size}
        self._matches: dict[tuple[type, str | None], list[Handler]] = {}

    def matching(self, message_class: type, transport_name: str | None = None) -> list[Handler]:
        """The handlers of a class, in order. `from_transport` narrows received messages only."""
        key = (message_class, transport_name)
        matches = self._matches.get(key)
        if matches is None:
            unique: dict[str, Handler] = {}
            for handler in self.all:
                if issubclass(message_class, handler.message_class) and (
                    not transport_name or handler.options.from_transport in (None, transport_name)
                ):
                    unique.setdefault(handler.name, handler)
            matches = self._matches[key] = list(unique.values())
        return matches

    def due(self, envelope: Envelope) -> list[Handler]:
        """The handlers that have yet to run for an envelope."""
        message = envelope.message
        if type(message) is Batch:
            return [self._batch_handlers[message.handler_name]]
        transport_name, skipped = None, _NONE
        for stamp in envelope.stamps:
            if type(stamp) is ReceivedStamp:
                transport_name = stamp.transport_name
            elif type(stamp) is SkipHandlersStamp:
                skipped |= stamp.handler_names
        handlers = self.matching(type(message), transport_name)
        return _except(handlers, skipped) if skipped and transport_name else handlers


def _except(handlers: list[Handler], names: frozenset[str]) -> list[Handler]:
    return [handler for handler in handlers if handler.name not in names]
