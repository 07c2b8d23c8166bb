"""beanstalkd has no place for bindings, so an exchange's are one job in a tube of their own.

Anyone can peek at a tube's most urgent job without reserving it. Each new version is more
urgent than the last, and of two with one version the older wins. That makes a compare-and-swap.
"""

import json
from collections.abc import Callable
from contextlib import suppress

from greenstalk import Client, NotFoundError

from bridge.routing.topics import Binding

_LEAST_URGENT = 2**32 - 1


def read(client: "Client[bytes]", tube: str) -> set[Binding]:
    return _current(client, tube)[2]


def change(
    client: "Client[bytes]", tube: str, edit: Callable[[set[Binding]], set[Binding]]
) -> None:
    while True:
        job_id, version, bindings = _current(client, tube)
        edited = edit(bindings)
        if edited == bindings:
            return
        body = json.dumps({"version": version + 1, "bindings": sorted(edited)}).encode()
        ours = client.put(body, _LEAST_URGENT - version - 1)
        has_won = _current(client, tube)[0] == ours
        if outdated := job_id if has_won else ours:
            with suppress(NotFoundError):
                client.delete(outdated)


def peek(client: "Client[bytes]", tube: str) -> tuple[int | None, bytes]:
    client.use(tube)
    try:
        job = client.peek_ready()
    except NotFoundError:
        return None, b'{"version": 0, "bindings": []}'
    return job.id, job.body


def _current(client: "Client[bytes]", tube: str) -> tuple[int | None, int, set[Binding]]:
    job_id, body = peek(client, tube)
    record = json.loads(body)
    return job_id, record["version"], {(queue, key) for queue, key in record["bindings"]}
