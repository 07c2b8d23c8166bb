"""Log formatters that keep passwords and terminal escapes out."""

import json
import logging
import sys
from datetime import UTC, datetime

from bridge.correlation import cause, log_fields
from bridge.stamps import CorrelationStamp, ReceivedStamp
from bridge.text import printable, redact

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        # Further lines are indented, so that a message's text cannot pass for a record.
        return "\n  ".join(map(printable, redact(super().format(record)).split("\n")))


class JsonFormatter(logging.Formatter):
    """One object a line, with the record's `extra` and the ids of the message in hand."""

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "pid": record.process,
            **_message_fields(),
            **_trace_fields(),
        }
        fields |= {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps({name: _plain(value) for name, value in fields.items()})


def _plain(value: object, depth: int = 5) -> object:
    if isinstance(value, dict) and depth:
        return {str(key): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth:
        return [_plain(item, depth - 1) for item in value]
    is_number = isinstance(value, int | float) and value - value == 0
    return value if is_number or value is None else redact(str(value))


def _message_fields() -> dict[str, str]:
    envelope, fields = cause.get(), {}
    if envelope and (received := envelope.last(ReceivedStamp)):
        fields = log_fields(envelope.message.message_name, received.headers)
        fields["transport"] = received.transport_name
    if envelope and (correlation := envelope.last(CorrelationStamp)):
        fields["correlation_id"] = correlation.correlation_id
    return fields


def _trace_fields() -> dict[str, str]:
    # Without that module there is no span, and importing it would only slow the start.
    trace = sys.modules.get("opentelemetry.trace")
    context = trace.get_current_span().get_span_context() if trace else None
    if context is None or not context.is_valid:
        return {}
    return {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"}
