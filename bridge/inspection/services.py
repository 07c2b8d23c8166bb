"""Loads several services at once. Each gets a process, since two may use one module name."""

import logging
import multiprocessing
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bridge.config.document import Document
from bridge.inspection.contract import Contract, Inlet, Outlet, Reading, Sample
from bridge.inspection.lint import Finding, findings_for
from bridge.messenger import Messenger


@dataclass(eq=False)
class Service:
    name: str
    outlets: list[Outlet]
    inlets: list[Inlet]
    #: What is wrong with it alone.
    findings: list[Finding]
    _path: Path
    _process: ProcessPoolExecutor

    def read(self, inlet: Inlet, outlet: Outlet) -> Reading:
        return self._process.submit(_read, self._path, inlet.transport, outlet.samples).result()


@contextmanager
def loading(paths: Sequence[Path]) -> Iterator[list[Service]]:
    paths = list({path.resolve(): path for path in paths}.values())
    with ExitStack() as stack:
        fresh = multiprocessing.get_context("spawn")
        processes = [stack.enter_context(ProcessPoolExecutor(1, fresh)) for _ in paths]
        pending = [it.submit(_describe, path) for it, path in zip(processes, paths, strict=True)]
        described = [it.result() for it in pending]
        uses = Counter(it[0] for it in described)
        yield [
            Service(it[0] if uses[it[0]] == 1 else str(path), *it[1:], path, process)
            for it, path, process in zip(described, paths, processes, strict=True)
        ]


@cache
def open_offline(path: Path) -> Messenger:
    document = Document.from_file(path)
    document.do_without_brokers()
    return Messenger(document)


def _describe(path: Path) -> tuple[str, list[Outlet], list[Inlet], list[Finding]]:
    sys.stdout = sys.stderr  # What a module prints as it is imported must not spoil our output.
    logging.getLogger("bridge").setLevel(logging.ERROR)
    messenger = open_offline(path)
    contract, root = Contract(messenger), messenger.settings.root
    name = root.name if path.stem == "messenger" else path.stem
    return name, contract.outlets(), contract.inlets(), list(findings_for(messenger))


def _read(path: Path, transport: str, samples: list[Sample]) -> Reading:
    return Contract(open_offline(path)).read(transport, samples)
