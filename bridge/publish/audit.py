"""Compares source, mirror and target a page at a time, and mends what differs if asked to."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from sqlalchemy import Connection

from bridge.publish.mirror import Row
from bridge.publish.pipeline import CHUNK, Pipeline, PublishFailed
from bridge.publish.synchronizer import Synchronizer
from bridge.publish.targets.base import Target


class Drift(NamedTuple):
    subject: str
    problem: str
    is_repaired: bool


class Audit:
    def __init__(
        self,
        pipeline: Pipeline,
        target: Target | None,
        synchronizer: Synchronizer,
        *,
        repair: bool,
        advance: Callable[[int], None],
    ) -> None:
        self._pipeline = pipeline
        self._database = pipeline.database
        self._target = target
        self._synchronizer = synchronizer
        self._repair = repair
        self._advance = advance

    def run(self) -> Iterator[Drift]:
        pipeline, params = self._pipeline, self._pipeline.config.params
        for ids in pipeline.source_pages():
            yield from self._source_against_mirror(list(map(str, ids)))
            self._advance(len(ids))
        for rows in self._mirror_pages():
            owners = sorted({row.owner for row in rows if row.data is not None})
            existing = self._database.read(partial(pipeline.source.existing, owners))
            yield from self._source_against_mirror([it for it in owners if it not in existing])
        if self._target:
            for rows in self._mirror_pages():
                yield from self._mirror_against_target(self._target, rows)
                self._advance(len(rows))
            for keys in self._target.keys(pipeline.name, params):
                yield from self._orphans(keys)

    def _mirror_pages(self) -> Iterator[list[Row]]:
        after, page_after = "", self._pipeline.mirror.page_after
        while rows := self._database.read(partial(page_after, key=after, limit=CHUNK)):
            yield rows
            after = rows[-1].key

    def _source_against_mirror(self, owners: Sequence[str]) -> Iterator[Drift]:
        if not owners:
            return
        try:
            changes = self._database.read(partial(self._pipeline.compare, set(owners), lock=False))
        except PublishFailed as error:
            if len(owners) == 1:
                yield Drift(f"{self._pipeline.name} {owners[0]}", str(error), False)
            else:
                yield from self._source_against_mirror(owners[: len(owners) // 2])
                yield from self._source_against_mirror(owners[len(owners) // 2 :])
            return
        found = [(row.key, row.owner, "the mirror lacks it") for row in changes.added]
        for row in changes.changed:
            gone = "the source no longer has it"
            found.append((row.key, row.owner, "the mirror is stale" if row.data else gone))
        for owner, (key, holder) in changes.conflicts.items():
            found.append((key, owner, f"{owner} wants it, and {holder} has it"))
        drifting = sorted({owner for _, owner, _ in found})
        failed = self._pipeline.try_publish(drifting) if self._repair and drifting else drifting
        yield from (Drift(key, problem, owner not in failed) for key, owner, problem in found)

    def _mirror_against_target(self, target: Target, rows: list[Row]) -> Iterator[Drift]:
        keys = [row.key for row in rows]
        held = target.read(self._pipeline.name, self._pipeline.config.params, keys)
        problems = {
            row.key: "the target lacks it" if data is None else "the target is stale"
            for row, data in zip(rows, held, strict=True)
            if data != row.data and _parsed(data) != _parsed(row.data)
        }
        yield from self._settle(problems)

    def _orphans(self, keys: list[str]) -> Iterator[Drift]:
        def unknown(connection: Connection) -> list[str]:
            known = self._pipeline.mirror.with_keys(connection, keys)
            orphans = [key for key in dict.fromkeys(keys) if key not in known]
            if self._repair:
                self._pipeline.mirror.add(connection, [Row(key, "", 1, None) for key in orphans])
            return orphans

        run = self._database.write if self._repair else self._database.read
        yield from self._settle(dict.fromkeys(run(unknown), "only the target has it"))

    def _settle(self, problems: dict[str, str]) -> Iterator[Drift]:
        failed = self._write(list(problems)) if self._repair and problems else problems
        yield from (Drift(key, problem, key not in failed) for key, problem in problems.items())

    def _write(self, keys: list[str]) -> dict[str, str]:
        """Straight to the target, so that a repair needs no worker."""

        def current(connection: Connection) -> tuple[int, list[Row]]:
            epoch = self._pipeline.state.epoch(connection)
            return epoch, list(self._pipeline.mirror.with_keys(connection, keys).values())

        rejected: dict[str, str] = {}
        written_in = None
        # A write that finds the target ahead starts a new epoch, and is then made again.
        while (snapshot := self._database.write(current))[0] != written_in:
            written_in = snapshot[0]
            for message in self._pipeline.sync_messages(*snapshot):
                rejected |= self._synchronizer.apply(message)
        return rejected


def _parsed(data: str | None) -> object:
    try:
        return data and json.loads(data)
    except ValueError:
        return data
