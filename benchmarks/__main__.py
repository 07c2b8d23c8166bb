"""`make bench ARGS="dispatch --on redis"`. The cases of a suite take turns; medians count."""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.run import Run
from benchmarks.suites import ALL, PEERS, SUITES
from tests.support.servers import SERVERS

EMBEDDED = {
    "memory": "in-memory://",
    "sqlite": "sqlite:///{}/broker.db",
    "filesystem": "filesystem://{}/queues",
}


def measure(suite, broker, rounds):
    figures = {title: [] for title in suite.cases}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if broker in EMBEDDED:
            dsn = EMBEDDED[broker].format(folder)
        else:
            dsn = stack.enter_context(SERVERS[broker]()).dsn
        for _ in range(rounds):
            for title, case in suite.cases.items():
                figures[title].append(case(Run(dsn, folder)))
    return {title: statistics.median(values) for title, values in figures.items()}


def show(name, broker, medians, unit):
    print(f"{name} on {broker}")
    first, reference = next(iter(medians.items()))
    for title, median in medians.items():
        figure = f"{median:,.0f}" if median >= 100 else f"{median:.2f}"
        ratio = f"ours is {reference / median:.2f}x" if first == "ours" else ""
        ratio = ratio or (f"{median / reference:.2f}x" if unit.endswith("/s") else "")
        print(f"  {title:<32}{figure:>10} {unit:<7}{'' if title == first else ratio}", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "suites", nargs="*", help=f"By default, the peers. Or: all, {', '.join(SUITES)}"
)
parser.add_argument("--on", choices=ALL, action="append", help="Only this broker. May be repeated.")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--chart", metavar="FILE", help="Draw ours against the peers.")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - {"all", *SUITES}:
    parser.error(f"There is no suite {', '.join(unknown)}. See --help.")
results = {}
for name in SUITES if "all" in arguments.suites else arguments.suites or PEERS:
    for broker in SUITES[name].brokers:
        if broker in (arguments.on or [broker]):
            results[name] = measure(SUITES[name], broker, arguments.rounds)
            show(name, broker, results[name], SUITES[name].unit)
if arguments.chart:
    from benchmarks.chart import draw

    draw({name: results[name] for name in results if name in PEERS}, arguments.chart)
