"""Loads several services at once. Each gets a process, since two may use one module name."""

import logging
import multiprocessing
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bridge.inspection.contract import Contract, Inlet, Outlet, Reading, Sample
from bridge.inspection.findings import Finding
from bridge.inspection.lint import findings_for
from bridge.messenger import Messenger

Opener = Callable[[], Messenger]


@dataclass(eq=False)
class Service:
    name: str
    outlets: list[Outlet]
    inlets: list[Inlet]
    #: What is wrong with it alone.
    findings: list[Finding]
    _open: Opener
    _process: ProcessPoolExecutor

    def read(self, inlet: Inlet, outlet: Outlet) -> Reading:
        return self._process.submit(_read, self._open, inlet.transport, outlet.samples).result()


@contextmanager
def loading(
    paths: Sequence[Path], open_cached: Callable[[Path], Messenger]
) -> Iterator[list[Service]]:
    paths = list({path.resolve(): path for path in paths}.values())
    with ExitStack() as stack:
        fresh = multiprocessing.get_context("spawn")
        processes = [stack.enter_context(ProcessPoolExecutor(1, fresh)) for _ in paths]
        members = list(zip(paths, processes, strict=True))
        pending = [it.submit(_describe, partial(open_cached, path), path) for path, it in members]
        described = [it.result() for it in pending]
        uses = Counter(it[0] for it in described)
        services = [
            Service(
                it[0] if uses[it[0]] == 1 else str(path),
                *it[1:],
                partial(open_cached, path),
                process,
            )
            for it, (path, process) in zip(described, members, strict=True)
        ]
        _leave_plain_queues_to_their_consumers(services)
        yield services


def _leave_plain_queues_to_their_consumers(services: Sequence[Service]) -> None:
    """A sender declares a plain queue just as its consumer does."""
    inlets = [inlet for service in services for inlet in service.inlets]
    consumed = {(it.place, it.queue) for it in inlets if not it.is_only_sent_to}
    for service in services:
        service.inlets = [
            it
            for it in service.inlets
            if not (it.is_only_sent_to and (it.has_php_peer or (it.place, it.queue) in consumed))
        ]


def _describe(open_it: Opener, path: Path) -> tuple[str, list[Outlet], list[Inlet], list[Finding]]:
    sys.stdout = sys.stderr  # What a module prints as it is imported must not spoil our output.
    logging.getLogger("bridge").setLevel(logging.ERROR)
    messenger = open_it()
    contract, root = Contract(messenger), messenger.settings.root
    name = root.name if path.stem == "messenger" else path.stem
    return name, contract.outlets(), contract.inlets(), list(findings_for(messenger))


def _read(open_it: Opener, transport: str, samples: list[Sample]) -> Reading:
    return Contract(open_it()).read(transport, samples)
