"""Tells a binding that was pruned on purpose from one that was lost.

A deploy may prune while the workers of the last one still run. They must not restore what it took.
"""

import json
import time
from collections.abc import Collection

from bridge.routing.topics import Binding
from bridge.transports.base import Packet, Transport


class PruneNotes:
    """Each prune leaves a message with its time and the keys in `<queue>.pruned`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._started_at = time.time()
        self._pruned: set[Binding] = set()

    def write(self, bindings: Collection[Binding]) -> None:
        notes = []
        for queue in {queue for queue, _ in bindings}:
            keys = [key for owner, key in bindings if owner == queue]
            body = json.dumps({"at": time.time(), "keys": keys}).encode()
            notes.append(Packet(body, {}, queue=_notes_of(queue)))
        self._transport.send(notes)

    def not_pruned(self, missing: Collection[Binding]) -> set[Binding]:
        """Those that no prune has removed since this process loaded its configuration."""
        lost = set(missing) - self._pruned
        for queue in {queue for queue, _ in lost}:
            if self._transport.count(_notes_of(queue)).in_progress:
                return set()  # Another worker holds the notes to read them, as on beanstalkd.
            with self._transport.browse(_notes_of(queue)) as listing:
                for note in (json.loads(message.body) for message in listing.messages):
                    if note["at"] >= self._started_at:
                        self._pruned.update((queue, key) for key in note["keys"])
        return lost - self._pruned


def _notes_of(queue: str) -> str:
    return f"{queue}.pruned"
