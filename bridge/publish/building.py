"""From a publisher's documents to every key that their ids should have."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

from pydantic_core import to_json

from bridge.publish.keys import MAX_KEY_BYTES, key_for
from bridge.publish.publisher import Document
from bridge.publish.settings import ResourceConfig, Scope
from bridge.text import shorten


class Wanted(NamedTuple):
    key: str
    #: The id, as text.
    owner: str
    data: str
    structured_data: str | None = None


class KeyBuilder:
    def __init__(self, resource: str, config: ResourceConfig, max_bytes: int) -> None:
        self._resource = resource
        self._config = config
        self._max_bytes = max_bytes

    def build(self, ids: Sequence[str], documents: Iterable[Document]) -> list[Wanted]:
        requested = set(ids)
        wanted: list[Wanted] = []
        for document in documents:
            owner = str(document.id)
            if owner not in requested and isinstance(document.id, UUID):
                # SQLAlchemy stores a UUID without dashes where the database has no such type.
                owner = document.id.hex
            if owner not in requested:
                raise ValueError(f"A document has the id {document.id!r}, which was not asked for.")
            wanted += self._keys_of(owner, document)
        if len({(it.key, it.owner) for it in wanted}) < len(wanted):
            # Two documents of one id may well give the same look-up, but not different data.
            wanted = list(dict.fromkeys(wanted))
            pairs = [(it.key, it.owner) for it in wanted]
            if twice := next((pair[0] for pair in pairs if pairs.count(pair) > 1), None):
                raise ValueError(f"Two documents have the key {twice}. Set their store or locale.")
        return wanted

    def _keys_of(self, owner: str, document: Document) -> Iterator[Wanted]:
        config, structured = self._config, document.structured_data
        store = document.store or _scope_of("store", config.store, document)
        locale = document.locale or _scope_of("locale", config.locale, document)
        reference = document.id
        if config.key_suffix_column:
            reference = _field(document, config.key_suffix_column)
            if reference is None:
                raise ValueError(
                    f"'{config.key_suffix_column}' of {owner} is null, so it has no key."
                )
        data = _as_json(document.data)
        if 2 * len(data) > self._max_bytes:
            raise ValueError(f"The document of {owner} passes half of max_message_bytes.")
        key = self._key(reference, store, locale)
        yield Wanted(key, owner, data, None if structured is None else _as_json(structured))
        for name, field in config.mappings.items():
            if (value := _field(document, field)) is not None:
                yield Wanted(
                    self._key(value, store, locale, name), owner, _as_json({"id": reference})
                )

    def _key(self, reference: Any, store: Any, locale: Any, mapping: str | None = None) -> str:
        key = key_for(self._resource, reference, store, locale, mapping)
        if len(key.encode()) > MAX_KEY_BYTES:
            raise ValueError(f"The key {shorten(key, 80)} is longer than {MAX_KEY_BYTES} bytes.")
        return key


def _scope_of(name: str, scope: Scope, document: Document) -> str | None:
    if not scope.required:
        return None
    value = scope.value or _field(document, scope.column or name)
    if not value:
        raise ValueError(f"The document of {document.id} has no {name}, and needs one.")
    return str(value)


def _field(document: Document, name: str) -> Any:
    for holder in (document.data, document.structured_data):
        if isinstance(holder, Mapping):
            if name in holder:
                return holder[name]
        elif hasattr(holder, name):
            return getattr(holder, name)
    raise ValueError(f"The document of {document.id} has no '{name}'.")


def _as_json(value: Any) -> str:
    return to_json(value, bytes_mode="base64", inf_nan_mode="null", fallback=_as_dict).decode()


def _as_dict(value: Any) -> dict[Any, Any]:
    """For SQLAlchemy's row mappings, which are the natural thing to publish."""
    if not isinstance(value, Mapping):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}.")
    return dict(value)
