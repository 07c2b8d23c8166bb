"""Where jobs run: in the worker's own thread, in a pool of threads, or on an event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from bridge.awaiting import on_loop, wait_for
from bridge.errors import ConfigError
from bridge.worker.bell import Bell
from bridge.worker.jobs import Job


class Runner:
    """For applications whose handlers are all synchronous."""

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._threads = ThreadPoolExecutor(concurrency, "handler")
        self._bell = Bell()
        self.finished: deque[Job] = deque()
        #: Something like SystemExit came out of a handler in another thread or task.
        self.fault: BaseException | None = None

    def host(self, work: Callable[[], None]) -> None:
        """Run the worker's loop, from which `start` and `wait` are called."""
        with self._threads:
            work()

    def start(self, job: Job) -> None:
        if self._concurrency == 1:
            job.run()
            self.finished.append(job)
        else:
            self._threads.submit(self._run_apart, job)

    def wait(self, timeout: float) -> None:
        self._bell.wait(timeout)

    def wake(self) -> None:
        """End the current or the next `wait`. Safe from any thread, and in a signal handler."""
        self._bell.ring()

    def _run_apart(self, job: Job) -> None:
        try:
            job.run()
            self.finished.append(job)
        except BaseException as error:
            self.fault = error
        self.wake()


class LoopRunner(Runner):
    """The worker's loop itself runs on an event loop, beside the async handlers."""

    def __init__(self, concurrency: int) -> None:
        super().__init__(concurrency)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._woken = asyncio.Event()
        self._is_waking = False
        self._tasks: set[asyncio.Task[None]] = set()

    def host(self, work: Callable[[], None]) -> None:
        if asyncio._get_running_loop():
            raise ConfigError(
                "consume() blocks, and runs an event loop of its own. From async code, call "
                "`await asyncio.to_thread(messenger.consume, ...)`."
            )

        async def main() -> None:
            self._loop = asyncio.get_running_loop()
            # Room for a sync handler in every slot, and for what handlers put in threads.
            self._loop.set_default_executor(ThreadPoolExecutor(self._concurrency + 8))
            await on_loop(work)

        super().host(lambda: asyncio.run(main()))

    def start(self, job: Job) -> None:
        if not job.is_async:
            self._threads.submit(self._run_apart, job)
        elif self._concurrency == 1:
            super().start(job)
        else:
            task = asyncio.create_task(on_loop(self._run_apart, job))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def wait(self, timeout: float) -> None:
        timer = asyncio.get_running_loop().call_later(timeout, self._woken.set)
        wait_for(self._woken.wait())
        timer.cancel()
        self._woken.clear()
        self._is_waking = False

    def wake(self) -> None:
        if self._loop and not self._is_waking:
            self._is_waking = True
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._woken.set)
