"""Commands that run and stop workers."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from bridge.cli.metrics import MetricsAddress, counting_in_worker, serving_for_workers
from bridge.cli.session import Session, session_of, transport_argument
from bridge.errors import ConfigError, require_known

if TYPE_CHECKING:
    from bridge.worker.supervisor import Child

logger = logging.getLogger(__name__)
commands = typer.Typer()

HealthDir = Annotated[
    Path | None, Option(metavar="DIR", help="Keep the files `alive` and `ready` there, for probes.")
]


@commands.command()
def consume(
    context: typer.Context,
    transports: Annotated[list[str] | None, transport_argument("In order of priority.")] = None,
    everything: Annotated[
        bool, Option("--all", help="Every transport with queues, except failure transports.")
    ] = False,
    queues: Annotated[list[str] | None, Option(help="Only this queue. May be repeated.")] = None,
    limit: Annotated[int | None, Option("--limit", "-l", help="Stop after N messages.")] = None,
    until_empty: Annotated[bool, Option("--until-empty", help="Stop when all is done.")] = False,
    concurrency: Annotated[int, Option(help="Messages to handle at once.")] = 1,
    time_limit: Annotated[
        str | None, Option("--time-limit", "-t", help="Stop after N seconds, or a time such as 1h.")
    ] = None,
    memory_limit: Annotated[
        str | None, Option("--memory-limit", "-m", help="Stop above this size, such as 256M.")
    ] = None,
    failure_limit: Annotated[
        int | None, Option("--failure-limit", "-f", help="Stop after N failures.")
    ] = None,
    handler_timeout: Annotated[
        str | None, Option(help="How long a handler may take, such as 30s, unless it sets its own.")
    ] = None,
    bus: Annotated[str | None, Option("--bus", "-b", help="Handle all on this bus.")] = None,
    health_dir: HealthDir = None,
    metrics: MetricsAddress = None,
    metrics_slot: Annotated[str | None, Option(hidden=True)] = None,
    reload: Annotated[bool, Option("--reload", help="Restart when the code changes.")] = False,
    no_ack: Annotated[
        bool, Option("--no-ack", help="Run handlers on what is queued, and consume nothing.")
    ] = False,
    # Symfony's, so that its command lines work. Waits and leases need no flag here.
    sleep: Annotated[float, Option(hidden=True)] = 0,
    keepalive: Annotated[float, Option(hidden=True)] = 0,
    no_reset: Annotated[bool, Option("--no-reset", hidden=True)] = False,
) -> None:
    """Handle messages until a signal or a limit."""
    from bridge.worker.supervisor import follow_supervisor

    follow_supervisor()
    session = session_of(context)
    if reload:
        from bridge.worker.reloader import run_reloading

        arguments = [it for it in sys.argv[sys.argv.index("consume") :] if it != "--reload"]
        run_reloading(session.command(*arguments), session.messenger.settings.root)
        return
    context.with_resource(counting_in_worker(session, metrics, metrics_slot))
    messenger = session.messenger
    if transports and everything:
        raise ConfigError("Name transports or give --all, but not both.")
    if not transports and not everything and len(messenger.consumable) > 1:
        raise ConfigError(f"Give --all, or name some of: {', '.join(messenger.consumable)}.")
    messenger.consume(
        transports or [],
        queues=[name for entry in queues or () for name in entry.split(",")],
        limit=limit,
        until_empty=until_empty,
        concurrency=concurrency,
        time_limit=time_limit,
        memory_limit=memory_limit,
        failure_limit=failure_limit,
        handler_timeout=handler_timeout,
        bus=bus,
        health_dir=health_dir,
        no_ack=no_ack,
    )


@commands.command()
def run(
    context: typer.Context,
    names: Annotated[list[str] | None, Argument(help="By default, all of them.")] = None,
    cron: Annotated[
        bool, Option("--cron", help="Start those that have work, and end when it is done.")
    ] = False,
    health_dir: HealthDir = None,
    metrics: MetricsAddress = None,
) -> None:
    """Run the configured consumers, and restart any that exits."""
    from bridge.worker.supervisor import Supervisor

    session = session_of(context)
    consumers = session.messenger.settings.messenger.consumers
    if not consumers:
        raise ConfigError("There are no consumers. Add `consumers: {NAME: {transports: [...]}}`.")
    chosen = [
        require_known("consumer", name, consumers) for name in dict.fromkeys(names or consumers)
    ]
    children = [
        child for name in chosen for child in _children(session, name, cron, health_dir, metrics)
    ]
    session.close()
    context.with_resource(serving_for_workers(session, metrics))
    supervisor = Supervisor(children, health_dir)
    if not cron:
        supervisor.keep_running()
    elif not supervisor.run_once():
        raise typer.Exit(1)


@commands.command("stop-workers")
def stop_workers(context: typer.Context) -> None:
    """Ask this project's running workers to finish their messages and exit."""
    from bridge.worker.control_files import request_stop

    runtime_dir = session_of(context).messenger.runtime_dir
    try:
        request_stop(runtime_dir)
    except OSError as error:
        raise ConfigError(
            f"Cannot write in {runtime_dir}: {error.strerror}. Set runtime_dir to a folder "
            "that this user can write and the workers can read."
        ) from None
    print(f"Asked the workers that can read {runtime_dir} to stop.")


def _children(
    session: Session, name: str, cron: bool, health_dir: Path | None, metrics: str | None
) -> list["Child"]:
    from bridge.worker.supervisor import Child, lock_consumer

    messenger = session.messenger
    config = messenger.settings.messenger.consumers[name]
    if cron and not config.cron_run:
        return []
    lock, processes = lock_consumer(messenger.runtime_dir, name, exclusive=cron), config.processes
    if cron:
        queues = messenger.queues_of(config.transports, config.queues) if lock else []
        for source, _ in queues:
            # Until its queue is bound, a consumer would never have any work.
            if source.transport.topology.options.auto_setup:
                source.transport.setup()
        waiting = sum(source.transport.count(queue).ready for source, queue in queues)
        processes = min(processes, waiting)
        if not processes:
            logger.info("%s %s.", name, "has no work" if lock else "is running already")
            if lock:
                lock.close()
    flags = {
        "--limit": config.max_messages,
        "--concurrency": config.concurrency,
        "--queues": ",".join(config.queues),
        "--time-limit": config.time_limit,
        "--memory-limit": config.memory_limit,
        "--handler-timeout": config.handler_timeout,
    }
    arguments = [f"{flag}={value}" for flag, value in flags.items() if value]
    arguments += ["--until-empty"] if cron else []
    children = []
    for number in range(1, processes + 1):
        folder = health_dir and health_dir / f"{name}.{number}"
        probes = [f"--health-dir={folder}"] if folder else []
        probes += [f"--metrics-slot={name.encode().hex()}-{number}"] if metrics else []
        command = session.command("consume", *arguments, *probes, "--", *config.transports)
        children.append(Child(f"{name}.{number}", command, lock, folder))
    return children
