"""`make chaos ARGS="redis --seed 7"`. Exits with 1 if a confirmed message is lost."""

import argparse
import sys
import time
from pathlib import Path

from chaos import trial
from chaos.scenarios import SCENARIOS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("scenarios", nargs="*", help=f"By default, all of: {', '.join(SCENARIOS)}")
parser.add_argument("--count", type=int, default=50_000, help="Confirmed messages in each.")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--rounds", type=int, default=2, help="How often each fault strikes.")
parser.add_argument("--ack-first", action="store_true", help="The control, which must lose some.")
parser.add_argument("--keep", type=Path, metavar="DIR", help="Keep the journals and logs there.")
arguments = parser.parse_args()
if unknown := set(arguments.scenarios) - set(SCENARIOS):
    parser.error(f"There is no scenario {', '.join(unknown)}. See --help.")

COLUMNS = [*trial.Result._fields, "seconds"]
print(f"{'scenario':<22}", *(f"{title:>14}" for title in COLUMNS))
has_failed = False
for name in arguments.scenarios or SCENARIOS:
    started, folder = time.monotonic(), arguments.keep and arguments.keep.absolute() / name
    if folder:
        folder.mkdir(parents=True)
    settings = {"seed": arguments.seed, "rounds": arguments.rounds, "keep_in": folder}
    try:
        result = trial.run(name, arguments.count, acks_first=arguments.ack_first, **settings)
    except Exception as error:
        has_failed = True
        print(f"{name:<22} failed: {error}", flush=True)
        continue
    figures = [*result, round(time.monotonic() - started)]
    print(f"{name:<22}", *(f"{figure:>14,}" for figure in figures), flush=True)
    has_failed |= bool(result.lost)
sys.exit(has_failed)
