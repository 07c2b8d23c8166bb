"""Runs the shop and billing as separate processes: on MESSENGER_TRANSPORT_DSN, or on SQLite."""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

Lines = queue.SimpleQueue[str]


def command(service: str, *arguments: str) -> list[str]:
    config = Path(__file__).parent / service / "messenger.yaml"
    return [sys.executable, "-m", "bridge", "-c", str(config), *arguments]


def run(service: str, *arguments: str) -> str:
    """Run a `messenger` command for one service, and return what it printed."""
    finished = subprocess.run(command(service, *arguments), stdout=subprocess.PIPE, text=True)
    if finished.returncode:
        sys.exit(finished.returncode)
    return finished.stdout


@contextmanager
def worker(service: str, lines: Lines) -> Iterator[None]:
    process = subprocess.Popen(
        command(service, "consume", "incoming"), stderr=subprocess.PIPE, text=True
    )

    def relay() -> None:
        for line in process.stderr or ():
            print(f"  {service:<7} | {line}", end="", flush=True)
            lines.put(line)

    reader = threading.Thread(target=relay)
    reader.start()
    try:
        wait_for("Consuming", lines)
        yield
    finally:
        process.terminate()
        process.wait()
        reader.join()


def wait_for(text: str, lines: Lines) -> None:
    try:
        while text not in lines.get(timeout=60):
            pass
    except queue.Empty:
        sys.exit(f"No worker logged '{text}'.")


def place_order(title: str, order_id: int, currency: str) -> None:
    print(f"\n{title}", flush=True)
    fields = {"orderId": order_id, "total": "49.90", "currency": currency}
    run("shop", "dispatch", "shop.order.placed", json.dumps(fields))


def main() -> None:
    lines = Lines()
    for service in ("shop", "billing"):
        run(service, "setup-transports")
    print("Two services, each with a worker of its own", flush=True)
    with worker("shop", lines), worker("billing", lines):
        place_order("1. An order, and its invoice", 1, "PLN")
        wait_for("receipt of order 1", lines)
        place_order("2. A handler fails once, and is retried", 2, "EUR")
        wait_for("receipt of order 2", lines)
        place_order("3. A message that cannot succeed is parked", 3, "XYZ")
        wait_for("Parking", lines)
        print("\nSIGTERM stops both workers", flush=True)
    print("\n$ messenger failed:show", run("billing", "failed:show"), sep="\n", end="")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("MESSENGER_TRANSPORT_DSN", f"sqlite:///{folder}/broker.db")
        main()
