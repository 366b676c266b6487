"""A replica's course through a job. It sees digests, norms and token counts, and never a tensor."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import outliers
from torchtitan_monarch.ft.protocol.messages import Failure, FetchReport, Trouble, Unsaved
from torchtitan_monarch.ft.protocol.replica import answers, duties, moves, pacing
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica.moves import Out
from torchtitan_monarch.ft.protocol.replica.state import COLLECTIVE, Heal, ReplicaState

_FETCH_AGAIN_SECONDS = 1.0
_SAVE_AGAIN_SECONDS = 5.0
_UNREACHABLE_SECONDS = 5.0
# A request that was sent before the heartbeats failed may be lost, or its answer may be on the way.
_ANSWER_SECONDS = 2.0
_MAX_TRIES_ALONE = 3


def step(s: ReplicaState, event: ev.ReplicaEvent, now: float) -> tuple[ReplicaState, list[fx.ReplicaEffect]]:
    out: Out = []
    s = replace(s, clock=s.clock.at(now))
    if not isinstance(event, ev.TaskResult) or event.task == s.task:
        s = _HANDLERS[type(event)](s, event, out)
    s = pacing.keep_pace(duties.reconsider(s, out), out)
    if (lighthouse := s.lighthouse) != s.attended:
        if s.ballot is not None and not any(isinstance(effect, fx.RequestQuorum) for effect in out):
            s = moves.ask(moves.withdraw(s, out), out)
        out.insert(0, fx.SendHeartbeats(lighthouse))
        s = replace(s, attended=lighthouse, lighthouse_lost_at=None)
    return _report(s, out), out


def _report(s: ReplicaState, out: Out) -> ReplicaState:
    """At once if the roster may need to act on the change, and otherwise with the next pulse."""
    news = (
        s.commit_index, s.member, s.renounced, s.orders.roster, s.orders.serial, s.doubt, s.withdrawn, s.saved,
        s.unsaved, s.last_epoch, s.trouble, s.failure, s.ending, s.phase if s.heal else None,
        s.rules.has_uneven_rounds and s.phase == "training", s.digest,
    )  # fmt: skip
    if news == s.reported and s.now - s.reported_at < s.rules.pulse_seconds:
        return s
    out.append(fx.ReportStatus(s.status()))
    return replace(s, reported=news, reported_at=s.now)


def _on_tick(s: ReplicaState, event: ev.ReplicaTick, out: Out) -> ReplicaState:
    return s


def _on_told(s: ReplicaState, event: ev.OrdersReceived, out: Out) -> ReplicaState:
    orders, view = event.orders, event.orders.view
    is_same_roster = orders.roster == s.orders.roster
    if is_same_roster and orders.serial <= s.orders.serial:
        return replace(s, told_at=s.now)
    if orders.is_renewal:  # A late one, from a roster that has been replaced.
        return s
    has_new_roster = s.has_new_roster or (bool(s.orders.roster) and not is_same_roster)
    if not is_same_roster:
        s = replace(s, saves_met=0 if s.orders.roster else view.saves_asked)
    s = replace(
        s, orders=orders, told_at=s.now, has_new_roster=has_new_roster, epoch=max(s.epoch, view.epoch)
    )
    newer = {slot: member for slot, member in view.excused.items() if not s.is_excused(member)}
    if view.epoch < s.epoch or not view.epoch:
        # A roster with no epoch yet cannot let it go on without others, but it can take its own seat.
        newer = {slot: member for slot, member in newer.items() if s.member and slot == s.member.slot}
    return replace(s, excused=s.excused | newer) if newer else s


def _on_roster_died(s: ReplicaState, event: ev.RosterDied, out: Out) -> ReplicaState:
    return s if s.orphaned_at is not None else replace(s, orphaned_at=s.now)


def _on_notified(s: ReplicaState, event: ev.PreemptionNoticed, out: Out) -> ReplicaState:
    return replace(s, has_notice=True)


def _on_crashed(s: ReplicaState, event: ev.Crashed, out: Out) -> ReplicaState:
    return s if s.phase in ("parked", "rescuing", "ended") else moves.park(s, out, event.failure)


def _on_heartbeat(s: ReplicaState, event: ev.HeartbeatChanged, out: Out) -> ReplicaState:
    if not event.is_answered:
        return s if s.lighthouse_lost_at is not None else replace(s, lighthouse_lost_at=s.now)
    if s.lighthouse_lost_at is None:
        return s
    return replace(s, lighthouse_lost_at=None, ask_again_at=s.now + _ANSWER_SECONDS)


def _on_probed(s: ReplicaState, event: ev.Probed, out: Out) -> ReplicaState:
    if s.proposal is None or s.phase not in (*COLLECTIVE, "voting"):
        return s
    since = {slot: s.unreachable_since.get(slot, s.now) for slot in event.unreachable}
    lasting = tuple(slot for slot, first in since.items() if s.now - first >= _UNREACHABLE_SECONDS)
    trouble = replace(s.trouble or Trouble(members=s.proposal.verdict.member_set), unreachable=lasting)
    return replace(s, unreachable_since=since, trouble=trouble if lasting or s.trouble else None)


def _on_published(s: ReplicaState, event: ev.Published, out: Out) -> ReplicaState:
    return replace(s, saved=event.commit_index, saved_step=event.step) if event.commit_index > s.saved else s


def _on_save_failed(s: ReplicaState, event: ev.SaveFailed, out: Out) -> ReplicaState:
    return replace(s, unsaved=event.unsaved)


def _on_started(s: ReplicaState, event: ev.EpochOpened, out: Out) -> ReplicaState:
    if (commit := event.commit) is None:
        return moves.stand_by(replace(s, last_epoch=max(s.last_epoch, event.last_epoch)))
    if s.head is None:
        s = replace(s, saved=commit.commit_index, saved_step=commit.step)
    else:
        out.append(fx.RewindToCommit())  # It goes on from its own copy, and may have trained past that.
    s = replace(s, head=commit, heal=None, is_used=True, others_renounced=frozenset())
    if s.has_seat:
        return moves.go_on(s, out)
    return moves.stand_by(moves.renounce(s, out, "stale", commit.commit_index))


def _on_fetched(s: ReplicaState, event: ev.Fetched, out: Out) -> ReplicaState:
    assert s.heal is not None
    heal = replace(s.heal, donors=(), last_fetch=FetchReport(event.task, event.tries))
    commit = event.commit
    s = replace(s, head=commit, is_used=s.is_used or event.has_written, others_renounced=frozenset())
    s = replace(s, renounced=max(s.renounced, s.commit_index))
    if event.problem:
        s = replace(s, heal=replace(heal, num_failures=heal.num_failures + 1))
        return replace(moves.stand_by(s, _FETCH_AGAIN_SECONDS), waits_for=f"a donor: {event.problem}")
    s = replace(s, heal=replace(heal, num_fetches=heal.num_fetches + 1, num_failures=0))
    if event.followed is not None:
        return moves.go_on(replace(s, followed=event.followed), out, is_joining=True)
    if commit is None:
        return moves.stand_by(s)
    out.append(fx.RewindToCommit())
    return moves.go_on(s, out, is_joining=True)


def _on_offered(s: ReplicaState, event: ev.Offered, out: Out) -> ReplicaState:
    assert s.base is not None and s.sync is not None
    if not event.is_intact:
        return moves.drop_corrupt_state(s, out)
    if (update := event.update) is not None:
        known = [s.base.reference_norms.get(fragment) for fragment in s.sync.fragments]
        sizes = zip(known, update.lr_sums, update.usual_norms, strict=True)
        usual = tuple((last and outliers.scaled(last, lr_sum)) or guess for last, lr_sum, guess in sizes)
        update = replace(update, usual_norms=usual)
    return moves.ask(replace(moves.enter(s, "voting"), update=update), out)


def _on_ran_out(s: ReplicaState, event: ev.DataRanOut, out: Out) -> ReplicaState:
    assert s.head is not None
    out.append(fx.RewindToCommit())
    return moves.close(replace(s, head=replace(s.head, data_end_step=s.head.step)), out)


def _on_reduced(s: ReplicaState, event: ev.Reduced, out: Out) -> ReplicaState:
    assert s.proposal is not None
    is_alone = len(s.proposal.verdict.group_ballots) == 1
    s = replace(s, proposal=replace(s.proposal, is_prepared=True), phase="confirming", task=s.task + 1)
    if is_alone:
        return moves.commit(s, out)
    out.append(fx.Confirm(s.task))
    return s


def _on_confirmed(s: ReplicaState, event: ev.Confirmed, out: Out) -> ReplicaState:
    return moves.commit(s, out)


def _on_broke(s: ReplicaState, event: ev.CollectiveFailed, out: Out) -> ReplicaState:
    assert s.proposal is not None
    if len(s.proposal.verdict.group_ballots) == 1 and s.trouble and s.trouble.tries + 1 >= _MAX_TRIES_ALONE:
        detail = f"The sync at step {s.proposal.commit.step} keeps failing: {event.detail}"
        return moves.park(s, out, Failure(cause="exception", detail=detail, step=s.proposal.commit.step))
    return duties.retry(s, out, event.detail, is_own=event.is_own)


def _on_applied(s: ReplicaState, event: ev.Applied, out: Out) -> ReplicaState:
    assert s.proposal is not None
    verdict, head = s.proposal.verdict, replace(s.proposal.commit, digest=event.digest)
    if s.followed is not None:
        donors = tuple(donor for donor in verdict.donors if not s.is_excused(donor.member))
        s = replace(s, trouble=None, unreachable_since={})
        return moves.fetch(s, out, donors, yields=True) if donors else moves.announce(s, out)
    saves = moves.is_save_due(s, head.step) and verdict.writer == s.member
    if s.update is None:
        out.append(fx.RewindToCommit())
    else:
        s = replace(s, num_rejections=0, progress_step=head.step if s.update.new_tokens else s.progress_step)
    s = replace(s, head=head, heal=None, trouble=None, unreachable_since={}, others_renounced=frozenset())
    s = replace(s, saves_met=max(s.saves_met, verdict.wants_save))
    if head.stops or s.is_complete:
        return moves.close(s, out)
    if saves:
        out.append(fx.Snapshot(head))
        s = replace(s, snapshot=head.commit_index)
    if not head.is_winding_up and any(b.is_leaving and b.member == s.member for b in verdict.members):
        detail = f"it had notice, and left at step {head.step} with its work committed"
        return moves.park(moves.release(s, out, True), out, Failure(cause="preempted", detail=detail))
    is_steady = (
        s.rules.is_per_step and s.group is not None and 1 < len(verdict.updates) == len(verdict.members)
    )
    return moves.go_on(
        s, out, overlap_divisor=verdict.divisor if is_steady and not verdict.excluded else None
    )


def _on_checked(s: ReplicaState, event: ev.Checked, out: Out) -> ReplicaState:
    assert s.head is not None
    if not event.is_intact:
        return moves.drop_corrupt_state(s, out)
    head = replace(s.head, digest=event.digest)
    return moves.ask(replace(s, head=head, checked_at=s.now), out)


def _on_examined(s: ReplicaState, event: ev.Examined, out: Out) -> ReplicaState:
    return replace(s, examined=event.digest)


def _on_saved(s: ReplicaState, event: ev.Saved, out: Out) -> ReplicaState:
    assert s.head is not None
    head, is_rescue = s.head, s.phase == "rescuing"
    if not event.problem:
        if s.sets_aside:  # The copy is safe, and nobody may go on from it.
            return replace(s, phase="parked", head=None, heal=Heal("stale"))
        if is_rescue:
            return replace(s, phase="parked", saved=head.commit_index, saved_step=head.step)
        return moves.ask(replace(moves.enter(s, "closing"), has_saved_last=True), out)
    if event.is_hopeless:
        failure = Failure(cause="exception", detail=f"Its state cannot be saved: {event.problem}")
        if not s.sets_aside:  # It may only be that its epoch is over.
            return moves.rescue(replace(moves.park(s, out, failure), sets_aside=True), out, 0.0)
        return moves.park(replace(s, head=None, heal=Heal("corrupt")), out, failure)
    s = replace(s, unsaved=Unsaved(commit_index=head.commit_index, step=head.step, detail=event.problem))
    if s.now - s.since > s.rules.outage_seconds:
        detail = f"The checkpoint of step {head.step} could not be written: {event.problem}"
        return moves.park(
            replace(s, failure=None, has_tried_rescue=True), out, Failure(cause="fatal", detail=detail)
        )
    s = replace(s, waits_for=f"storage that takes the checkpoint of step {head.step} ({event.problem})")
    if is_rescue:
        return moves.rescue(s, out, _SAVE_AGAIN_SECONDS)
    out.append(fx.SaveLast(s.task + 1, head, s.is_complete, _SAVE_AGAIN_SECONDS))
    return replace(s, task=s.task + 1)


_HANDLERS: dict[type, Callable[[ReplicaState, Any, Out], ReplicaState]] = {
    ev.ReplicaTick: _on_tick,
    ev.OrdersReceived: _on_told,
    ev.RosterDied: _on_roster_died,
    ev.PreemptionNoticed: _on_notified,
    ev.Crashed: _on_crashed,
    ev.HeartbeatChanged: _on_heartbeat,
    ev.Probed: _on_probed,
    ev.Published: _on_published,
    ev.SaveFailed: _on_save_failed,
    ev.EpochOpened: _on_started,
    ev.Fetched: _on_fetched,
    ev.Offered: _on_offered,
    ev.DataRanOut: _on_ran_out,
    ev.QuorumAnswered: answers.on_answered,
    ev.Reduced: _on_reduced,
    ev.Confirmed: _on_confirmed,
    ev.CollectiveFailed: _on_broke,
    ev.Applied: _on_applied,
    ev.Checked: _on_checked,
    ev.Examined: _on_examined,
    ev.Saved: _on_saved,
}
