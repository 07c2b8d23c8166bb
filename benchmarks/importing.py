"""Cases for the importer, which runs as `messenger import` on a table's default schema."""

import csv
import json
import time
from contextlib import contextmanager

from benchmarks.run import peak_memory
from bridge import Messenger

COLUMNS = ("sku", "name", "price", "quantity", "is_active", "released_on")


@contextmanager
def products(run, count, transport=None):
    """A file, an empty table, and the database. All rows must be there at the end."""
    path = run.config.with_suffix(".csv")
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        writer.writerows(
            (f"SKU-{n:08}", f"Product {n}, large", f"{n % 500}.95", n % 90, n % 2, "2026-03-04")
            for n in range(count)
        )
    importer = {"source": str(path), "writer": {"table": run.queue, "key": "sku"}}
    importers = {run.queue: importer | {"transport": transport}}
    run.config.write_text(
        json.dumps({"messenger": {"connections": {"default": run.dsn}, "importers": importers}})
    )
    with Messenger.from_yaml(run.config) as messenger:
        database = messenger.importers[run.queue].database
        columns = (
            "sku VARCHAR(40) PRIMARY KEY, name TEXT, price NUMERIC(10, 2), quantity INTEGER, "
            "is_active BOOLEAN, released_on DATE"
        )
        database.write(lambda it: it.exec_driver_sql(f"CREATE TABLE {run.queue} ({columns})"))
        yield path, database
        query = f"SELECT count(*) FROM {run.queue}"
        if (stored := database.read(lambda it: it.exec_driver_sql(query).scalar())) != count:
            raise RuntimeError(f"{stored} of {count} rows were stored")
    path.unlink()


def executemany(run, count=500_000):
    """csv.reader into the driver's executemany, in one transaction."""
    with products(run, count) as (path, database), path.open(newline="") as file:
        marks = ", ".join([database.dialect.placeholder] * len(COLUMNS))
        upsert = database.dialect.upsert(COLUMNS[:1], COLUMNS[1:])
        statement = f"INSERT INTO {run.queue} VALUES ({marks}) {upsert}"
        started, rows = time.perf_counter(), csv.reader(file)
        next(rows)
        database.write(lambda it: it.connection.cursor().executemany(statement, rows))
        return count / (time.perf_counter() - started)


def command(run, count=500_000, transport=None, *, measure_memory=False):
    """The whole command, with its start-up."""
    with products(run, count, transport):
        started = time.perf_counter()
        with run.command("import") as process:
            peak = peak_memory(process) if measure_memory else process.wait()
        seconds = time.perf_counter() - started
    return peak if measure_memory else count / seconds
