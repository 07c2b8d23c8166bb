"""AMQP cannot list bindings, so those that we make are noted in a queue of their own."""

import hashlib
import json
from collections.abc import Callable
from contextlib import closing, suppress

from bridge.transports.amqp.link import Link, Publication
from bridge.transports.amqp.messages import Outbound
from bridge.transports.amqp.queues import Arguments, declare_exchange, has_exchange

_TOKENS = "Tokens"
_RESTORING_SECONDS = 0.3
_REWRITE_SECONDS = 3


class Ledger:
    """The note has a line for each binding, and lists the tokens of the configurations so far.

    A token is an exchange that stands for one set of bindings. A worker restores its bindings only
    while its token exists, so a worker of an earlier deploy does not undo a prune.
    """

    def __init__(self, queue: str, keys: list[str], arguments: Arguments) -> None:
        self.name = f"{queue}.bindings"
        self._key_of = {json.dumps([key, arguments], sort_keys=True): key for key in keys}
        self._wanted = set(self._key_of)
        self._has_recorded = False
        digest = hashlib.sha256("\n".join(sorted(self._wanted)).encode()).hexdigest()
        self._token = f"{self.name}.{digest[:8]}"

    def record(self, link: Link, *, insists: bool) -> list[str]:
        """Returns the keys to bind. Unless it insists, it leaves out what was pruned meanwhile."""
        note = _Note(link, self.name)
        # A ledger without tokens is a new one, on a broker that has lost everything.
        if self._has_recorded and not insists and note.tokens and self.is_superseded(link):
            note.put_back(note.lines, note.tokens)
            return [self._key_of[line] for line in self._wanted & note.lines]
        declare_exchange(link, self._token, "fanout")
        note.put_back(note.lines | self._wanted, note.tokens | {self._token})
        self._has_recorded = True
        return [*self._key_of.values()]

    def is_superseded(self, link: Link) -> bool:
        return not has_exchange(link, self._token)

    def prune(self, link: Link, unbind: Callable[[str, Arguments], None]) -> list[str]:
        """Remove the noted bindings that are no longer wanted, and return their keys."""
        note = _Note(link, self.name)
        if superseded := note.tokens - {self._token}:
            for token in superseded:
                link.admin.exchange_delete(token)
            # A worker may have seen its token a moment ago, and still be binding.
            link.pause(_RESTORING_SECONDS)
        removed = []
        for key, arguments in map(json.loads, sorted(note.lines - self._wanted)):
            unbind(key, arguments)
            removed.append(key or json.dumps(arguments))
        note.put_back(self._wanted, {self._token})
        return removed


class _Note:
    """What the ledger holds, taken out of it. Processes that start together each leave a part."""

    def __init__(self, link: Link, ledger: str) -> None:
        self._link = link
        self._ledger = ledger
        self._parts = []
        while found := link.fetch(ledger, 1):
            self._parts += found
        self.lines: set[str] = set()
        self.tokens: set[str] = set()
        for part in self._parts:
            self.lines.update((part.message.body or b"").decode().splitlines())
            self.tokens.update(part.headers.get(_TOKENS, ()))

    def put_back(self, lines: set[str], tokens: set[str]) -> None:
        tags = [part.tag for part in self._parts]
        is_current = len(tags) == 1 and (lines, tokens) == (self.lines, self.tokens)
        # Each reading counts towards a quorum queue's delivery limit, which a new note starts anew.
        if (is_current and not self._parts[0].delivery_count) or not self._write(lines, tokens):
            self._link.requeue(tags)
        else:
            self._link.ack(tags)

    def _write(self, lines: set[str], tokens: set[str]) -> bool:
        """On another connection: under a memory alarm, publishing would block a worker's own."""
        body = "\n".join(sorted(lines)).encode()
        note = Outbound(body, application_headers={_TOKENS: sorted(tokens)}, delivery_mode=2)
        self._link.allow(2 * _REWRITE_SECONDS)
        with closing(self._link.open_another(_REWRITE_SECONDS)) as writer, suppress(TimeoutError):
            return not any(writer.publish_all([Publication("", self._ledger, note)]))
        return False
