"""Runs a scenario to the end of its quiet phase, and shortens and describes a scenario that fails."""

import re
from collections import Counter

from msgspec.structs import replace
from simulator import checks, faults, healing, hosts, storage  # noqa: F401 (They register their effects.)
from simulator.world import World

from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.roster import effects as roster_fx
from torchtitan_monarch.ft.protocol.roster import events as roster_ev
from torchtitan_monarch.store.events import to_raw

# A collective's timeout, a save's, and a slot's first rests after it was given up all fit in this.
QUIET_SECONDS = 400.0
_COMMITS_TO_PASS = 2
_SHOWN_FIELDS = ("name", "lease", "leases", "request", "problem", "lighthouse", "url", "is_answered")


def new_world(scenario, **options):
    world = World(scenario.settings, **options)
    hosts.start_job(world)
    world.later(0.0, hosts.beat, None)
    world.later(world.settings.quiet_at, faults.end_all, None)
    for fault in scenario.faults:
        faults.plan(world, fault)
    return world


def run(scenario, **options):
    return run_on(new_world(scenario, **options))


def run_on(world):
    """Run until every slot has work in the commits again, or the job is over."""
    deadline = max(world.now, world.settings.quiet_at) + QUIET_SECONDS
    while not world.is_over and not _has_recovered(world):
        if world.now > deadline:
            _require_a_slot_at_rest(world)
            deadline += QUIET_SECONDS / 4
        for _ in range(20):
            if not world.is_over:
                world.advance()
    return world


def _require_a_slot_at_rest(world):
    """Past the deadline, the only excuse for no progress is a slot that is resting, or has just rested."""
    waiting = "there is no roster"
    is_resting = False
    if world.host:
        roster = world.host.machine
        waiting = roster.progress.waiting
        is_resting = any(slot.not_before - roster.now > -QUIET_SECONDS / 4 for slot in roster.slots)
    if world.host and world.host.fleet:
        back_offs = [group.back_off for group in world.host.fleet.groups.values()]
        is_resting |= any(each.not_before - roster.now > -QUIET_SECONDS / 4 for each in back_offs)
    if world.num_commands:
        waiting += f"; {world.num_commands} commands have not returned"
    checks.require(is_resting, 5, f"it has not: {waiting}")


def _has_recovered(world):
    is_settled = world.host is not None and world.host.machine.stop is None and not world.num_commands
    return is_settled and world.full_commits >= _COMMITS_TO_PASS


def failure_of(scenario, **options):
    """Return the error that the scenario ends in, or None if it passes."""
    try:
        run(scenario, **options)
    except Exception as error:
        return error
    return None


def _kind_of(error):
    """Return the error's words without their numbers, so that shortening does not drift to another fault."""
    return error and (type(error), re.sub(r"[\d.]+", "", str(error)))


def shorten(scenario, max_runs=400):
    """Leave out as many faults as possible, while the scenario still fails in the same way."""
    kind = _kind_of(failure_of(scenario))
    size = len(scenario.faults)
    while max_runs > 0:
        size = max(1, size // 2)
        start = 0
        count = len(scenario.faults)
        while start < len(scenario.faults):
            max_runs -= 1
            if max_runs <= 0:
                break
            shorter = replace(scenario, faults=scenario.faults[:start] + scenario.faults[start + size :])
            if _kind_of(failure_of(shorter)) == kind:
                scenario = shorter
            else:
                start += size
        if size == 1 and count == len(scenario.faults):
            break
    return scenario


def report(scenario, num_lines=60):
    """Return the scenario's text, with the end of its trace as comments."""
    trace = []
    error = failure_of(scenario, trace=trace)
    lines = [*_describe(trace)[-num_lines:], f"{type(error).__name__}: {error}" if error else "It passes."]
    return "\n".join([str(scenario), *(f"# {line}" for line in lines)])


def _describe(trace):
    """Return a trace as lines that a person can read. What a node keeps repeating is left out."""
    lines = []
    seen = Counter()
    last_fault_at = 0.0
    for time, who, what in trace:
        words = [word for word in map(_word, what) if word]
        is_idle = len(words) < (
            2 if who.startswith(("p", "worker")) else 1
        )  # A replica's line always has its phase.
        if who == "FAULT" and time > last_fault_at + 1:
            seen = Counter()
            last_fault_at = time
        gist = re.sub(r"\d+", "", " ".join(words)) + who
        seen[gist] += 1
        if not is_idle and (who == "FAULT" or seen[gist] <= 2):
            lines.append(f"{time:8.3f} {who:8} {' '.join(words)}")
    return lines


def _vote(ballot):
    seat = "*" if ballot.has_seat else ""
    return f"{_dotted(ballot.member)}@{_dotted(ballot.parent)}{seat}"


def _dotted(numbers):
    return ".".join(map(str, numbers)) if numbers else "-"


def _word(thing):
    match thing:
        case str():
            return thing
        case (
            ev.ReplicaTick()
            | roster_ev.RosterTick()
            | roster_ev.StatusReceived()
            | fx.ReportStatus()
            | roster_fx.SendOrders()
            | ev.OrdersReceived()
            | roster_ev.StoreReported()
            | roster_fx.SendStoreOrders()
        ):
            return ""
        case ev.QuorumAnswered(_, ballots) if ballots:
            return f"QuorumAnswered({' '.join(map(_vote, ballots))})"
        case roster_fx.Reply(answer):
            return f"Reply({answer.detail[:60]})"
        case roster_ev.RequestReceived(request):
            return type(request).__name__
        case fx.LogEvent(event) | roster_fx.RecordEvent(event):
            name, *values = to_raw(event).values()
            return f"{name}({', '.join(repr(value)[:90] for value in values)})"
    fields = (getattr(thing, name, None) for name in _SHOWN_FIELDS)
    shown = [str(field) for field in fields if field not in (None, "")]
    if failure := getattr(thing, "failure", None):
        shown.append(failure.cause)
    if commit := getattr(thing, "commit", None):
        shown.append(_dotted(commit.commit_index))
    if isinstance(thing, fx.BecomeMember):
        shown.append(_dotted(thing.member))
    return type(thing).__name__ + (f"({', '.join(shown)})" if shown else "")
