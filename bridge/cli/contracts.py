"""Commands that check and describe services, without connecting."""

import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from bridge.cli.output import Format, FormatOption, print_json
from bridge.cli.session import session_of
from bridge.text import printable

commands = typer.Typer()

Files = Annotated[list[Path] | None, Argument(help="The messenger.yaml of each service.")]


class DocumentFormat(StrEnum):
    yaml = "yaml"
    json = "json"


@commands.command()
def lint(
    context: typer.Context,
    files: Files = None,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    output: FormatOption = Format.txt,
) -> None:
    """Check the configuration and its classes. Given several files, check that they fit."""
    from bridge.cli.offline import open_offline
    from bridge.inspection.agreement import findings_across
    from bridge.inspection.lint import findings_for
    from bridge.inspection.services import loading

    session = session_of(context)
    if files and len(files) > 1:
        with loading(files, open_offline) as services:
            findings = list(dict.fromkeys(findings_across(services)))
        verdict = f"{', '.join(service.name for service in services)}: the services fit together."
    else:
        if files:
            session.config, session.host = files[0], None
        findings = list(findings_for(session.messenger))
        verdict = f"{'The configuration' if session.host else session.config} is valid."
    if output is Format.json:
        print_json([finding._asdict() for finding in findings])
    else:
        for level, text in findings:
            print(f"{level}: {printable(text)}")
    if any(it.level == "error" or (strict and it.level == "warning") for it in findings):
        raise typer.Exit(2)
    if output is Format.txt:
        print(verdict)


@commands.command()
def graph(context: typer.Context, files: Files = None) -> None:
    """Print a Mermaid picture of who sends what to whom."""
    from bridge.cli.offline import open_offline
    from bridge.inspection.graph import mermaid
    from bridge.inspection.services import loading

    with loading(files or [session_of(context).config], open_offline) as services:
        print(mermaid(services))


@commands.command()
def asyncapi(
    context: typer.Context,
    title: Annotated[str | None, Option(help="By default, the project folder's name.")] = None,
    version: Annotated[str, Option(help="The version of the service.")] = "1.0.0",
    output: Annotated[DocumentFormat, Option("--format")] = DocumentFormat.yaml,
) -> None:
    """Print an AsyncAPI 3 document of what this service sends and receives."""
    import yaml

    from bridge.cli.offline import open_offline
    from bridge.inspection.asyncapi import AsyncApi

    session = session_of(context)
    with redirect_stdout(sys.stderr):
        has_no_file = session.host and not session.host.config
        messenger = session.messenger if has_no_file else open_offline(session.config)
        document = AsyncApi(messenger, title or messenger.settings.root.name, version).document
    if output is DocumentFormat.json:
        print_json(document)
    else:
        print(yaml.safe_dump(document, sort_keys=False), end="")
