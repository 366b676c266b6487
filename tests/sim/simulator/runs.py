"""Runs a scenario to the end of its quiet phase, and shortens one that fails."""

import re

from msgspec.structs import replace
from simulator import checks, faults, healing, hosts, storage  # noqa: F401 (They register their effects.)
from simulator.tracing import describe
from simulator.world import World

# A collective's timeout, a save's, and a slot's first rests after it was given up all fit in this.
QUIET_SECONDS = 400.0
_COMMITS_TO_PASS = 2


def new_world(scenario, **options):
    w = World(scenario.settings, **options)
    hosts.start_job(w)
    w.later(0.0, hosts.beat, None)
    w.later(w.settings.quiet_at, faults.end_all, None)
    for fault in scenario.faults:
        faults.plan(w, fault)
    return w


def run(scenario, **options):
    return run_on(new_world(scenario, **options))


def run_on(w):
    """Until every slot has work in the commits again, or the job is over."""
    deadline = max(w.now, w.settings.quiet_at) + QUIET_SECONDS
    while not w.is_over and not _has_recovered(w):
        if w.now > deadline:
            rests = [slot.not_before - w.host.machine.now for slot in w.host.machine.slots] if w.host else []
            waiting = w.host.machine.progress.waiting if w.host else "there is no roster"
            waiting += f"; {w.num_commands} commands have not returned" if w.num_commands else ""
            checks.require(max(rests, default=-1e9) > -QUIET_SECONDS / 4, 5, f"it has not: {waiting}")
            deadline += QUIET_SECONDS / 4
        for _ in range(20):
            if not w.is_over:
                w.advance()
    return w


def _has_recovered(w):
    is_settled = w.host is not None and w.host.machine.stop is None and not w.num_commands
    return is_settled and w.full_commits >= _COMMITS_TO_PASS


def failure_of(scenario, **options):
    try:
        run(scenario, **options)
    except Exception as error:
        return error
    return None


def _kind_of(error):
    """Its words without their numbers, so that shortening does not drift to another fault."""
    return error and (type(error), re.sub(r"[\d.]+", "", str(error)))


def shorten(scenario, max_runs=400):
    """Leave out as many faults as possible, while it still fails in the same way."""
    kind, size = _kind_of(failure_of(scenario)), len(scenario.faults)
    while max_runs > 0:
        size, start, count = max(1, size // 2), 0, len(scenario.faults)
        while start < len(scenario.faults) and (max_runs := max_runs - 1) > 0:
            shorter = replace(scenario, faults=scenario.faults[:start] + scenario.faults[start + size :])
            if _kind_of(failure_of(shorter)) == kind:
                scenario = shorter
            else:
                start += size
        if size == 1 and count == len(scenario.faults):
            break
    return scenario


def report(scenario, num_lines=60):
    """The scenario, with the end of its trace as comments."""
    trace = []
    error = failure_of(scenario, trace=trace)
    lines = [*describe(trace)[-num_lines:], f"{type(error).__name__}: {error}" if error else "It passes."]
    return "\n".join([str(scenario), *(f"# {line}" for line in lines)])
