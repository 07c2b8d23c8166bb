"""Reads published documents. A storefront needs only this, and no messenger.yaml."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from bridge.publish.keys import key_for
from bridge.publish.targets import open_target


class Reader:
    def __init__(
        self,
        dsn: str,
        *,
        params: Mapping[str, Mapping[str, Any]] | None = None,
        root: str | os.PathLike[str] = ".",
    ) -> None:
        """`params` repeats, by resource, the `params` of those that name their search index."""
        self._target = open_target(dsn, Path(root).resolve())
        self._params = params or {}

    def get(
        self,
        resource: str,
        reference: object,
        *,
        store: str | None = None,
        locale: str | None = None,
    ) -> Any:
        """The document, or None."""
        return self.get_many(resource, [reference], store=store, locale=locale).get(reference)

    def get_many(
        self,
        resource: str,
        references: Iterable[Any],
        *,
        store: str | None = None,
        locale: str | None = None,
    ) -> dict[Any, Any]:
        """The documents that exist, by reference, in one round trip."""
        return self._read(resource, {it: key_for(resource, it, store, locale) for it in references})

    def get_by(
        self,
        resource: str,
        mapping: str,
        value: object,
        *,
        store: str | None = None,
        locale: str | None = None,
    ) -> Any:
        """The document that a mapping, such as one by SKU, points to. None if there is none."""
        found = self._read(resource, {value: key_for(resource, value, store, locale, mapping)})
        return self.get(resource, found[value]["id"], store=store, locale=locale) if found else None

    def close(self) -> None:
        self._target.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, resource: str, keys: dict[Any, str]) -> dict[Any, Any]:
        params = self._params.get(resource, {})
        texts = self._target.read(resource, params, list(keys.values())) if keys else []
        return {it: json.loads(text) for it, text in zip(keys, texts, strict=True) if text}
