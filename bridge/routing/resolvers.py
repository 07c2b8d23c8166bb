"""Resolvers give a message its routing key."""

from collections.abc import Callable, Iterable
from typing import Protocol

from bridge.messages import NamedMessage


class RoutingKeyResolver(Protocol):
    def resolve(self, message: NamedMessage) -> str: ...


class AppIdRoutingKeyResolver:
    """`<app id>.<message name>`, or just the name if the id is empty."""

    def __init__(self, app_id: str) -> None:
        self._prefix = _as_prefix(app_id)

    def resolve(self, message: NamedMessage) -> str:
        return self._prefix + message.message_name


class LocaleRoutingKeyResolver:
    """`<locale>.<message name>`. Give a function where the locale differs between requests."""

    def __init__(self, locale: str | Callable[[], str]) -> None:
        self._locale = locale

    def resolve(self, message: NamedMessage) -> str:
        locale = self._locale() if callable(self._locale) else self._locale
        return _as_prefix(locale) + message.message_name


class ChainRoutingKeyResolver:
    """Each resolver's key takes the place of the name in the key before it.

    So a locale resolver followed by an app-id resolver gives `<locale>.<app id>.<message name>`.
    """

    def __init__(self, resolvers: Iterable[RoutingKeyResolver]) -> None:
        self._resolvers = list(resolvers)

    def resolve(self, message: NamedMessage) -> str:
        key = message.message_name
        for resolver in reversed(self._resolvers):
            before, name, after = resolver.resolve(message).rpartition(message.message_name)
            key = f"{before}{key}{after}" if name else f"{after}.{key}"
        return key


def _as_prefix(word: str) -> str:
    return f"{str(word).removesuffix('.')}." if word else ""
