"""The copies that a message leaves as it is retried, parked and replayed.

Each keeps the original bytes and every foreign header. What we add is bounded.
"""

import secrets
import time
import traceback
from collections.abc import Collection
from datetime import UTC, datetime
from functools import lru_cache

from bridge import headers as names
from bridge.headers import Headers
from bridge.text import qualified_name, redact, shorten
from bridge.transports.base import Delivery, Packet

_MAX_HISTORY = 10
_MAX_TRACEBACK = 4000
_OF_ONE_FAILURE = (
    names.CRASHES,
    names.RETRY_ID,
    names.FAILURE_ID,
    names.FAILED_QUEUE,
    names.FAILED_AT,
    names.DUE_AT,
    names.TRACEBACK,
    names.SENT_TO_FAILURE_STAMP,
)


def retry_copy(
    delivery: Delivery, error: BaseException, handled: Collection[str], delay: int
) -> Packet:
    headers = _after_failure(delivery.headers, error, handled)
    _add_redelivery(headers, names.retry_count(headers) + 1)
    headers[names.RETRY_ID] = secrets.token_hex(6)
    # A worker that consumes the failure transport itself must still know where it came from.
    for name in (names.SENT_TO_FAILURE_STAMP, names.FAILED_QUEUE):
        if name in delivery.headers:
            headers[name] = delivery.headers[name]
    return Packet(delivery.body, headers, delay, delivery.queue)


def parked_copy(
    message: Delivery | Packet,
    error: BaseException,
    transport_name: str,
    destination: str,
    handled: Collection[str] = (),
) -> Packet:
    """A message that has no queue is one that none binds, and its replay goes to the exchange."""
    headers = _after_failure(message.headers, error, handled)
    _add_redelivery(headers, 0)
    headers[names.SENT_TO_FAILURE_STAMP] = names.write_list(
        {"originalReceiverName": transport_name}
    )
    headers[names.FAILURE_ID] = secrets.token_hex(6)
    headers[names.FAILED_AT] = _now()
    if message.queue:
        headers[names.FAILED_QUEUE] = message.queue
    if isinstance(message, Packet) and message.delay:
        headers[names.DUE_AT] = str(time.time_ns() // 1_000_000 + message.delay + 1)
    if error.__traceback__:
        trace = redact(_traceback_of(error)[-_MAX_TRACEBACK:])
        headers[names.TRACEBACK] = trace.encode(errors="backslashreplace").decode()
    return Packet(message.body, headers, queue=destination)


def replay_copy(parked: Delivery, queue: str | None) -> Packet:
    due_at = str(parked.headers.get(names.DUE_AT, ""))
    delay = max(int(due_at) - time.time_ns() // 1_000_000, 0) if due_at.isdecimal() else 0
    headers = _without_failure(parked.headers)
    if queue is None:
        # No handler ever saw it, so it leaves as it was first sent.
        for stamp in (names.ERROR_DETAILS_STAMP, names.REDELIVERY_STAMP):
            headers.pop(stamp, None)
    return Packet(parked.body, headers, delay, queue)


def origin_of(headers: Headers) -> str | None:
    """The name of the transport from which a parked message came."""
    name = names.stamp_field(headers, names.SENT_TO_FAILURE_STAMP, "originalReceiverName")
    return name if isinstance(name, str) else None


def handled_by(headers: Headers) -> frozenset[str]:
    return frozenset(map(str, names.read_list(headers, names.HANDLED)))


def attempts_of(headers: Headers) -> int:
    """How often the message has failed since it was sent, or last replayed."""
    history = names.read_list(headers, names.REDELIVERY_STAMP)
    counts = [names.as_count(it.get("retryCount")) for it in history if isinstance(it, dict)]
    if names.SENT_TO_FAILURE_STAMP in headers:
        return 1 + (counts[-2] if len(counts) > 1 else 0)
    return counts[-1] if counts else 0


def _after_failure(original: Headers, error: BaseException, handled: Collection[str]) -> Headers:
    headers = _without_failure(original)
    headers[names.ERROR_DETAILS_STAMP] = names.write_list(
        {
            "exceptionClass": qualified_name(error).removeprefix("builtins."),
            "exceptionCode": 0,
            # PHP's JSON reader refuses half a surrogate pair, and would delete the message.
            "exceptionMessage": redact(shorten(str(error), 1000)).encode(errors="replace").decode(),
        }
    )
    if handled:
        headers[names.HANDLED] = names.write_list(*sorted(handled_by(headers).union(handled)))
    return headers


def _traceback_of(error: BaseException) -> str:
    """Failures come in thousands from one line, and formatting is most of what parking costs."""
    if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup):
        return "".join(traceback.format_exception(error))
    frames = tuple(
        (frame.f_code.co_filename, line, frame.f_code.co_name, None)
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    return _stack_of(frames) + "".join(traceback.format_exception_only(error))


@lru_cache(maxsize=64)
def _stack_of(frames: tuple[tuple[str, int, str, None], ...]) -> str:
    return "".join(["Traceback (most recent call last):\n", *traceback.format_list(frames)])


def _without_failure(headers: Headers) -> Headers:
    return {name: value for name, value in headers.items() if name not in _OF_ONE_FAILURE}


def _add_redelivery(headers: Headers, retry_count: int) -> None:
    history = names.read_list(headers, names.REDELIVERY_STAMP)
    history.append({"retryCount": retry_count, "redeliveredAt": _now()})
    del history[1 : -(_MAX_HISTORY - 1)]
    headers[names.REDELIVERY_STAMP] = names.write_list(*history)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
