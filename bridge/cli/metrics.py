"""The option `--metrics` of `consume` and `run`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

from bridge.cli.session import Session
from bridge.errors import ConfigError
from bridge.extras import needing_extras

MetricsAddress = Annotated[
    str | None, Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics, on loopback if bare.")
]


@contextmanager
def counting_in_worker(session: Session, address: str | None, slot: str | None) -> Iterator[None]:
    """A worker serves its own metrics, or under `run` writes them to its slot."""
    if not (address or slot):
        yield
        return
    with needing_extras("--metrics"):
        from bridge.contrib.prometheus import WorkerMetrics, serving, write_to_slot
    if slot:
        write_to_slot(slot)
    session.messenger.listen(WorkerMetrics())
    with serving(session.messenger, *_parse(address), None) if address else nullcontext():
        yield


@contextmanager
def serving_for_workers(session: Session, address: str | None) -> Iterator[None]:
    if not address:
        yield
        return
    with needing_extras("--metrics"):
        from bridge.contrib.prometheus import serving
    with (
        TemporaryDirectory(prefix="messenger-metrics-") as folder,
        serving(session.messenger, *_parse(address), Path(folder)),
    ):
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        yield


def _parse(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or not 0 < int(port) < 65536:
        raise ConfigError(f"--metrics cannot be '{address}'. Give 9464, or 0.0.0.0:9464.")
    return host.strip("[]") or "127.0.0.1", int(port)
