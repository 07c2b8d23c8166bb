"""What all commands share: the configuration file, the messenger, and logging."""

import gc
import logging
import sys
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from bridge.errors import ConfigError

if TYPE_CHECKING:
    from bridge.messenger import Messenger


class LogFormat(StrEnum):
    txt = "txt"
    json = "json"


class Host(NamedTuple):
    """A framework that runs our commands, with a messenger that it builds itself."""

    get_messenger: Callable[[], "Messenger"]
    #: What stands for `messenger` on a command line.
    command: Sequence[str]
    config: Path | None


class Session:
    def __init__(
        self, config: Path, verbose: bool, log_format: LogFormat, host: Host | None
    ) -> None:
        from bridge.logs import JsonFormatter, TextFormatter

        self.config = (host and host.config) or config
        self.host = host
        self._options = [f"--log-format={log_format}", *(["-v"] if verbose else [])]
        output = logging.StreamHandler()
        output.setFormatter(JsonFormatter() if log_format is LogFormat.json else TextFormatter())
        logging.basicConfig(level=logging.INFO, handlers=[output])
        logging.getLogger("bridge").setLevel(logging.DEBUG if verbose else logging.INFO)
        logging.getLogger("watchfiles").setLevel(logging.WARNING)

    @cached_property
    def messenger(self) -> "Messenger":
        messenger = self.host.get_messenger() if self.host else self._load()
        # Messages are short-lived, and come by the thousand. Python's defaults would search for
        # cycles several times in each batch, and among all the modules too.
        gc.freeze()
        gc.set_threshold(20_000)
        # While handlers compute, the I/O threads wait this long after each of their system calls.
        sys.setswitchinterval(0.00025)
        return messenger

    def _load(self) -> "Messenger":
        from bridge.messenger import Messenger

        try:
            if not self.config.is_file():
                raise ConfigError(
                    f"There is no file {self.config}. Name yours with -c FILE or in "
                    "MESSENGER_CONFIG, or run `messenger init`."
                )
            return Messenger.from_yaml(self.config)
        except ConfigError as error:
            folders = self.config.absolute().parents[:3]
            if not any((folder / "manage.py").is_file() for folder in folders):
                raise
            hint = "In a Django project, run `python manage.py messenger COMMAND`."
            problem = f"{error.problem} {hint}"
            raise ConfigError(problem, path=error.path, where=error.where) from error.__cause__

    def command(self, *arguments: object) -> list[str]:
        """The command line of a child process with the same configuration."""
        # -P: the project root is importable, as it is for us, but the current directory is not.
        plain = [sys.executable, "-P", "-m", "bridge", "-c", str(self.config.absolute())]
        return [*(self.host.command if self.host else plain), *self._options, *map(str, arguments)]

    def close(self) -> None:
        if "messenger" in vars(self):
            self.messenger.close()


def session_of(context: typer.Context) -> Session:
    session: Session = context.obj
    return session


def complete_transport(context: typer.Context, incomplete: str) -> list[str]:
    """For the shell. It reads the file, and imports none of the project's code."""
    from bridge.config.tree import ConfigTree

    try:
        config = context.find_root().params.get("config") or "config/messenger.yaml"
        names = ConfigTree.from_file(Path(config)).data["messenger"]["transports"]
        return [str(name) for name in names if str(name).startswith(incomplete)]
    except (ConfigError, LookupError, TypeError):
        return []


def transport_argument(help: str) -> Any:
    return typer.Argument(help=help, autocompletion=complete_transport)
