"""The `messenger` command. Commands import the rest as they run, which keeps `--help` quick."""

import sys
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import typer

from bridge.cli import failed, importing, inspection, publishing, sending, workers
from bridge.cli.session import Session
from bridge.errors import BridgeError, ConfigError, UndecodableMessage, UnsupportedMessage
from bridge.text import printable

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for group in (workers, sending, inspection, failed, publishing, importing):
    app.add_typer(group.commands)


@app.callback()
def start(
    context: typer.Context,
    config: Annotated[
        Path,
        typer.Option("--config", "-c", envvar="MESSENGER_CONFIG", metavar="FILE", help="The file."),
    ] = Path("config/messenger.yaml"),
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log every message.")] = False,
) -> None:
    """Send, consume and inspect the messages that a messenger.yaml declares."""
    context.obj = Session(config, verbose)
    context.call_on_close(context.obj.close)


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        # A message may hold anything, and cron's locale may be ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="messenger")
    except BridgeError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        is_usage = isinstance(error, ConfigError | UnsupportedMessage | UndecodableMessage)
        sys.exit(2 if is_usage else 1)
