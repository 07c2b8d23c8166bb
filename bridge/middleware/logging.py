import logging
import time

from bridge.envelope import Envelope
from bridge.middleware.base import CallNext
from bridge.stamps import HandledStamp, SentStamp
from bridge.text import describe


class LoggingMiddleware:
    """Logs one line for each message: its name and what became of it, but never its fields."""

    def __init__(self, logger: logging.Logger | None = None) -> None:
        self._logger = logger or logging.getLogger("bridge.bus")

    def __call__(self, envelope: Envelope, call_next: CallNext) -> Envelope:
        name, started = envelope.message.message_name, time.perf_counter()
        try:
            envelope = call_next(envelope)
        except Exception as error:
            self._logger.warning("%s failed: %s", name, describe(error))
            raise
        steps = [f"sent to {stamp.transport_name}" for stamp in envelope.all(SentStamp)]
        steps += [f"handled by {stamp.handler_name}" for stamp in envelope.all(HandledStamp)]
        milliseconds = (time.perf_counter() - started) * 1000
        self._logger.info("%s %s in %.1f ms", name, ", ".join(steps) or "ignored", milliseconds)
        return envelope
