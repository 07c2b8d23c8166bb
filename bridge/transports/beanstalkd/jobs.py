"""The body of a job."""

import zlib
from contextlib import suppress

from greenstalk import Client, JobTooBigError

from bridge.errors import MessageRejected
from bridge.headers import FAILURE_ID, Headers
from bridge.transports.base import Packet
from bridge.transports.wrapping import unwrap, wrap

#: What Symfony gives every job. Lower numbers come first.
PRIORITY = 1024

_COMPRESSED = b"X-Bridge-Zlib:"
_MAX_EXPANDED = 64 * 1024 * 1024


def put(client: "Client[bytes]", packet: Packet, ttr: int) -> None:
    job = wrap(packet.body, packet.headers)
    seconds = -(-packet.delay // 1000)
    with suppress(JobTooBigError):
        client.put(job, PRIORITY, seconds, ttr)
        return
    if FAILURE_ID in packet.headers:
        # The account of a failure must not make a message too big to park.
        with suppress(JobTooBigError):
            client.put(_COMPRESSED + zlib.compress(job), PRIORITY, seconds, ttr)
            return
    raise MessageRejected(
        f"The message makes a job of {len(job)} bytes, which is more than this beanstalkd takes. "
        "Start it with a larger -z."
    )


def read(job: bytes) -> tuple[bytes, Headers]:
    if job.startswith(_COMPRESSED):
        with suppress(zlib.error):
            reader = zlib.decompressobj()
            expanded = reader.decompress(job.removeprefix(_COMPRESSED), _MAX_EXPANDED)
            job = expanded if reader.eof else job
    return unwrap(job)
