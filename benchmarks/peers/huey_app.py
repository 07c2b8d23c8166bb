import time

from huey import SqliteHuey

from benchmarks.workload import COUNT, DSN, QUEUE, adapter, orders, stopwatch

huey = SqliteHuey(QUEUE, filename=f"{DSN.removeprefix('sqlite:///')}.{QUEUE}", fsync=True)


@huey.task()
def handle(body):
    stopwatch.note(adapter.validate_json(body))


if __name__ == "__main__":
    # Huey knows a task by its module's name.
    from benchmarks.peers import huey_app

    started = time.perf_counter()
    for order in orders(COUNT):
        huey_app.handle(adapter.dump_json(order))
    print(time.perf_counter() - started)
