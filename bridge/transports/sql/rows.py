"""Between a row's text and a delivery."""

from collections.abc import Iterable

from bridge.headers import Headers
from bridge.transports.base import Delivery
from bridge.transports.sql.dialects import LONGEST_IN_LIST
from bridge.transports.wrapping import as_bytes, read_headers

CLAIM = "X-Bridge-Claim"


def read_row(queue: str, row_id: int, body: bytes, header_text: bytes) -> Delivery:
    headers = unclaimed_headers(header_text)
    return Delivery(as_bytes(bytes(body), headers), headers, queue, row_id)


def unclaimed_headers(text: bytes) -> Headers:
    headers = read_headers(text)
    headers.pop(CLAIM, None)
    return headers


def ids_in(deliveries: Iterable[Delivery]) -> str:
    ids = [f"{delivery.receipt:d}" for delivery in deliveries]
    conditions = [
        f"id IN ({','.join(ids[first : first + LONGEST_IN_LIST])})"
        for first in range(0, len(ids) or 1, LONGEST_IN_LIST)
    ]
    return f"({' OR '.join(conditions)})"
