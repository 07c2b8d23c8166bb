"""Looks for every confirmed number: in the handlers' journal, or among the messages kept."""

import json
import time
from contextlib import suppress

from bridge import TransportError
from chaos.app import read


class Accounts:
    """`quiet_seconds` without progress end a search for what is missing."""

    def __init__(self, stage, messenger, quiet_seconds):
        self._stage = stage
        self._failures = messenger.failures
        self._quiet_seconds = quiet_seconds
        # These add up over the searches, as deleting a table takes the messages kept in it along.
        self.parked = set()
        self.unrouted = set()

    def find_missing(self):
        missing, progress_at = set(read(self._stage.folder / "confirmed")), time.monotonic()
        while missing and time.monotonic() < progress_at + self._quiet_seconds:
            time.sleep(0.5)
            self._stage.require_alive()
            with suppress(TransportError):
                self._list_kept()
            found = {*read(self._stage.folder / "handled"), *self.parked, *self.unrouted}
            if missing & found:
                missing, progress_at = missing - found, time.monotonic()
        return missing

    def _list_kept(self):
        for message in self._failures.find(self._failures.select(transport="work")):
            kept = self.parked if message.delivery.queue == "numbers.error" else self.unrouted
            kept.add(json.loads(message.delivery.body)["number"])
