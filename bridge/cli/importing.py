"""The `import` command."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from bridge.cli.session import session_of
from bridge.errors import ConfigError, require_known

commands = typer.Typer()


class Group(StrEnum):
    FULL = "FULL"
    QUEUE_WRITERS = "QUEUE_WRITERS"
    QUEUE_READERS = "QUEUE_READERS"


@commands.command("import")
def import_files(
    context: typer.Context,
    name: Annotated[str | None, Argument(help="By default, all in their declared order.")] = None,
    file: Annotated[Path | None, Option(help="In place of the importer's source.")] = None,
    group: Annotated[Group, Option(help="Only fill the queues, or only empty them.")] = Group.FULL,
    offset: Annotated[int, Option(min=0, help="Skip this many rows.")] = 0,
    limit: Annotated[int | None, Option(min=0, help="Read at most this many rows.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check each row, and store none.")] = False,
    rejects: Annotated[Path | None, Option(help="Write the rejected rows to this file.")] = None,
    no_events: Annotated[bool, Option("--no-events", help="Raise no publish events.")] = False,
    encoding: Annotated[str | None, Option(help="Such as cp1252. By default, UTF-8.")] = None,
    delimiter: Annotated[str | None, Option(help="By default, the header's.")] = None,
    decimal: Annotated[str | None, Option(help="The decimal mark: . or ,")] = None,
    date_order: Annotated[str | None, Option(help="dmy or mdy.")] = None,
) -> None:
    """Import files into the database. Exits with 1 if a row was rejected."""
    from bridge.cli.import_run import ImportRun

    messenger = session_of(context).messenger
    known = messenger.importers
    chosen = [known[require_known("importer", name, known)]] if name else list(known.values())
    if group is not Group.FULL:
        chosen = [importer for importer in chosen if importer.config.transport]
    if not chosen:
        lacking = "has a `transport`" if known else "is declared under `importers:`"
        raise ConfigError(f"No {'such ' * bool(name)}importer {lacking}.")
    if file and len(chosen) > 1:
        raise ConfigError(f"--file is for one importer. Name one of: {', '.join(known)}.")
    if group is Group.QUEUE_READERS and (
        file or offset or limit is not None or dry_run or no_events
    ):
        raise ConfigError("QUEUE_READERS reads no file. Give those flags to QUEUE_WRITERS.")
    if rejects and (rejects.is_dir() or not rejects.absolute().parent.is_dir()):
        raise ConfigError(f"--rejects must name a file in a folder that exists, not {rejects}.")
    logging.getLogger("bridge.worker.worker").setLevel(logging.WARNING)
    given = {
        "encoding": encoding,
        "delimiter": delimiter,
        "decimal": decimal,
        "date_order": date_order,
    }
    spelling = {key: value.replace("\\t", "\t") for key, value in given.items() if value}
    failed = False
    for importer in chosen:
        several = rejects and len(chosen) > 1
        own_file = (
            rejects.with_stem(f"{rejects.stem}-{importer.name}") if rejects and several else rejects
        )
        with ImportRun(messenger, importer, own_file, dry_run=dry_run) as run:
            if group is not Group.QUEUE_READERS:
                may_lack_a_file = group is Group.FULL or name is None
                run.read_file(file, spelling, offset, limit, not no_events, may_lack_a_file)
            if group is not Group.QUEUE_WRITERS:
                run.read_queue()
        failed |= run.has_failed
    if failed:
        raise typer.Exit(1)
