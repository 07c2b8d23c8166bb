"""AMQP's rules for matching a routing key, for the brokers that lack them."""

from collections import defaultdict
from functools import lru_cache

#: A queue, and one of its binding keys.
Binding = tuple[str, str]


class _Node:
    """A place in the tree of binding keys, which branches at each word."""

    def __init__(self) -> None:
        self.children: defaultdict[str, _Node] = defaultdict(_Node)
        self.queues: set[str] = set()
        self.is_hash = False


class Bindings:
    """In a topic exchange, `*` stands for one word and `#` for any number, none included."""

    def __init__(self, exchange_type: str, pairs: frozenset[Binding]) -> None:
        self.pairs = pairs
        self._exchange_type = exchange_type
        self._root = _Node()
        for queue, key in pairs:
            node = self._root
            for word in _words(key):
                node = node.children[word]
                node.is_hash = word == "#"
            node.queues.add(queue)
        self.queues_for = lru_cache(maxsize=4096)(self._queues_for)

    def _queues_for(self, routing_key: str) -> frozenset[str]:
        if self._exchange_type != "topic":
            fanout = self._exchange_type == "fanout"
            return frozenset(queue for queue, key in self.pairs if fanout or key == routing_key)
        # All paths advance together, so no run of `#` can make this slow.
        places = _past_hashes({self._root})
        for word in _words(routing_key):
            following = {node for node in places if node.is_hash}
            for node in places:
                following.update(node.children[w] for w in (word, "*") if w in node.children)
            places = _past_hashes(following)
        return frozenset(queue for node in places for queue in node.queues)


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


def _past_hashes(places: set[_Node]) -> set[_Node]:
    """Add the places reached by letting `#` match nothing."""
    for node in list(places):
        while "#" in node.children:
            node = node.children["#"]
            places.add(node)
    return places
