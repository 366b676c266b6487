"""Process groups. A collective completes once every member is in it, and each member hears of that alone.

With a sync at every step there is also the workers' group, which carries token counts and ballots. Gradients
are then summed in place, so a sum that has begun spoils them unless it completes.
"""

import math

from simulator import checks, trainer
from simulator.nodes import Collective
from simulator.world import carries_out

from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev

TIMEOUT_SECONDS = 120.0
_CHANCE_OF_NOTICING = 0.7


@carries_out(fx.Reduce)
def _reduce(world, process, effect):
    if effect.verdict.group != process.group:
        _leave_process_group(world, process)
        process.group = effect.verdict.group
        process.members = tuple(ballot.addresses.state[0] for ballot in effect.verdict.group_ballots)
    if world.rules.is_per_step and effect.member in effect.verdict.updates:
        checks.require(process.gradients == "own", 1, "gradients that a sum had spoilt were reduced")
        process.gradients = "sent"
    _enter(world, process, Collective("reduce", effect))


@carries_out(fx.Confirm)
def _confirm(world, process, effect):
    _enter(world, process, Collective("barrier", effect))


@carries_out(fx.GatherBallots)
def _gather(world, process, effect):
    _enter(world, process, Collective("ballots", effect))


@carries_out(fx.ReduceAndConfirm)
def _reduce_and_confirm(world, process, effect):
    is_own = process.gradients == "sent" and effect.verdict.group == process.group
    checks.require(is_own, 1, "a fast step took up a sum that its backward pass had not begun")
    process.fast_sum = effect
    _enter(world, process, Collective("reduce", effect))


def exchange_counts(world, process, effect):
    """Begin a shared step, in a new group if the step names one. The trainer goes on once all have come."""
    if process.workers != effect.workers:
        _leave_workers_group(world, process)
        process.workers = effect.workers
    _enter(world, process, Collective("counts", effect))


def _enter(world, process, collective):
    process.collective = collective
    if collective.is_among_workers:
        process.num_exchanges = process.num_exchanges + 1
    else:
        process.num_collectives = process.num_collectives + 1
    if process.breaks_until > world.now or "break" in process.pending:
        kind = "break_always" if process.breaks_until > world.now else "break"
        process.pending -= {"break"}
        world.strike(kind, process.name)
        process.collective = None
        return _fail(world, process, collective, "an injected error", is_own=True)
    if not complete(world, process) and not world.is_timeless:
        process.collective_at = world.now


def _place(process, is_among_workers):
    """Return the group that the process has open, and how many collectives it has entered there."""
    if is_among_workers:
        return process.workers and process.workers.group, process.num_exchanges
    return process.group, process.num_collectives


def _peers(world, process, is_among_workers):
    """Return the processes at the group's ranks, with None for one that is dead or has yet to connect."""
    if not is_among_workers:
        return [world.processes.get(name) for name in process.members]
    if process.workers is None:
        return []
    connected = {peer.slot: peer for peer in world.processes.values() if peer.workers == process.workers}
    return [connected.get(slot) for slot in process.workers.slots]


def complete(world, process):
    """Complete the process's collective if all members are in it and linked, and return whether it did."""
    kind = process.collective.kind
    is_among_workers = process.collective.is_among_workers
    place = _place(process, is_among_workers)
    members = _peers(world, process, is_among_workers)
    for peer in members:
        if peer is None or peer.collective is None or peer.paused_until > world.now:
            return False
        if peer.collective.is_among_workers != is_among_workers or _place(peer, is_among_workers) != place:
            return False
    names = [member.name for member in members]
    if not members or any(
        until > world.now and _is_inside(link, names) for link, until in world.cuts.items()
    ):
        return False
    collectives = [member.collective for member in members]
    checks.require({each.kind for each in collectives} == {kind}, 1, "a group is out of step")
    is_agreed = kind != "reduce" or len({each.effect.verdict.id for each in collectives}) == 1
    result = _result_of(kind, members) if is_agreed else None
    fault = "half_commit" if kind == "barrier" else "half_reduce"
    for member, collective in zip(members, collectives, strict=True):
        member.collective = None
        if not is_agreed:
            _fail(world, member, collective, "the members have different verdicts")
        elif fault in member.pending and len(members) > 1 and (not is_among_workers or world.random() < 0.3):
            member.pending -= {fault}
            world.strike(fault, member.name)
            _fail(world, member, collective, "the connection was reset")
        else:
            world.soon(succeed, member, collective, result, channel=("collective", member.name))
    return True


def _result_of(kind, members):
    if kind == "ballots":
        return tuple(member.collective.effect.ballot for member in members)
    if kind == "barrier":
        return max(member.sum_norm for member in members)
    if kind == "reduce":
        checks.on_reduced(members)
        verdict = members[0].collective.effect.verdict
        sent = zip(members, verdict.group_ballots, strict=True)
        return verdict.id, tuple(member.offer for member, ballot in sent if ballot.update)
    return None


def _is_inside(link, names):
    return len(names) > 1 and all(end == "*" or end in names for end in link)


def succeed(world, process, collective, result):
    """The process learns that its collective is complete."""
    kind, effect = collective
    if kind == "counts":
        return trainer.begin_passes(world, process, effect)
    if effect.task != process.machine.task or process.answered == effect.task:
        return
    is_fast = isinstance(effect, fx.ReduceAndConfirm)
    if kind == "ballots":
        _answer(world, process, ev.QuorumAnswered(effect.task, result))
    elif kind == "barrier":
        _answer(world, process, ev.Confirmed(effect.task, result if is_fast else 0.0))
    else:
        process.prepared = result
        process.gradients = "summed"
        if not is_fast:
            return _answer(world, process, ev.Reduced(effect.task))
        norms = [work.norm for work in result[1]]
        is_sound = process.held.is_intact and not any(map(math.isnan, norms))
        process.sum_norm = max(norms) if is_sound else math.inf
        if process.cancelled != effect.task:  # The barrier does not wait for the machine.
            _enter(world, process, Collective("barrier", effect))


def _fail(world, process, collective, detail, is_own=False):
    world.soon(fail, process, collective, detail, is_own, channel=("collective", process.name))


def fail(world, process, collective, detail="the connection was reset", is_own=False):
    """The process learns that its collective has failed, or gives it up."""
    kind, effect = collective
    if kind == "counts":
        if process.running_effect is effect and process.counted != effect.task:
            process.collective = None
            trainer.finish(world, process, ev.CollectiveFailed(effect.task, detail, is_own))
    elif effect.task == process.machine.task and process.answered != effect.task:
        holds_sum = isinstance(effect, fx.ReduceAndConfirm) and process.gradients == "summed"
        held_norm = process.sum_norm if holds_sum else None
        _answer(world, process, ev.CollectiveFailed(effect.task, detail, is_own, held_norm))


def _answer(world, process, event):
    process.collective = None
    process.answered = event.task
    world.feed(process, event)


def watch(world, process):
    """Try again to complete a member's collective, or time it out. This is called once in each pulse."""
    if not complete(world, process) and world.now - process.collective_at > TIMEOUT_SECONDS:
        fail(world, process, process.collective, "the collective timed out")


@carries_out(fx.Cancel)
def _cancel(world, process, effect):
    """A collective that is cancelled fails here, unless it has completed already."""
    process.cancelled = effect.task
    collective = process.collective
    if collective is not None and collective.effect.task == effect.task:
        process.collective = None
    elif process.fast_sum is not None and process.fast_sum.task == effect.task:
        collective = Collective("reduce", process.fast_sum)
    else:
        return
    if isinstance(collective.effect, fx.Train | fx.ReduceAndConfirm):
        _fail(world, process, collective, "it was cancelled")


@carries_out(fx.AbortGroup)
def _abort_group(world, process, effect):
    if effect.group == process.group:
        _leave_process_group(world, process)
    elif process.workers is not None and effect.group == process.workers.group:
        _leave_workers_group(world, process)


def leave_groups(world, process):
    _leave_process_group(world, process)
    _leave_workers_group(world, process)


def _leave_process_group(world, process):
    _close_connections(world, process, is_among_workers=False)
    process.group = None
    process.members = ()
    process.num_collectives = 0


def _leave_workers_group(world, process):
    _close_connections(world, process, is_among_workers=True)
    process.workers = None
    process.num_exchanges = 0


def _close_connections(world, process, is_among_workers):
    """A peer that is in a collective may or may not notice."""
    group, _ = _place(process, is_among_workers)
    for peer in _peers(world, process, is_among_workers):
        if peer is None or peer.collective is None or peer.collective.is_among_workers != is_among_workers:
            continue
        if peer is process:
            process.collective = None
        elif _place(peer, is_among_workers)[0] != group or world.is_cut(process.name, peer.name):
            continue
        elif world.random() < _CHANCE_OF_NOTICING:
            _fail(world, peer, peer.collective, "the connection was closed by a peer")


@carries_out(fx.Probe)
def _probe(world, process, effect):
    peers = ((peer.member.slot, peer.addresses[0]) for peer in effect.peers)
    lost = tuple(
        slot
        for slot, name in peers
        if name not in world.processes or not world.are_linked(process.name, name)
    )
    world.later(1.0 if lost else 0.01, finish_probe, process, lost)


def finish_probe(world, process, lost):
    world.feed(process, ev.Probed(lost))
