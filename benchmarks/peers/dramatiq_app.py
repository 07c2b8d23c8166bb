import time

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from benchmarks.workload import COUNT, DSN, QUEUE, adapter, orders, stopwatch

broker = RabbitmqBroker(url=DSN)
dramatiq.set_broker(broker)


@dramatiq.actor(queue_name=QUEUE)
def handle(fields):
    stopwatch.note(adapter.validate_python(fields))


if __name__ == "__main__":
    started = time.perf_counter()
    for order in orders(COUNT):
        handle.send(adapter.dump_python(order, mode="json"))
    broker.close()
    print(time.perf_counter() - started)
