"""Matches the names in a header with those of a table or schema."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

_GAPS = re.compile(r"[\s_-]+")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))


class Names:
    def __init__(self, known: Iterable[str]) -> None:
        self.known = list(known)
        self._by_spelling = {_squeezed(name): name for name in self.known}
        self.resolve = lru_cache(maxsize=4096)(self._resolve)

    def _resolve(self, given: str) -> str:
        """The known name, whatever its case and spaces. Any other comes out as `tax_set.de_DE`."""
        if given in self.known:
            return given
        name, dot, locale = _cleaned(given).partition(".")
        language, gap, region = locale.replace("-", "_").partition("_")
        tidy = f"{_GAPS.sub('_', name).lower()}{dot}{language.lower()}{gap}{region.upper()}"
        return self._by_spelling.get(_squeezed(given), tidy)


def _cleaned(name: str) -> str:
    return unicodedata.normalize("NFKC", name).translate(_INVISIBLE).strip()


def _squeezed(name: str) -> str:
    return _GAPS.sub("", _cleaned(name)).casefold()
