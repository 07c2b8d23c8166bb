"""Keys: `resource:store:locale:reference`, with absent parts left out."""

import re
from urllib.parse import quote

#: What a search engine takes as a document's id.
MAX_KEY_BYTES = 512

_SPECIAL = re.compile(r"[%:\s\x00-\x1f\x7f]")


def key_for(
    resource: str,
    reference: object,
    store: str | None = None,
    locale: str | None = None,
    mapping: str | None = None,
) -> str:
    """The reference keeps its case and is escaped, so that no two share a key."""
    scope = [_escape(part.lower()) for part in (store, locale) if part]
    return ":".join([resource, *scope, *([mapping] if mapping else []), _escape(str(reference))])


def _escape(text: str) -> str:
    return text if text.isalnum() else _SPECIAL.sub(lambda match: quote(match[0]), text)
