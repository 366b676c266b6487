"""Process groups. A collective completes once every member is in it, and each member hears of that alone."""

from simulator import checks
from simulator.world import carries_out

from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev

TIMEOUT_SECONDS = 120.0
_CHANCE_OF_NOTICING = 0.7


@carries_out(fx.Reduce, fx.Confirm)
def _enter(w, p, effect):
    if isinstance(effect, fx.Reduce) and (group := effect.verdict.group) != p.group:
        disband(w, p)
        p.group, p.members = (
            group,
            tuple(ballot.addresses.state[0] for ballot in effect.verdict.group_ballots),
        )
    if isinstance(effect, fx.Reduce):
        is_in_step = p.has_head_start == effect.verdict.keeps_overlapped_reduce
        checks.require(is_in_step, 1, "a reduce would take up an all-reduce that is not its own")
        p.has_head_start = False
    p.collective, p.num_collectives = effect, p.num_collectives + 1
    kind = "break_always" if p.breaks_until > w.now else "break" if "break" in p.pending else None
    if kind:
        p.pending -= {"break"}
        w.strike(kind, p.name)
        p.collective = None
        return _reply(w, p, ev.CollectiveFailed(effect.task, "an injected error", is_own=True))
    if not complete(w, p) and not w.is_timeless:
        p.collective_at = w.now


def complete(w, p):
    members = []
    for name in p.members:
        peer = w.processes.get(name)
        if peer is None or peer.collective is None or peer.paused_until > w.now:
            return False
        if (peer.group, peer.num_collectives) != (p.group, p.num_collectives):
            return False
        members.append(peer)
    if w.cuts and any(until > w.now and _is_inside(link, p.members) for link, until in w.cuts.items()):
        return False
    effects = [member.collective for member in members]
    is_reduce = isinstance(p.collective, fx.Reduce)
    is_agreed = not is_reduce or all(each.verdict.id == effects[0].verdict.id for each in effects)
    if is_reduce and is_agreed:
        checks.on_reduced(members)
        verdict = p.collective.verdict
        sent = zip(members, verdict.group_ballots, strict=True)
        result = (verdict.id, tuple(member.offer for member, ballot in sent if ballot.update))
    for member, effect in zip(members, effects, strict=True):
        member.collective, kind = None, "half_reduce" if is_reduce else "half_commit"
        if not is_agreed:
            _reply(w, member, ev.CollectiveFailed(effect.task, "the members have different verdicts"))
        elif kind in member.pending and len(members) > 1:
            member.pending -= {kind}
            w.strike(kind, member.name)
            _reply(w, member, ev.CollectiveFailed(effect.task, "the connection was reset"))
        elif is_reduce:
            _reply(w, member, ev.Reduced(effect.task), result)
        else:
            _reply(w, member, ev.Confirmed(effect.task))
    return True


def _is_inside(link, names):
    return len(names) > 1 and all(end == "*" or end in names for end in link)


def _reply(w, p, event, result=None):
    w.soon(finish, p, event, result, lane=("collective", p.name))


def finish(w, p, event, result=None):
    if event.task == p.machine.task:
        p.collective, p.prepared = None, result or p.prepared
        w.feed(p, event)


def watch(w, p):
    """On each beat, for a member that is still in a collective."""
    if not complete(w, p) and w.now - p.collective_at > TIMEOUT_SECONDS:
        finish(w, p, ev.CollectiveFailed(p.collective.task, "the collective timed out"))


@carries_out(fx.AbortGroup)
def disband(w, p, _=None):
    for name in p.members:
        peer = w.processes.get(name)
        if peer is None or peer is p or peer.group != p.group or peer.collective is None:
            continue
        if w.random() < _CHANCE_OF_NOTICING and not w.is_cut(p.name, name):
            _reply(w, peer, ev.CollectiveFailed(peer.collective.task, "the connection was closed by a peer"))
    p.group, p.members, p.collective, p.num_collectives = None, (), None, 0
    p.has_head_start = False


@carries_out(fx.Probe)
def _probe(w, p, effect):
    peers = ((peer.member.slot, peer.addresses[0]) for peer in effect.peers)
    lost = tuple(slot for slot, name in peers if name not in w.processes or not w.are_linked(p.name, name))
    w.later(1.0 if lost else 0.01, finish_probe, p, lost)


def finish_probe(w, p, lost):
    w.feed(p, ev.Probed(lost))
