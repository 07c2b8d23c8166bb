"""The headers that travel with a message: Symfony's stamps, and plain ones of our own.

PHP deletes a message that has a stamp header it does not know, so ours are all plain.
"""

import json
from collections.abc import Mapping
from typing import Any

Headers = dict[str, Any]

TYPE = "type"
CONTENT_TYPE = "Content-Type"

OWN_PREFIX = "X-Bridge-"
MESSAGE_ID = "X-Bridge-Id"
CORRELATION_ID = "X-Bridge-Correlation-Id"
CAUSATION_ID = "X-Bridge-Causation-Id"
ROUTING_KEY = "X-Bridge-Routing-Key"
PRIORITY = "X-Bridge-Priority"
HANDLED = "X-Bridge-Handled"
CRASHES = "X-Bridge-Crashes"
RETRY_ID = "X-Bridge-Retry-Id"
OUTBOX_TARGET = "X-Bridge-Outbox-Target"
FAILURE_ID = "X-Bridge-Failure-Id"
FAILED_QUEUE = "X-Bridge-Failed-Queue"
FAILED_AT = "X-Bridge-Failed-At"
DUE_AT = "X-Bridge-Due-At"
TRACEBACK = "X-Bridge-Traceback"

ANY_STAMP_PREFIX = "X-Message-Stamp-"
_STAMP = ANY_STAMP_PREFIX + "Symfony\\Component\\Messenger\\Stamp\\"
BUS_NAME_STAMP = _STAMP + "BusNameStamp"
REDELIVERY_STAMP = _STAMP + "RedeliveryStamp"
ERROR_DETAILS_STAMP = _STAMP + "ErrorDetailsStamp"
SENT_TO_FAILURE_STAMP = _STAMP + "SentToFailureTransportStamp"


def read_list(headers: Mapping[str, Any], name: str) -> list[Any]:
    """A header that holds a JSON list. A garbled one counts as empty: the body may be fine."""
    if name not in headers:
        return []
    try:
        entries = json.loads(headers[name])
    except (TypeError, ValueError, RecursionError):
        return []
    return entries if isinstance(entries, list) else []


def write_list(*entries: object) -> str:
    return json.dumps(entries, separators=(",", ":"))


def stamp_field(headers: Mapping[str, Any], stamp: str, field: str) -> Any:
    """A field of a Symfony stamp's last entry, which is the one that counts."""
    entries = read_list(headers, stamp)
    return entries[-1].get(field) if entries and isinstance(entries[-1], dict) else None


def as_count(value: object) -> int:
    return value if isinstance(value, int) and value > 0 else 0


def retry_count(headers: Mapping[str, Any]) -> int:
    return as_count(stamp_field(headers, REDELIVERY_STAMP, "retryCount"))
