"""Runs the `upgrade` of a message class on a received payload.

The hook gets a plain dict with the keys as they were sent. One that looks for `discount_pct` thus
misses `discountPct`, and the class would take its default. To notice that, the hook is tried again
on copies of the payload in which a doubtful key is left out, changed, or spelled the other way.
"""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from bridge.forking import cached_property
from bridge.messages import NamedMessage
from bridge.serializer.comparing import difference, fields_in
from bridge.serializer.numbers import parse_fields, write_json
from bridge.serializer.schemas import camel_case, getter_name

Fields = dict[str, Any]
Edit = Callable[[Fields], Fields]

# The keys of a large map would each cost a trial.
_MAX_TRIALS = 50
_CAPITAL = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_CAPITAL_OR_NUMBER = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[a-z])(?=\d)")


class Upgrade:
    """One payload on its way through `upgrade` and into its class."""

    def __init__(
        self,
        hook: Callable[[Any], Any],
        read: Callable[[bytes], NamedMessage],
        field_keys: Collection[str],
        payload: bytes,
    ) -> None:
        """`field_keys` are those that the class is known to read, at any depth."""
        self._hook = hook
        self._read = read
        self._field_keys = field_keys
        self._payload = payload

    def message(self) -> NamedMessage:
        fields = parse_fields(self._payload)
        sent_keys = _keys_in(fields)
        try:
            upgraded = self._hook(fields)
        except KeyError as error:
            for key in sent_keys:
                if error.args and error.args[0] in _spellings_of(key):
                    raise _missed(key, error.args[0]) from error
            raise
        if upgraded is None:
            raise ValueError("its upgrade returned None. End it with `return payload`")
        doubts = _respelled_in(upgraded, sent_keys) + self._asked_for(sent_keys, upgraded)
        for key, spelling in doubts[:_MAX_TRIALS]:
            if self._is_missed(key, spelling):
                raise _missed(key, spelling)
            if self._hides_new_value(key, spelling, upgraded):
                raise ValueError(
                    f"its upgrade sets '{spelling}' but leaves '{key}', which would be read "
                    f"instead. Set '{key}', or remove it"
                )
        return self._read(write_json(upgraded))

    def _asked_for(self, sent_keys: list[str], upgraded: Any) -> list[tuple[str, str]]:
        """The unknown keys with their other spellings, unless the hook heeds none of those."""
        unknown = {key: _spellings_of(key) for key in sent_keys if key not in self._field_keys}
        pairs = [(key, spelling) for key in unknown for spelling in unknown[key]]
        if not pairs:
            return []
        added = {spelling for _, spelling in pairs}.difference(sent_keys)
        try:
            with_both = self._hook(self._sent(partial(_with_spellings, unknown)))
            is_heeded = _edited(with_both, partial(_without, added)) != upgraded
        except Exception:  # The hook is users' code, and raises anything.
            is_heeded = True
        return pairs if is_heeded else []

    def _is_missed(self, key: str, spelling: str) -> bool:
        """Whether the key has no effect on the message, and would have one in that spelling."""
        for edit in (partial(_without, [key]), partial(_with_other_value, key)):
            if not self._are_alike(self._outcome(edit), self._as_sent):
                return False
        respelled = self._outcome(partial(_renamed, key, spelling))
        return respelled is not None and not self._are_alike(respelled, self._as_sent)

    def _hides_new_value(self, key: str, spelling: str, upgraded: Any) -> bool:
        """Whether the hook made a value from the key's, and the class reads the old one."""
        without_key = _edited(upgraded, partial(_without_twin, key, spelling))
        if key not in self._field_keys or without_key == upgraded:
            return False
        meant = self._fields_of(without_key)
        if meant is None or self._are_alike(meant, self._as_sent):
            return False
        # What the hook also sets without the key is a default, and gives way to what was sent.
        return not self._are_alike(meant, self._outcome(partial(_without, [key])))

    @cached_property
    def _as_sent(self) -> Fields | None:
        return self._outcome(dict)

    @cached_property
    def _generated(self) -> list[str]:
        """The fields that differ each time, such as a new id."""
        first, second = self._as_sent or {}, self._outcome(dict) or {}
        return [name for name in first if difference(first[name], second.get(name))]

    def _are_alike(self, one: Fields | None, other: Fields | None) -> bool:
        if one is None or other is None:
            return one is other
        return not difference(_without(self._generated, one), _without(self._generated, other))

    def _sent(self, edit: Edit) -> Any:
        return _edited(parse_fields(self._payload), edit)

    def _outcome(self, edit: Edit) -> Fields | None:
        """The fields of the message that an edited payload gives, or None if it gives none."""
        try:
            return self._fields_of(self._hook(self._sent(edit)))
        except Exception:
            return None

    def _fields_of(self, upgraded: Any) -> Fields | None:
        try:
            return fields_in(self._read(write_json(upgraded)))
        except Exception:
            return None


def _missed(key: str, spelling: str) -> ValueError:
    return ValueError(
        f"its upgrade looks for '{spelling}', and would miss the value that was sent as '{key}'. "
        f"An upgrade gets the keys as they were sent, so let it look for '{key}' too"
    )


def _respelled_in(upgraded: Any, sent_keys: list[str]) -> list[tuple[str, str]]:
    """The sent keys of which the hook wrote another spelling, each with that spelling."""
    sent = set(sent_keys)
    pairs = []
    for written in _keys_in(upgraded):
        if written not in sent:
            spellings = [*_spellings_of(written), getter_name(camel_case(written)) or written]
            pairs += [(key, written) for key in spellings if key in sent]
    return pairs


def _spellings_of(key: str) -> list[str]:
    spellings = [camel_case(key)]
    if not key.isupper():
        spellings += [_CAPITAL.sub("_", key).lower(), _CAPITAL_OR_NUMBER.sub("_", key).lower()]
    return [spelling for spelling in dict.fromkeys(spellings) if spelling != key]


def _keys_in(value: Any) -> list[str]:
    """Those at every depth, the outer ones first."""
    keys: dict[Any, Any] = {}
    pending = [value]
    for item in pending:
        if isinstance(item, dict):
            keys.update(item)
            pending += item.values()
        elif isinstance(item, list):
            pending += item
    return [key for key in keys if isinstance(key, str)]


def _edited(value: Any, edit: Edit) -> Any:
    """A copy in which every object has been edited."""
    if isinstance(value, list):
        return [_edited(item, edit) for item in value]
    if isinstance(value, dict):
        return {key: _edited(item, edit) for key, item in edit(value).items()}
    return value


def _without(keys: Collection[str], fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if key not in keys}


def _without_twin(key: str, spelling: str, fields: Fields) -> Fields:
    return _without([key], fields) if spelling in fields else fields


def _with_other_value(key: str, fields: Fields) -> Fields:
    if key not in fields:
        return fields
    return fields | {key: not fields[key] if isinstance(fields[key], bool) else "another value"}


def _with_spellings(spellings: dict[str, list[str]], fields: Fields) -> Fields:
    added = {other: fields[key] for key in fields for other in spellings.get(key, ())}
    return added | fields


def _renamed(key: str, spelling: str, fields: Fields) -> Fields:
    if spelling in fields:
        return fields
    return {spelling if name == key else name: value for name, value in fields.items()}
