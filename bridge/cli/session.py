"""What all commands share: the configuration file, the messenger, and logging."""

import gc
import logging
import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from bridge.errors import ConfigError
from bridge.text import redact

if TYPE_CHECKING:
    from bridge.messenger import Messenger


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class Session:
    def __init__(self, config: Path, verbose: bool) -> None:
        self.config = config
        self._verbose = verbose
        output = logging.StreamHandler()
        output.setFormatter(_Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
        logging.basicConfig(level=logging.INFO, handlers=[output])
        logging.getLogger("bridge").setLevel(logging.DEBUG if verbose else logging.INFO)
        logging.getLogger("watchfiles").setLevel(logging.WARNING)

    @cached_property
    def messenger(self) -> "Messenger":
        from bridge.messenger import Messenger

        if not self.config.is_file():
            raise ConfigError(
                f"There is no file {self.config}. Name yours with -c FILE, or in MESSENGER_CONFIG."
            )
        messenger = Messenger.from_yaml(self.config)
        # Messages are short-lived, and come by the thousand. Python's defaults would search for
        # cycles several times in each batch, and among all the modules too.
        gc.freeze()
        gc.set_threshold(20_000)
        # While handlers compute, the I/O threads wait this long after each of their system calls.
        sys.setswitchinterval(0.001)
        return messenger

    def command(self, *arguments: object) -> list[str]:
        """The command line of a child process with the same configuration."""
        options = ["-c", str(self.config.absolute()), *(["-v"] if self._verbose else [])]
        # -P: the project root is importable, as it is for us, but the current directory is not.
        return [sys.executable, "-P", "-m", "bridge", *options, *map(str, arguments)]

    def close(self) -> None:
        if "messenger" in vars(self):
            self.messenger.close()


def session_of(context: typer.Context) -> Session:
    session: Session = context.obj
    return session
