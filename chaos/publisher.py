"""Sends numbers in every way there is, as far as it is allowed, and notes the confirmed ones.

No number is sent twice, not after an error and not after a kill. So every duplicate is the bus's.
"""

import asyncio
import random
import sys
import time

from bridge import Messenger, TransportError
from bridge.stamps import DelayStamp, TransportNamesStamp
from chaos.app import FOLDER, Numbered, note, read


def singly(messenger, numbers):
    for number in numbers[:20]:
        messenger.dispatch(Numbered(number), DelayStamp(0 if number % 2 else 300))
        note("confirmed", [number])


def in_bulk(messenger, numbers):
    """As another service would, which knows nothing of the queue."""
    try:
        messenger.dispatch_many(map(Numbered, numbers), TransportNamesStamp("publishing"))
    except TransportError as error:
        note("confirmed", numbers[: error.confirmed])
        raise
    note("confirmed", numbers)


def concurrently(messenger, numbers):
    async def send(number):
        await messenger.dispatch_async(Numbered(number))
        note("confirmed", [number])

    async def send_all():
        return await asyncio.gather(*map(send, numbers), return_exceptions=True)

    for error in filter(None, asyncio.run(send_all())):
        raise error


def main(seed):
    choices, messenger = random.Random(seed), Messenger.from_yaml(FOLDER / "messenger.yaml")
    first = max(read(FOLDER / "attempted"), default=0)
    while True:
        confirmed = len(read(FOLDER / "confirmed"))
        allowed, is_under_way = max(read(FOLDER / "allowed")) - confirmed, confirmed > 0
        while allowed > 0:
            numbers = range(first, first + min(choices.randint(1, 200), allowed))
            first, allowed = numbers.stop, allowed - len(numbers)
            note("attempted", [first])
            # The very first message is a delayed one, as that needs the most to be created.
            send = choices.choice([singly, in_bulk, concurrently]) if is_under_way else singly
            try:
                send(messenger, numbers)
            except TransportError as error:
                print(error, file=sys.stderr)
                time.sleep(0.1)
        time.sleep(0.05)


if __name__ == "__main__":
    main(sys.argv[1])
