"""The fastest peer on RabbitMQ, doing the same work: a typed object, and an ack after it."""

import os

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from pydantic import TypeAdapter

from benchmarks.workload import OrderPlaced, orders, stopwatch

broker = RabbitmqBroker(url=os.environ["BENCH_DSN"])
dramatiq.set_broker(broker)
adapter = TypeAdapter(OrderPlaced)


@dramatiq.actor(queue_name=os.environ["BENCH_QUEUE"])
def handle(fields):
    stopwatch.note(adapter.validate_python(fields))


if __name__ == "__main__":
    for order in orders(int(os.environ["BENCH_COUNT"])):
        handle.send(adapter.dump_python(order, mode="json"))
    broker.close()
