"""Runs the `upgrade` of a message class on a received payload."""

from collections.abc import Callable
from typing import Any, Self

from pydantic_core import to_json

from bridge.serializer.numbers import WrittenNumber, parse_fields
from bridge.serializer.schemas import WireName


class Payload(dict[str, Any]):
    """Has the keys as they were sent, and also finds `discountPct` as `discount_pct`."""

    def __init__(self, fields: dict[str, Any], wire_name: WireName) -> None:
        super().__init__(fields)
        self._wire_name = wire_name

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._as_sent(key))

    def __getitem__(self, key: str) -> Any:
        return super().__getitem__(self._as_sent(key))

    def __delitem__(self, key: str) -> None:
        super().__delitem__(self._as_sent(key))

    def __or__(self, other: Any) -> Any:
        return type(self)({**self, **other}, self._wire_name)

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(self._as_sent(key), default)

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(self._as_sent(key), *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        return super().setdefault(self._as_sent(key), default)

    def copy(self) -> Self:
        return type(self)(self, self._wire_name)

    def _as_sent(self, key: Any) -> Any:
        if not isinstance(key, str) or super().__contains__(key):
            return key
        spelling = self._wire_name(key)
        return spelling if super().__contains__(spelling) else key


class Upgrade:
    """One payload on its way through `upgrade`."""

    def __init__(self, wire_name: WireName) -> None:
        self._wire_name = wire_name
        self._sent_keys: set[str] = set()

    def run(self, upgrade: Callable[[Any], Any], payload: bytes) -> bytes:
        fields = upgrade(self._wrap(parse_fields(payload)))
        if fields is None:
            raise ValueError("its upgrade returned None. End it with `return payload`")
        return self._write(fields)

    def _wrap(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._wrap(item) for item in value]
        if isinstance(value, dict):
            self._sent_keys.update(value)
            return Payload({key: self._wrap(item) for key, item in value.items()}, self._wire_name)
        return value

    def _write(self, value: Any) -> bytes:
        if isinstance(value, WrittenNumber):
            return value.text.encode()
        if isinstance(value, list | tuple):
            return b"[%b]" % b",".join(map(self._write, value))
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            fields = self._with_one_spelling(value).items()
            members = (to_json(key) + b":" + self._write(item) for key, item in fields)
            return b"{%b}" % b",".join(members)
        return to_json(value)

    def _with_one_spelling(self, fields: dict[str, Any]) -> dict[str, Any]:
        """If the upgrade set `total_cents` beside `totalCents`, the later of the two counts."""
        kept = dict(fields.items())
        order = list(kept)
        for key in kept.keys() - self._sent_keys:
            spelling = self._wire_name(key)
            if spelling != key and spelling in kept:
                del kept[min(key, spelling, key=order.index)]
        return kept
