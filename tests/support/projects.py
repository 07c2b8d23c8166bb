"""Projects on disk, and commands run in them as a user would."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

import urllib3

from bridge.testing.rig import wait_until

ROOT = Path(__file__).parent.parent.parent


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))
    return folder


def environment(**variables):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    return inherited | {"PATH": path, **variables}


def run(folder, *command, status=0, **variables):
    """What it printed, to either stream."""
    finished = subprocess.run(
        [str(part) for part in command],
        cwd=folder,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=150,
    )
    assert finished.returncode == status, finished.stdout
    return finished.stdout


@contextmanager
def started(folder, *command, **variables):
    """Yields the process, and a function that reads its output so far."""
    log = folder / f"{os.urandom(4).hex()}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [str(part) for part in command],
            cwd=folder,
            env=environment(PYTHONUNBUFFERED="1", **variables),
            stdout=output,
            stderr=output,
        )
    try:
        yield process, log.read_text
    finally:
        process.terminate()
        process.wait(60)
        print(log.read_text()[-5000:])


def http(method, url, **options):
    """Waits for the server to listen."""

    def attempt():
        try:
            return urllib3.request(method, url, retries=False, timeout=60, **options)
        except urllib3.exceptions.NewConnectionError:
            return None

    return wait_until(attempt)
