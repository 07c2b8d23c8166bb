"""Runs the shop and billing, on MESSENGER_TRANSPORT_DSN or on SQLite, and then the catalogue."""

import json
import os
import queue
import sqlite3
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from bridge.publish import Reader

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
    consume = command(service, "consume", "--all")
    process = subprocess.Popen(consume, stderr=subprocess.PIPE, text=True)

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


def show_the_bridge() -> None:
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


def show_the_catalogue(folder: Path) -> None:
    os.environ["DATABASE_URL"] = f"sqlite:///{folder}/catalogue.db"
    os.environ["STORAGE_DSN"] = storage = f"sqlite:///{folder}/storage.db"

    def publish_and_read(title: str) -> None:
        print(f"\n{title}", flush=True)
        consume = command("catalogue", "consume", "--all", "--until-empty")
        subprocess.run(consume, stderr=subprocess.DEVNULL, check=True)
        with Reader(storage) as reader:
            for store, locale in (("DE", "de_DE"), ("AT", "en_US")):
                product = reader.get_by("product", "sku", "KET-1", store=store, locale=locale)
                label = reader.get("translation", "cart.add", locale=locale)["value"]
                print(f"  {store} {locale}  {product}  [{label}]")

    with closing(sqlite3.connect(folder / "catalogue.db")) as database:
        database.executescript((Path(__file__).parent / "catalogue/schema.sql").read_text())
        run("catalogue", "publish:setup")
        run("catalogue", "publish:trigger-events")
        print("\n$ messenger import", run("catalogue", "import"), sep="\n", end="")
        publish_and_read(
            "4. The imported products are published, and a storefront reads one by SKU"
        )
        database.executescript("""
            UPDATE product SET price = 34.5 WHERE sku = 'KET-1';
            UPDATE stock SET quantity = 0 WHERE store = 'AT';
            UPDATE translation SET value = 'Buy now' WHERE locale = 'en_US';
        """)
        publish_and_read("5. Plain SQL changes a price, a stock level and a translation")
    print("\n$ messenger sync:audit", run("catalogue", "sync:audit"), sep="\n", end="")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("MESSENGER_TRANSPORT_DSN", f"sqlite:///{folder}/broker.db")
        show_the_bridge()
        show_the_catalogue(Path(folder))
