"""Commands that prepare brokers and send to them."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from bridge.cli.session import session_of, transport_argument
from bridge.errors import ConfigError
from bridge.text import printable, suggest

commands = typer.Typer()


@commands.command("setup-transports")
def setup_transports(
    context: typer.Context,
    transports: Annotated[list[str] | None, transport_argument("By default, all.")] = None,
    prune: Annotated[
        bool, Option("--prune", help="Remove the bindings that a queue no longer declares.")
    ] = False,
) -> None:
    """Create exchanges, queues, bindings and tables."""
    messenger = session_of(context).messenger
    for name in transports or messenger.sources:
        messenger.setup_transports(name)
        print(f"{name} is set up at {messenger.transport(name).address}.")
        for queue, key in messenger.transport(name).prune() if prune else ():
            print(f"  Removed the binding '{printable(key)}' of {queue}.")


@commands.command()
def dispatch(
    context: typer.Context,
    name: Annotated[str, Argument(help="The message's name.")],
    fields: Annotated[
        str, Argument(metavar="JSON", help="Its fields, or - to read them from standard input.")
    ] = "{}",
    bus: Annotated[str | None, Option("--bus", "-b", help="By default, the default bus.")] = None,
    delay: Annotated[
        str | None, Option(help="Milliseconds before delivery, or a time such as 15m.")
    ] = None,
    routing_key: Annotated[str | None, Option(help="In place of the resolver's key.")] = None,
) -> None:
    """Dispatch one message."""
    from bridge import stamps
    from bridge.inspection.discovery import known_classes
    from bridge.serializer.formats import SYMFONY_FORMAT

    messenger = session_of(context).messenger
    classes = known_classes(messenger)
    if name not in classes:
        raise ConfigError(
            f"No known message is named '{name}'. {suggest(name, classes)} To make one known, "
            "route its class, or list its module under `subscribers:`."
        )
    payload = sys.stdin.buffer.read() if fields == "-" else fields.encode(errors="replace")
    message = messenger.services.get(SYMFONY_FORMAT).codec(classes[name]).load(payload)
    given: list[object] = [] if delay is None else [stamps.DelayStamp(delay)]
    given += [] if routing_key is None else [stamps.RoutingKeyStamp(routing_key)]
    envelope = messenger.bus(bus).dispatch(message, *given)
    steps = [f"sent to {stamp.transport_name}" for stamp in envelope.all(stamps.SentStamp)]
    steps += [f"handled by {stamp.handler_name}" for stamp in envelope.all(stamps.HandledStamp)]
    print(f"{name} was {', '.join(steps) or 'neither sent nor handled'}.")
