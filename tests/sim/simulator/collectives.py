"""Process groups. A collective completes once every member is in it, and each member hears of that alone."""

from simulator import checks
from simulator.world import carries_out

from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev

TIMEOUT_SECONDS = 120.0
_CHANCE_OF_NOTICING = 0.7


@carries_out(fx.Reduce, fx.Confirm)
def _enter(world, process, effect):
    if isinstance(effect, fx.Reduce):
        if effect.verdict.group != process.group:
            abort_group(world, process)
            process.group = effect.verdict.group
            process.members = tuple(ballot.addresses.state[0] for ballot in effect.verdict.group_ballots)
        is_in_step = process.has_overlapped_reduce == effect.verdict.keeps_overlapped_reduce
        checks.require(is_in_step, 1, "a reduce would take up an all-reduce that is not its own")
        process.has_overlapped_reduce = False
    process.collective = effect
    process.num_collectives = process.num_collectives + 1
    if process.breaks_until > world.now or "break" in process.pending:
        kind = "break_always" if process.breaks_until > world.now else "break"
        process.pending -= {"break"}
        world.strike(kind, process.name)
        process.collective = None
        return _reply(world, process, ev.CollectiveFailed(effect.task, "an injected error", is_own=True))
    if not complete(world, process) and not world.is_timeless:
        process.collective_at = world.now


def complete(world, process):
    """Complete the process's collective if all members are in it and linked, and return whether it did."""
    members = []
    for name in process.members:
        peer = world.processes.get(name)
        if peer is None or peer.collective is None or peer.paused_until > world.now:
            return False
        if (peer.group, peer.num_collectives) != (process.group, process.num_collectives):
            return False
        members.append(peer)
    if any(until > world.now and _is_inside(link, process.members) for link, until in world.cuts.items()):
        return False
    effects = [member.collective for member in members]
    is_reduce = isinstance(process.collective, fx.Reduce)
    is_agreed = not is_reduce or all(each.verdict.id == effects[0].verdict.id for each in effects)
    if is_reduce and is_agreed:
        checks.on_reduced(members)
        verdict = process.collective.verdict
        sent = zip(members, verdict.group_ballots, strict=True)
        result = (verdict.id, tuple(member.offer for member, ballot in sent if ballot.update))
    for member, effect in zip(members, effects, strict=True):
        member.collective = None
        kind = "half_reduce" if is_reduce else "half_commit"
        if not is_agreed:
            _reply(world, member, ev.CollectiveFailed(effect.task, "the members have different verdicts"))
        elif kind in member.pending and len(members) > 1:
            member.pending -= {kind}
            world.strike(kind, member.name)
            _reply(world, member, ev.CollectiveFailed(effect.task, "the connection was reset"))
        elif is_reduce:
            _reply(world, member, ev.Reduced(effect.task), result)
        else:
            _reply(world, member, ev.Confirmed(effect.task))
    return True


def _is_inside(link, names):
    return len(names) > 1 and all(end == "*" or end in names for end in link)


def _reply(world, process, event, result=None):
    world.soon(finish, process, event, result, channel=("collective", process.name))


def finish(world, process, event, result=None):
    if event.task == process.machine.task:
        process.collective = None
        process.prepared = result or process.prepared
        world.feed(process, event)


def watch(world, process):
    """Try again to complete a member's collective, or time it out. This is called once in each pulse."""
    if not complete(world, process) and world.now - process.collective_at > TIMEOUT_SECONDS:
        finish(world, process, ev.CollectiveFailed(process.collective.task, "the collective timed out"))


@carries_out(fx.AbortGroup)
def abort_group(world, process, _=None):
    """Leave the process group. A peer that is in a collective may or may not notice."""
    for name in process.members:
        peer = world.processes.get(name)
        if peer is None or peer is process or peer.group != process.group or peer.collective is None:
            continue
        if world.random() < _CHANCE_OF_NOTICING and not world.is_cut(process.name, name):
            _reply(
                world, peer, ev.CollectiveFailed(peer.collective.task, "the connection was closed by a peer")
            )
    process.group = None
    process.members = ()
    process.collective = None
    process.num_collectives = 0
    process.has_overlapped_reduce = False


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
