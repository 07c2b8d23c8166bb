"""Between a row's text and a delivery."""

from collections.abc import Iterable

from bridge.headers import Headers
from bridge.transports.base import Delivery
from bridge.transports.wrapping import as_bytes, parse_json

CLAIM = "X-Bridge-Claim"
#: Keeps the text of a `headers` column that is not a JSON object.
RAW_HEADERS = "X-Bridge-Raw-Headers"


def read_row(queue: str, row_id: int, body: bytes, header_text: bytes) -> Delivery:
    headers = read_headers(header_text)
    return Delivery(as_bytes(bytes(body), headers), headers, queue, row_id)


def read_headers(text: bytes) -> Headers:
    try:
        headers = parse_json(text)
    except (ValueError, RecursionError):
        headers = None
    if isinstance(headers, dict):
        headers.pop(CLAIM, None)
        return headers
    return {} if headers == [] else {RAW_HEADERS: text.decode(errors="backslashreplace")}


def ids_in(deliveries: Iterable[Delivery]) -> str:
    return f"id IN ({','.join([f'{delivery.receipt:d}' for delivery in deliveries])})"
