import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bridge import headers as names
from bridge.routing.copies import attempts_of, origin_of
from bridge.serializer.formats import name_on_wire
from bridge.transports.base import Delivery


@dataclass(eq=False)
class StoredMessage:
    """A message in any queue, described from its bytes and headers alone."""

    delivery: Delivery

    @cached_property
    def id(self) -> str:
        delivery = self.delivery
        if names.FAILURE_ID in delivery.headers:
            return str(delivery.headers[names.FAILURE_ID])
        if isinstance(delivery.receipt, int | str):
            return str(delivery.receipt)
        content = delivery.body + repr(sorted(delivery.headers.items(), key=repr)).encode()
        return hashlib.sha256(content).hexdigest()[:12]

    @cached_property
    def name(self) -> str | None:
        return name_on_wire(self.delivery.body, self.delivery.headers)

    @cached_property
    def error(self) -> str | None:
        kind, text = (
            names.stamp_field(self.delivery.headers, names.ERROR_DETAILS_STAMP, field)
            for field in ("exceptionClass", "exceptionMessage")
        )
        return f"{str(kind).rpartition('.')[2]}: {text}".removesuffix(": ") if kind else None

    @property
    def origin(self) -> str | None:
        return origin_of(self.delivery.headers)

    @property
    def state(self) -> str:
        if self.origin:
            return "failed"
        is_retry = self.delivery.state != "in progress" and names.retry_count(self.delivery.headers)
        return "retrying" if is_retry else self.delivery.state

    def as_dict(self, known_classes: Mapping[str, Any]) -> dict[str, Any]:
        headers, known = self.delivery.headers, known_classes.get(self.name or "")
        return {
            "id": self.id,
            "name": known.message_name if known else self.name,
            "state": self.state,
            "attempts": attempts_of(headers),
            "error": self.error,
            "failed_at": headers.get(names.FAILED_AT),
            "transport": self.origin,
            "queue": headers.get(names.FAILED_QUEUE, self.delivery.queue),
            "routing_key": headers.get(names.ROUTING_KEY),
            "message_id": headers.get(names.MESSAGE_ID),
            "body": self.delivery.body.decode(errors="backslashreplace"),
            "traceback": headers.get(names.TRACEBACK),
        }
