"""The `failed:*` commands."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from bridge.cli.output import (
    Format,
    FormatOption,
    print_details,
    print_json,
    print_messages,
    print_table,
)
from bridge.cli.session import session_of
from bridge.errors import BridgeError, ConfigError
from bridge.interrupts import unwind_on_sigterm
from bridge.text import printable

if TYPE_CHECKING:
    from bridge.messenger import Messenger
    from bridge.worker.failures import Outcome, Selection
    from bridge.worker.stored import StoredMessage

commands = typer.Typer()

Ids = Annotated[list[str] | None, Argument(help="Ids, as failed:show lists them.")]
Transport = Annotated[
    str | None, Option(help="Only this transport's failures, and its unrouted messages.")
]
Name = Annotated[
    str | None, Option("--name", "--class-filter", help="Only this name. * is a wildcard.")
]
Error = Annotated[str | None, Option(help="Only errors that contain this text.")]
All = Annotated[bool, Option("--all", help="Every message that the filters match.")]
Force = Annotated[bool, Option("--force", help="Do not ask.")]
DryRun = Annotated[bool, Option("--dry-run", help="List them, and change nothing.")]
Rate = Annotated[float | None, Option(min=0.001, help="At most this many a second.")]


@commands.command("failed:show")
def show(
    context: typer.Context,
    ids: Ids = None,
    transport: Transport = None,
    name: Name = None,
    error: Error = None,
    most: Annotated[int, Option("--max", min=1, help="List at most this many.")] = 50,
    everything: All = False,
    stats: Annotated[bool, Option("--stats", help="Count them by name.")] = False,
    output: FormatOption = Format.txt,
) -> None:
    """List parked messages, or show some in full."""
    unwind_on_sigterm()
    messenger = session_of(context).messenger
    selection = messenger.failures.select(ids or (), transport, name, error)
    with closing(messenger.failures.find(selection)) as found:
        messages = (it.as_dict(messenger.catalog.classes) for it in _requiring(ids, found))
        if stats:
            counts = Counter(message["name"] or "(no name)" for message in messages)
            if output is Format.json:
                print_json(counts)
            else:
                print_table("", ["Name", "Count"], counts.most_common())
        elif ids and output is Format.txt:
            for message in messages:
                print_details(message)
        else:
            shown = messages if everything or ids else islice(messages, most)
            columns = ("id", "name", "queue", "attempts", "failed_at", "error")
            print_messages(shown, output, "There are no failed messages.", columns)
            if next(messages, None):
                typer.echo(f"There are more than {most}. Give --all or --max N.", err=True)


@commands.command("failed:retry")
def retry(
    context: typer.Context,
    ids: Ids = None,
    transport: Transport = None,
    name: Name = None,
    error: Error = None,
    everything: All = False,
    force: Force = False,
    rate: Rate = None,
    dry_run: DryRun = False,
) -> None:
    """Return parked messages to the queue that failed them. With no ids, it asks about each."""
    unwind_on_sigterm()
    messenger = session_of(context).messenger
    selection = messenger.failures.select(ids or (), transport, name, error)
    if dry_run:
        _preview(messenger, selection, "retried")
        return
    approve = _asking("Retry") if not (ids or everything or force) else None
    _report(messenger.failures.retry(selection, approve, rate), ids, "Retried")


@commands.command("failed:remove")
def remove(
    context: typer.Context,
    ids: Ids = None,
    transport: Transport = None,
    name: Name = None,
    error: Error = None,
    everything: All = False,
    force: Force = False,
    rate: Rate = None,
    dry_run: DryRun = False,
    show_messages: Annotated[bool, Option("--show-messages", help="Print each in full.")] = False,
) -> None:
    """Delete parked messages for good."""
    unwind_on_sigterm()
    messenger = session_of(context).messenger
    if not (ids or everything or name or error):
        raise ConfigError("Give the ids to remove, a filter, or --all.")
    selection = messenger.failures.select(ids or (), transport, name, error)
    if dry_run:
        _preview(messenger, selection, "removed")
        return
    if everything and not force:
        typer.confirm("Remove every matching message for good?", abort=True)
    ask = None if everything or force else _asking("Remove")

    def approve(message: "StoredMessage") -> bool:
        if show_messages:
            print_details(message.as_dict(messenger.catalog.classes))
        return ask is None or ask(message)

    outcomes = messenger.failures.remove(selection, approve if ask or show_messages else None, rate)
    _report(outcomes, None if ask else ids, "Removed")


def _asking(verb: str) -> Callable[["StoredMessage"], bool]:
    return lambda it: typer.confirm(printable(f"{verb} {it.id} ({it.name}, {it.error})?"))


def _preview(messenger: "Messenger", selection: "Selection", done: str) -> None:
    count = 0
    for message in _requiring(selection.ids, messenger.failures.find(selection)):
        print(printable(f"{message.id}  {message.name}  {message.error}"))
        count += 1
    print(f"{_amount(count)} would be {done}.")


def _requiring(
    ids: Iterable[str] | None, messages: Iterable["StoredMessage"]
) -> Iterator["StoredMessage"]:
    missing = set(ids or ())
    for message in messages:
        missing.discard(message.id)
        yield message
    if missing:
        raise BridgeError(
            f"No failed message has the id {', '.join(sorted(missing))}. See `failed:show`. "
            "An unrouted message needs --transport."
        )


def _report(outcomes: Iterable["Outcome"], ids: list[str] | None, done: str) -> None:
    tally: Counter[str] = Counter()

    def noted() -> Iterator["StoredMessage"]:
        for message, problem in outcomes:
            tally["kept" if problem else "done"] += 1
            if problem:
                typer.echo(printable(f"Kept {message.id}: {problem}."), err=True)
            yield message

    try:
        for _ in _requiring(ids, noted()):
            pass
    finally:
        print(f"{done} {_amount(tally['done'])}.")
    if tally["kept"]:
        raise typer.Exit(1)


def _amount(count: int) -> str:
    return f"{count} message{'' if count == 1 else 's'}"
