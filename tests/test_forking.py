import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bridge.forking import cached_property
from bridge.testing.probe import Probe
from tests.support.apps import on

HOOKS = """
import os
from bridge.forking import at_fork

class Owner:
    def fail(self): raise ValueError
    def before(self): os.write(1, b"before ")
    def parent(self): os.write(1, b"parent ")
    def child(self): os.write(1, b"child ")

kept = Owner()
at_fork("before", Owner().before)
at_fork("before", kept.before)
at_fork("after_in_parent", kept.parent)
at_fork("after_in_child", kept.fail)
at_fork("after_in_child", kept.child)
if os.fork() == 0:
    os._exit(0)
os.wait()
"""


def test_each_moment_calls_the_living_objects_even_if_one_of_them_raises():
    output = subprocess.run([sys.executable, "-c", HOOKS], capture_output=True, text=True).stdout

    assert sorted(output.split()) == ["before", "child", "parent"]


@on("filesystem", "mongodb")
def test_a_child_can_send_though_its_parent_was_reading_the_clock(rig):
    messenger = rig.open({"work": rig.queue("work")})
    child = multiprocessing.get_context("fork").Process(target=messenger.dispatch, args=[Probe(1)])
    rig.callback(child.kill)

    with messenger.transport("work").clock._times._lock:
        child.start()
    child.join(20)

    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_computes_a_cached_property_that_its_parent_was_in_the_middle_of():
    parent, has_begun, may_end = os.getpid(), threading.Event(), threading.Event()

    class Slow:
        @cached_property
        def value(self):
            if os.getpid() == parent:
                has_begun.set()
                may_end.wait()
            return 7

    threading.Thread(target=lambda: Slow().value).start()
    has_begun.wait()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        os._exit(Slow().value)
    may_end.set()

    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("scheme", ["amqps", "rediss"])
def test_a_fork_waits_for_a_senders_tls_handshake(rig, scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(1) as thread:
        dsn = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}?send_timeout=1"
        thread.submit(rig.open({"work": dsn}).dispatch, Probe(1))
        with silent.accept()[0] as handshake:
            handshake.recv(1)

            if (child := os.fork()) == 0:
                os._exit(0)

            # The sender has given up and hung up, so reading ends without blocking.
            handshake.setblocking(False)
            while handshake.recv(65536):
                pass
            os.waitpid(child, 0)
