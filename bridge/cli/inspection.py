"""Commands that show what is configured, and what is queued."""

from itertools import islice
from typing import Annotated, Any

import typer
from typer import Argument, Option

from bridge.cli.output import Format, FormatOption, print_json, print_messages, print_table
from bridge.cli.session import session_of, transport_argument
from bridge.errors import TransportError
from bridge.extras import needing_extras
from bridge.interrupts import unwind_on_sigterm
from bridge.text import printable

commands = typer.Typer()


@commands.command()
def stats(
    context: typer.Context,
    transports: Annotated[list[str] | None, transport_argument("By default, all.")] = None,
    output: FormatOption = Format.txt,
) -> None:
    """Count the messages in each transport."""
    from bridge.inspection.counting import COLUMNS, count_messages

    messenger = session_of(context).messenger
    counts: dict[str, dict[str, Any]] = {}
    for source in [messenger.source(name) for name in transports or messenger.sources]:
        try:
            counts[source.name] = count_messages(source)
        except TransportError as error:
            counts[source.name] = {"count": None, "error": str(error)}
            typer.echo(printable(f"Error: cannot count {source.name}: {error}"), err=True)
    if output is Format.json:
        print_json({"transports": counts})
    else:
        rows = ([name, *map(row.get, COLUMNS)] for name, row in counts.items())
        print_table("", ["Transport", *COLUMNS.values()], rows)
        stranded = {pair for row in counts.values() for pair in row.get("stranded", {}).items()}
        for queue, count in sorted(stranded):
            print(printable(f"Stranded in {queue}: {count}. `failed:show` lists this project's."))
    if any("error" in row for row in counts.values()):
        raise typer.Exit(1)


@commands.command()
def peek(
    context: typer.Context,
    transport: Annotated[str, transport_argument("The transport whose queues to list.")],
    queue: Annotated[str | None, Option(help="Only this queue.")] = None,
    most: Annotated[int, Option("--max", "--limit", min=1, help="At most this many.")] = 50,
    handled: Annotated[bool, Option("--handled", help="What keep_handled has kept.")] = False,
    output: FormatOption = Format.txt,
) -> None:
    """List queued messages with their state, and leave them there."""
    from bridge.transports.topology import handled_queue
    from bridge.worker.stored import StoredMessage

    unwind_on_sigterm()
    messenger = session_of(context).messenger
    queues = messenger.queues_of([transport], [queue] if queue else [])

    def messages() -> Any:
        left = most
        for source, name in queues:
            with source.transport.browse(handled_queue(name) if handled else name) as listing:
                for delivery in islice(listing.messages, left):
                    left -= 1
                    described = StoredMessage(delivery).as_dict(messenger.catalog.classes)
                    yield described | {"state": "handled"} if handled else described

    columns = ("id", "name", "queue", "state", "attempts", "body")
    print_messages(messages(), output, empty="There are no messages.", columns=columns)


@commands.command()
def debug(
    context: typer.Context,
    bus: Annotated[str | None, Argument(help="Only this bus.")] = None,
    output: FormatOption = Format.txt,
) -> None:
    """Show the buses, handlers, routes, transports and consumers, without connecting."""
    from bridge.inspection.survey import Survey

    messenger = session_of(context).messenger
    sections = Survey(messenger).sections(messenger.bus(bus).name if bus else None)
    if output is Format.json:
        print_json(sections)
        return
    for title, rows in sections.items():
        if rows:
            columns = [key.replace("_", " ").capitalize() for key in rows[0]]
            print_table(title.capitalize(), columns, (list(row.values()) for row in rows))


@commands.command()
def dashboard(
    context: typer.Context,
    host: Annotated[str, Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8484,
    token: Annotated[
        str | None, Option(envvar="MESSENGER_DASHBOARD_TOKEN", help="What visitors must give.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name that it is reached by.")
    ] = None,
) -> None:
    """Serve a web page with the queues, the topology and the failed messages."""
    with needing_extras("The dashboard"):
        from bridge.dashboard.server import serve

    serve(session_of(context).messenger, host, port, token, allow_host or [])
