"""Which transports a message class is sent to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bridge.text import qualified_name


class Route(NamedTuple):
    senders: Sequence[str]
    #: A local handler keeps the message, and it is sent only if there is none.
    only_unhandled: bool = False


class Router:
    """A key is a class, a message name, a prefix of a name or of a class path and `.*`, or `*`.

    Exact matches add up. A wildcard applies only if there is none, and the longest one wins.
    """

    def __init__(self, routes: Mapping[type | str, Route]) -> None:
        self.routes = dict(routes)

    def routes_of(self, message_class: type) -> list[Route]:
        name = getattr(message_class, "message_name", "")
        # A module that is run as a script has a second copy of each class, under `__main__`.
        twins = [it for it in self.routes if isinstance(it, type) and _is_twin(it, message_class)]
        keys = dict.fromkeys((name, *message_class.__mro__, *twins))
        exact = [self.routes[key] for key in keys if key in self.routes]
        if exact:
            return exact
        spellings = (name, qualified_name(message_class))
        wildcards = [
            key
            for key in self.routes
            if isinstance(key, str)
            and key.endswith("*")
            and any(spelling.startswith(key[:-1]) for spelling in spellings)
        ]
        return [self.routes[max(wildcards, key=len)]] if wildcards else []

    def senders_of(self, message_class: type, *, is_handled: bool) -> list[str]:
        routes = self.routes_of(message_class)
        applying = [route for route in routes if not (route.only_unhandled and is_handled)]
        return list(dict.fromkeys(name for route in applying for name in route.senders))


def _is_twin(routed: type, message_class: type) -> bool:
    return message_class.__module__ == "__main__" and any(
        base.__module__ == "__main__" and base.__qualname__ == routed.__qualname__
        for base in message_class.__mro__
    )
