"""The `publish:*` and `sync:*` commands."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from bridge.cli.output import progress_bar
from bridge.cli.session import session_of
from bridge.errors import ConfigError, require_known
from bridge.text import printable

if TYPE_CHECKING:
    from bridge.publish.pipeline import Pipeline
    from bridge.publish.publishing import Publishing

commands = typer.Typer()

Resources = Annotated[str | None, Argument(help="Names, with commas between. By default, all.")]


@commands.command("publish:setup")
def setup(
    context: typer.Context,
    sql: Annotated[bool, Option("--sql", help="Print the statements, and run none.")] = False,
    check: Annotated[bool, Option("--check", help="Exit with 1 if any is outdated.")] = False,
    remove: Annotated[bool, Option("--remove", help="Take the triggers out.")] = False,
) -> None:
    """Install or update the triggers and tables."""
    installer = session_of(context).messenger.publishing.installer
    if installer is None:
        raise ConfigError("No table is watched, so there is nothing to set up.")
    plan = installer.plan(remove=remove)
    for warning in plan.warnings:
        typer.echo(f"Warning: {warning}", err=True)
    if sql:
        print(*(f"{statement};\n" for statement in plan.statements), sep="\n", end="")
        return
    if not check:
        installer.apply(plan)
    for difference in plan.differences:
        print(f"{'Found' if check else 'Fixed'}: {difference}.")
    if check and plan.differences:
        raise typer.Exit(1)
    print("The triggers are removed." if remove else "The triggers and tables are up to date.")


@commands.command("publish:trigger-events")
def trigger_events(
    context: typer.Context,
    resources: Annotated[
        str | None, Option("--resources", "--resource", "-r", help="By default, all.")
    ] = None,
    ids: Annotated[str | None, Option("--ids", "-i", help="By default, every row.")] = None,
) -> None:
    """Have the workers build documents again from the source."""
    for pipeline in _pipelines(session_of(context).messenger.publishing, resources, ids):
        total = 0
        with progress_bar(pipeline.name, None if ids else pipeline.count_source()) as advance:
            for page in [_split(ids)] if ids else pipeline.source_pages():
                pipeline.queue_republish([page])
                advance(len(page))
                total += len(page)
        print(f"{pipeline.name}: queued {total} ids.")


@commands.command("sync:data")
def sync_data(
    context: typer.Context,
    resources: Resources = None,
    ids: Annotated[str | None, Argument(help="With commas between. By default, all.")] = None,
) -> None:
    """Have the workers write the mirror to the targets again, deletes included."""
    for pipeline in _pipelines(session_of(context).messenger.publishing, resources, ids):
        database, total = pipeline.database, 0
        if ids:
            total = database.write(partial(pipeline.sync_owners, _split(ids)))
        else:
            with progress_bar(pipeline.name, database.read(pipeline.mirror.count)) as advance:
                after = ""
                while rows := database.write(partial(pipeline.sync_page, after)):
                    advance(len(rows))
                    after, total = rows[-1].key, total + len(rows)
        print(f"{pipeline.name}: queued {total} keys.")


@commands.command("sync:new-epoch")
def new_epoch(context: typer.Context) -> None:
    """After restoring the database: make the mirror outrank all that the targets hold."""
    publishing = session_of(context).messenger.publishing
    first = _pipelines(publishing, None, None)[0]
    epoch = first.database.write(first.state.epoch)
    first.database.write(partial(publishing.synchronizer.start_new_epoch, above=epoch))
    print("Started a new epoch, and queued every key.")


@commands.command("sync:audit")
def audit(
    context: typer.Context,
    resources: Resources = None,
    repair: Annotated[bool, Option("--repair", help="Mend what differs.")] = False,
) -> None:
    """Compare source, mirror and target. Exits with 1 if a difference remains."""
    from bridge.publish.audit import Audit

    publishing, remaining = session_of(context).messenger.publishing, 0
    for pipeline in _pipelines(publishing, resources, None):
        target, found = publishing.targets.get(pipeline.config.target), 0
        steps = pipeline.count_source() + bool(target) * pipeline.database.read(
            pipeline.mirror.count
        )
        with progress_bar(pipeline.name, steps) as advance:
            run = Audit(pipeline, target, publishing.synchronizer, repair=repair, advance=advance)
            for subject, problem, is_repaired in run.run():
                print(printable(f"{subject}: {problem}{' (repaired)' * is_repaired}"))
                found, remaining = found + 1, remaining + (not is_repaired)
        unseen = "" if target else f" The target '{pipeline.config.target}' has no DSN here."
        print(f"{pipeline.name}: {found or 'no'} difference{'s' * (found != 1)}.{unseen}")
    if remaining:
        raise typer.Exit(1)


def _pipelines(publishing: "Publishing", names: str | None, ids: str | None) -> list["Pipeline"]:

    known = publishing.pipelines
    chosen = [known[require_known("resource", it, known)] for it in _split(names) or known]
    if not chosen:
        raise ConfigError("No resource has a table or a publisher here.")
    if ids and len(chosen) > 1:
        raise ConfigError(f"Ids belong to one resource. Name one of: {', '.join(known)}.")
    publishing.require_setup()
    return chosen


def _split(text: str | None) -> list[str]:
    return [word for word in map(str.strip, (text or "").split(",")) if word]
