"""Applies sync messages to targets, and notices when a target or the mirror has gone back."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from bridge.envelope import Envelope
from bridge.errors import UnrecoverableError
from bridge.headers import OUTBOX_TARGET
from bridge.publish.events import Entry, Sync
from bridge.publish.pipeline import Pipeline, outlasting_outages
from bridge.publish.targets.base import Target
from bridge.routing.sender import Sender
from bridge.stamps import ReceivedStamp
from bridge.text import suggest

logger = logging.getLogger(__name__)


class Synchronizer:
    """`pipelines` is empty in an application that has no access to the database."""

    def __init__(
        self,
        targets: Mapping[str, Target],
        pipelines: Mapping[str, Pipeline],
        senders: Mapping[str, Sender],
    ) -> None:
        self._targets = targets
        self._pipelines = pipelines
        self._senders = senders

    def handle(self, message: Sync, envelope: Envelope) -> None:
        with outlasting_outages():
            rejected = self.apply(message)
            received = envelope.last(ReceivedStamp)
            if rejected and (len(message.entries) == 1 or received is None):
                key, reason = next(iter(rejected.items()))
                raise UnrecoverableError(f"'{message.target}' rejects {key}: {reason}")
            if rejected and received:
                # Each comes back alone, to be parked with its own reason.
                entries = [entry for entry in message.entries if entry.key in rejected]
                self._requeue([replace(message, entries=[entry]) for entry in entries], received)

    def apply(self, message: Sync) -> dict[str, str]:
        """Returns the keys that the target rejected, with its reasons."""
        if message.target not in self._targets:
            raise UnrecoverableError(
                f"No target '{message.target}' has a DSN here. "
                + suggest(message.target, self._targets)
            )
        superseded, rejected = self._targets[message.target].write(message)
        if superseded and (pipeline := self._pipelines.get(message.resource)):
            pipeline.database.write(partial(self._check_epoch, pipeline, message.epoch, superseded))
        return rejected

    def refill_if_emptied(self, resource: str) -> None:
        """A target holds a random token, which a flush takes with it."""
        pipeline = self._pipelines[resource]
        if target := self._targets.get(pipeline.config.target):
            token = target.token(resource, pipeline.config.params)
            if pipeline.database.read(partial(pipeline.state.token, resource=resource)) != token:
                pipeline.database.write(partial(_refill, pipeline, token))

    def start_new_epoch(self, connection: Connection, above: int) -> None:
        pipelines = list(self._pipelines.values())
        if pipelines[0].state.raise_epoch(connection, above):
            for pipeline in pipelines:
                pipeline.queue_resync(connection)

    def _check_epoch(
        self, pipeline: Pipeline, epoch: int, superseded: Sequence[Entry], connection: Connection
    ) -> None:
        """A target can be ahead of a message, but ahead of the mirror only if that is a backup."""
        rows = pipeline.mirror.with_keys(connection, [entry.key for entry in superseded])
        if any(it.key in rows and rows[it.key].version == it.version for it in superseded):
            logger.info("'%s' is ahead of the mirror in epoch %d.", pipeline.config.target, epoch)
            self.start_new_epoch(connection, above=epoch)

    def _requeue(self, messages: Sequence[Sync], received: ReceivedStamp) -> None:
        sender = self._senders[received.transport_name]
        packets = list(map(sender.pack_new, messages))
        for packet in packets:
            packet.headers.pop(OUTBOX_TARGET, None)
            packet.queue = received.queue
        sender.deliver(packets)


def _refill(pipeline: Pipeline, token: str, connection: Connection) -> None:
    if pipeline.state.swap_token(connection, pipeline.name, token):
        logger.info("'%s' is new or emptied. Sending it %s.", pipeline.config.target, pipeline.name)
        pipeline.queue_resync(connection)
