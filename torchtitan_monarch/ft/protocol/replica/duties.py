"""What a replica must do because of the roster's orders or the time, whatever event came last."""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.messages import Donor, Failure, Phase, Start, Trouble
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import moves
from torchtitan_monarch.ft.protocol.replica.moves import Out
from torchtitan_monarch.ft.protocol.replica.state import COLLECTIVE, Heal, ReplicaState
from torchtitan_monarch.store import events

# With the roster given up, the members have this long to reach a sync and stop together.
STOP_TOGETHER_SECONDS = 20.0
_FINISH_SECONDS = 10.0
_PROBE_SECONDS = 3.0
_MAX_PROBED_PEERS = 8
_MAX_RETRY_DELAY_SECONDS = 1.0

_UNINTERRUPTED: tuple[Phase, ...] = ("restoring", "committing", "saving")
_ROSTER_LOST = Failure(cause="outage", detail="The controller is gone, so the replicas have saved and ended.")


def reconsider(s: ReplicaState, out: Out) -> ReplicaState:
    orders = s.orders
    if orders.is_disputed and not s.is_disputed:
        s = replace(s, is_disputed=True)
    if s.phase == "ended" or (s.phase == "rescuing" and orders.quit is None):
        return s
    if s.orphaned_at is None and s.is_roster_away and s.now - s.told_at > s.rules.outage_seconds:
        s = replace(s, orphaned_at=s.now)
    if orders.quit is not None:
        return moves.end(s, out, "stopped" if orders.quit.cause == "preempted" else "failed", orders.quit)
    if orders.view.ending is not None and s.phase != "saving":
        return moves.end(s, out, orders.view.ending, ends_job=True)
    if s.phase != "parked" and (reason := _reason_to_park(s)):
        if s.phase == "fetching":
            s = _cancel_fetch(s, out)
            assert s.heal is not None
            if s.now - s.heal.cancelled_at < _FINISH_SECONDS:
                return s  # Only its result tells whether the replica holds a whole copy.
        s = moves.park(s, out, reason)
    if s.phase == "parked":
        return _leave_safely(s, out)

    if s.phase == "fetching":
        return _watch_fetch(s, out)
    if s.phase in _UNINTERRUPTED:
        return s
    if s.phase != "standby" and _is_left_behind(s):
        s = moves.stand_by(moves.renounce(s, out, "stale", s.commit_index))
    if s.phase == "standby":
        return _seek_state(s, out)
    if s.phase in COLLECTIVE:
        return _watch_collective(s, out)
    if s.phase == "training" and s.overlap_divisor and s.head and len(s.awaited) < len(s.head.members):
        s = moves.disband(s, out)  # On a GPU, a collective that waits for the dead can hold up the step.
    if s.doubt is not None and s.doubt == orders.decided:
        return moves.commit(s, out)
    if s.ballot is not None and s.ballot.has_seat and s.lighthouse_lost_at is not None and s.is_check_overdue:
        return moves.check(moves.withdraw(s, out), out)
    if s.ballot is not None and s.now >= s.ask_again_at:
        return moves.ask(moves.withdraw(s, out), out)
    return s


def retry(s: ReplicaState, out: Out, detail: str, *, is_own: bool = False) -> ReplicaState:
    """A sync is retried with the same update, and never skipped."""
    assert s.proposal is not None
    last = s.trouble or Trouble(members=s.proposal.verdict.member_set)
    trouble = replace(last, tries=last.tries + 1, own_errors=last.own_errors + is_own)
    if is_own or not last.own_errors:
        trouble = replace(trouble, detail=detail)
    out.append(fx.LogEvent(events.SyncRetriedEvent(step=s.proposal.commit.step, detail=detail)))
    s = replace(moves.withdraw(s, out), phase="voting", trouble=trouble, num_retries=s.num_retries + 1)
    return moves.ask(s, out, min(0.1 * last.tries, _MAX_RETRY_DELAY_SECONDS))


def _reason_to_park(s: ReplicaState) -> Failure | None:
    if s.orders.rescue or s.orders.examine:
        if s.phase == "committing" and s.now - s.since < _FINISH_SECONDS:
            return None  # Or the commit would be applied and recorded, and its parent saved.
        return Failure(cause="rescue", detail="the roster had it save and end")
    if s.phase == "saving":
        return None
    if s.is_leaving and s.heal is not None and s.phase not in (*COLLECTIVE, "committing"):
        return Failure(cause="preempted", detail="it had notice before it had joined")
    if s.orphaned_at is not None and (s.heal is not None or s.now - s.orphaned_at > STOP_TOGETHER_SECONDS):
        return _ROSTER_LOST
    return None


def _leave_safely(s: ReplicaState, out: Out) -> ReplicaState:
    """The roster knows whether this is the last copy. While it is away, assume so."""
    assert s.failure is not None
    is_unsaved = s.head is not None and s.saved < s.head.commit_index
    if is_unsaved and not s.has_tried_rescue and (s.orders.rescue or s.is_roster_away):
        return moves.rescue(s, out, 0.0 if s.orders.rescue else None)
    if s.orders.examine and s.head is not None and s.digest is None and not s.is_examining:
        out.append(fx.Examine(s.task + 1, s.head.commit_index))
        return replace(s, task=s.task + 1, is_examining=True)
    # A controller that is only away will end the process itself, and needs to hear the cause first.
    if s.orphaned_at is not None or (s.is_roster_away and not s.rules.can_restart):
        is_stop = s.failure.cause in ("outage", "preempted") and not is_unsaved
        return moves.end(s, out, "stopped" if is_stop else "failed", s.failure, wrote=s.has_tried_rescue)
    return s


def _start_for(s: ReplicaState) -> Start | None:
    start = s.orders.view.start
    is_new = start is not None and s.tried_epoch < start.epoch == s.epoch
    return start if start and is_new and s.member in start.members and s.is_admitted else None


def _is_left_behind(s: ReplicaState) -> bool:
    """It is excused, or the roster has opened a newer epoch than the one that it is acting in."""
    if not s.is_admitted:
        return True
    if s.phase == "announcing":
        return _start_for(s) is not None
    return s.base is not None and s.base.commit_index.epoch < s.epoch


def _watch_fetch(s: ReplicaState, out: Out) -> ReplicaState:
    assert s.heal is not None
    is_wanted = s.is_admitted and not any(s.is_excused(donor.member) for donor in s.heal.donors[:1])
    return s if is_wanted else _cancel_fetch(s, out)


def _cancel_fetch(s: ReplicaState, out: Out) -> ReplicaState:
    assert s.heal is not None
    if not s.heal.donors:
        return s
    out.append(fx.Cancel(s.task))
    return replace(s, heal=replace(s.heal, donors=(), cancelled_at=s.now))


def _seek_state(s: ReplicaState, out: Out) -> ReplicaState:
    offered = s.orders.member
    if offered is not None and (s.member is None or offered > s.member):
        out.append(fx.BecomeMember(offered))
        s = replace(s, member=offered, heal=replace(s.heal or Heal("stale"), num_fetches=0))
    if not s.is_admitted:
        return s
    if start := _start_for(s):
        s = replace(s, tried_epoch=start.epoch)
        if not s.is_used if start.copy is None else start.copy == s.commit_index:
            s = moves.enter(s, "restoring")
            out.append(fx.OpenEpoch(s.task, start, s.orders.roster))
            return s
    donors = tuple(d for d in s.orders.view.donors if d.member != s.member and not s.is_excused(d.member))
    if not donors or s.now < s.not_before or s.is_roster_away:
        return s
    return moves.announce(s, out) if s.holds_others else moves.fetch(s, out, donors)


def _watch_collective(s: ReplicaState, out: Out) -> ReplicaState:
    assert s.proposal is not None
    ballots, withdrawn = s.proposal.verdict.group_ballots, s.orders.view.withdrawn
    for ballot in ballots:
        slot = ballot.member.slot
        if s.is_excused(ballot.member):
            return replace(retry(s, out, f"replica {slot} died or was excused"), trouble=None)
        if slot in withdrawn and withdrawn[slot] >= (ballot.member, ballot.term):
            return retry(s, out, f"replica {slot} gave up on this try")
    if s.now - s.probed_at < _PROBE_SECONDS or len(ballots) == 1:
        return s
    place = next(number for number, ballot in enumerate(ballots) if ballot.member == s.member)
    peers = (ballots[place + 1 :] + ballots[:place])[:_MAX_PROBED_PEERS]
    out.append(fx.Probe(tuple(Donor(ballot.member, ballot.addresses.state) for ballot in peers)))
    return replace(s, probed_at=s.now)
