"""The `messenger` command. Commands import the rest as they run, which keeps `--help` quick."""

import sys
from collections.abc import Sequence
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import typer

from bridge.cli import (
    contracts,
    failed,
    importing,
    inspection,
    project,
    publishing,
    sending,
    workers,
)
from bridge.cli.session import Host, LogFormat, Session
from bridge.errors import BridgeError, ConfigError, UndecodableMessage, UnsupportedMessage
from bridge.text import printable

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for group in (project, workers, sending, inspection, contracts, failed, publishing, importing):
    app.add_typer(group.commands)


@app.callback()
def start(
    context: typer.Context,
    config: Annotated[
        Path,
        typer.Option("--config", "-c", envvar="MESSENGER_CONFIG", metavar="FILE", help="The file."),
    ] = Path("config/messenger.yaml"),
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log every message.")] = False,
    log_format: Annotated[
        LogFormat, typer.Option(envvar="MESSENGER_LOG_FORMAT", help="The form of log lines.")
    ] = LogFormat.txt,
) -> None:
    """Send, consume and inspect the messages that a messenger.yaml declares."""
    context.obj = Session(config, verbose, log_format, context.obj)
    context.call_on_close(context.obj.close)


def main(arguments: Sequence[str] | None = None, host: Host | None = None) -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        # A message may hold anything, and cron's locale may be ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="messenger", obj=host)
    except BridgeError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        is_usage = isinstance(error, ConfigError | UnsupportedMessage | UndecodableMessage)
        sys.exit(2 if is_usage else 1)
