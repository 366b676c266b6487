"""`make simulate`: seeded runs until COUNT faults have struck. See docs/simulator.md."""

import argparse
import functools
import itertools
import multiprocessing
import os
import secrets
import sys
import time
from collections import Counter
from pathlib import Path

from simulator import plans, runs
from simulator.scenario import Scenario

_SEEDS_AT_ONCE = 20
# Results are read in order, so that a seed gives the same totals. A slow batch must not idle the cores.
_BATCHES_AHEAD = 32
_MAX_FAILURES = 20
# So many that two draws almost never share a seed.
_NUM_SEEDS = 10**12


def run_seeds(first):
    """Return the faults that struck, the runs by size, the number of commits, and the seeds that failed."""
    struck = Counter()
    sizes = Counter()
    num_commits = 0
    failed = []
    for seed in range(first, first + _SEEDS_AT_ONCE):
        scenario = plans.scenario_for(seed)
        try:
            world = runs.run(scenario)
        except Exception:
            failed.append(seed)
            continue
        struck += world.struck
        sizes[scenario.settings.replicas] += 1
        num_commits += len(world.history)
    return struck, sizes, num_commits, failed


def simulate(seed, count, num_workers):
    struck = Counter()
    sizes = Counter()
    num_commits = 0
    began = time.monotonic()
    firsts = itertools.count(seed, _SEEDS_AT_ONCE)
    failed = []
    with multiprocessing.Pool(num_workers) as pool:
        begin = functools.partial(pool.apply_async, run_seeds)
        batches = [begin((next(firsts),)) for _ in range(_BATCHES_AHEAD * num_workers)]
        while struck.total() < count and len(failed) < _MAX_FAILURES:
            more, more_sizes, more_commits, more_failed = batches.pop(0).get()
            for each in more_failed:
                print(f"# Seed {each} failed: {runs.failure_of(plans.scenario_for(each))!r}", flush=True)
            failed += more_failed
            struck = struck + more
            sizes = sizes + more_sizes
            num_commits = num_commits + more_commits
            batches.append(begin((next(firsts),)))
    if failed:
        print(runs.report(runs.shorten(plans.scenario_for(failed[0]))))
    for kind, number in struck.most_common():
        print(f"{number:>9} {kind}")
    of_messages = struck["lose"] + struck["delay"] + struck["repeat"]
    print(
        f"{struck.total()} faults ({of_messages} of single messages) in {sizes.total()} runs of "
        f"{min(sizes, default=0)} to {max(sizes, default=0)} replicas, {num_commits} commits, "
        f"{len(failed)} runs failed, {time.monotonic() - began:.0f} s"
    )
    return int(bool(failed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", nargs="?", type=Path, help="run this file instead, and print its trace")
    parser.add_argument("--seed", type=int, help="of the first run; by default a new one is drawn")
    parser.add_argument("--count", type=int, default=1_000_000, help="of faults")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    if args.count < 1 or args.workers < 1:
        parser.error("--count and --workers must be at least 1")
    if args.scenario is None:
        seed = secrets.randbelow(_NUM_SEEDS) if args.seed is None else args.seed
        print(f"# From seed {seed}. To repeat it: make simulate SEED={seed} COUNT={args.count}", flush=True)
        return simulate(seed, args.count, args.workers)
    scenario = Scenario.parse(args.scenario.read_text())
    print(runs.report(scenario, num_lines=sys.maxsize))
    return int(runs.failure_of(scenario) is not None)


if __name__ == "__main__":
    sys.exit(main())
