"""Tables and JSON. Whatever a message holds is shown as text."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from itertools import islice, zip_longest
from typing import Annotated, Any

import typer

from bridge.text import printable, shorten


class Format(StrEnum):
    txt = "txt"
    json = "json"


FormatOption = Annotated[Format, typer.Option("--format", help="The form of the output.")]


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, default=str))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A cell that is a list takes a line for each item."""
    if not sys.stdout.isatty():
        _print_plain(title, columns, rows)
        return
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(name, overflow="fold") for name in columns),
        title=Text(printable(title), style="bold") if title else None,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    Console().print(table)


def _print_plain(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """For a pipe: nothing is folded, so that grep finds whole values. It is much faster too."""
    lines = [tuple(columns)]
    for row in rows:
        lines += zip_longest(*(_cell(value).split("\n") for value in row), fillvalue="")
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    print(*[printable(title)] * bool(title), *table, "", sep="\n")


def print_messages(
    messages: Iterable[Mapping[str, Any]], output: Format, empty: str, columns: Sequence[str]
) -> None:
    if output is Format.json:
        # Streamed, so that a long listing needs no memory.
        opening = "["
        for message in messages:
            print(opening, json.dumps(message, default=str))
            opening = ","
        print("[]" if opening == "[" else "]")
        return
    rows = ([shorten(_cell(message[key]), 300) for key in columns] for message in messages)
    pages = 0
    while page := list(islice(rows, 500)):
        print_table("", [column.replace("_", " ").capitalize() for column in columns], page)
        pages += 1
    if not pages:
        print(empty)


def print_details(message: Mapping[str, Any]) -> None:
    for key, value in message.items():
        if value is not None:
            lines = str(value).splitlines() if key == "traceback" else [str(value)]
            label = key.replace("_", " ").capitalize()
            print(f"{label:<12}", f"\n{'':<13}".join(map(printable, lines)))
    print()


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        yield partial(progress.advance, progress.add_task(title, total=total))


def _cell(value: object) -> str:
    if isinstance(value, list):
        return "\n".join(map(_cell, value)) or "-"
    return "-" if value is None else printable(str(value))
