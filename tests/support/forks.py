"""Work in a forked child."""

import os
import signal

_MOST_SECONDS = 60


def in_child(work):
    """Fork. Returns what waits for the child, and gives the text of its error or ''."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_MOST_SECONDS)
        try:
            work()
        except BaseException as error:
            os.write(writing, repr(error).encode())
        os._exit(0)
    os.close(writing)

    def outcome():
        _, status = os.waitpid(child, 0)
        with os.fdopen(reading) as pipe:
            return f"The child hung or crashed, with status {status}." if status else pipe.read()

    return outcome
