"""What a replica does with the Lighthouse's answer."""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import verdict as verdicts
from torchtitan_monarch.ft.protocol.messages import Ending, Failure
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import moves
from torchtitan_monarch.ft.protocol.replica.events import QuorumAnswered
from torchtitan_monarch.ft.protocol.replica.moves import Out
from torchtitan_monarch.ft.protocol.replica.state import Proposal, ReplicaState
from torchtitan_monarch.ft.protocol.verdict import Verdict
from torchtitan_monarch.store import events

ASK_AGAIN_SECONDS = 0.05
_MAX_REJECTIONS_IN_A_ROW = 3
_MAX_WRITERS = 16
_REJECTION = "its update is not finite, or far larger than usual"


def on_answered(s: ReplicaState, event: QuorumAnswered, out: Out) -> ReplicaState:
    sent = s.ballot
    assert sent is not None
    if event.ballots is None or all((b.member, b.term) != (sent.member, sent.term) for b in event.ballots):
        return moves.ask(moves.withdraw(s, out), out, ASK_AGAIN_SECONDS)
    present = verdicts.counted(event.ballots, s.rules.job)
    s = replace(s, ballot=None, lighthouse_lost_at=None, term=max(b.term for b in event.ballots))
    if all(ballot.member != s.member for ballot in present):
        # Only the roster's own word on others counts, but anyone may tell a replica that it is out.
        s = replace(s, excused=s.excused | {sent.member.slot: sent.member})
        return moves.stand_by(moves.renounce(s, out, "stale", s.commit_index))
    if s.head is not None:
        gone = {ballot.member for ballot in present if ballot.renounced >= s.head.commit_index}
        s = replace(s, others_renounced=s.others_renounced | gone) if gone else s

    verdict = verdicts.decide(event.ballots, s.rules)
    if any(ballot.member == s.member for ballot in verdict.followers):
        return _reduce(s, verdict, out)
    if s.phase == "announcing" or s.followed is not None:
        return _after_announcing(s, verdict, out)
    if verdict.action == "split" and s.commit_index == verdict.parent:
        s = replace(moves.renounce(s, out, "corrupt", verdict.parent), is_disputed=True)
        return moves.park(s, out, Failure(cause="no_majority", detail=verdict.detail))
    if verdict.action == "adopt" and s.prepared is not None and s.prepared.id == verdict.adopted:
        return moves.commit(s, out)
    exclusion = verdict.excluded.get(sent.member)
    if verdict.members or exclusion == "rejected":
        s = moves.release(s, out, exclusion in (None, "rejected"))
    if exclusion == "rejected" and verdict.action == "resume":
        return _start_round_again(s, out)
    if exclusion is not None:
        return _step_out(s, verdict, exclusion, out)

    match verdict.action:
        case "reduce":
            return _reduce(s, verdict, out)
        case "close":
            return _close(s, verdict, out)
        case "resume":
            out.append(fx.RewindToCommit())
            return moves.go_on(s, out, is_joining=not s.has_seat)
    s = replace(s, waits_for=verdict.detail)
    if _is_check_due(s, verdict):
        return moves.check(s, out)
    is_news = verdicts.member_set_of(s.awaited) != sent.awaited
    return moves.ask(s, out, 0.0 if is_news else ASK_AGAIN_SECONDS)


def _is_check_due(s: ReplicaState, verdict: Verdict) -> bool:
    """A joiner needs digests to check its copy. While nothing is committed, a state can go bad unseen."""
    assert s.head is not None
    if verdict.excluded and s.head.digest is None:
        return True
    return s.is_check_overdue


def _after_announcing(s: ReplicaState, verdict: Verdict, out: Out) -> ReplicaState:
    if not verdict.members and verdict.parent > s.renounced:
        # A commit may count it as a member without its knowing, and then waits to hear this.
        return moves.ask(replace(s, renounced=verdict.parent), out)
    if donors := tuple(donor for donor in verdict.donors if not s.is_excused(donor.member)):
        return moves.fetch(s, out, donors, yields=verdict.action in ("reduce", "resume"))
    if s.holds_others and s.orders.view.donors:
        return moves.ask(replace(s, waits_for=verdict.detail), out, ASK_AGAIN_SECONDS)
    return moves.stand_by(s)


def _step_out(s: ReplicaState, verdict: Verdict, exclusion: str, out: Out) -> ReplicaState:
    if exclusion == "corrupt":
        return moves.drop_corrupt_state(s, out)
    s = moves.renounce(s, out, exclusion, verdict.parent)
    if exclusion == "rejected":
        s = _count_rejection(s, _REJECTION, out)
    return s if s.phase == "parked" else moves.announce(s, out)


def _start_round_again(s: ReplicaState, out: Out) -> ReplicaState:
    s = _count_rejection(s, f"{_REJECTION}, and no replica has a sound one", out)
    return s if s.phase == "parked" else moves.go_on(s, out)


def _count_rejection(s: ReplicaState, detail: str, out: Out) -> ReplicaState:
    assert s.sync is not None
    step = s.sync.step
    out.append(fx.LogEvent(events.UpdateRejectedEvent(step=step, detail=detail)))
    out.append(fx.RewindToCommit(clears_optimizer=not s.rules.is_per_step))
    s = replace(s, num_rejections=s.num_rejections + 1)
    if s.num_rejections < _MAX_REJECTIONS_IN_A_ROW:
        return s
    detail = (
        f"{s.num_rejections} updates in a row were not finite or far larger than usual. Look at the data "
        "and the learning rate, or raise fault_tolerance.outlier_factor."
    )
    return moves.park(s, out, Failure(cause="exception", detail=detail, step=step))


def _reduce(s: ReplicaState, verdict: Verdict, out: Out) -> ReplicaState:
    assert s.base is not None and s.sync is not None and s.member is not None
    out.append(fx.Reduce(s.task + 1, verdict, s.member, s.sync))
    return replace(
        s,
        phase="reducing",
        task=s.task + 1,
        waits_for="",
        proposal=Proposal(verdict, verdict.commit(s.base, s.sync, s.rules)),
        group=verdict.group,
        overlap_divisor=None,
        trouble=s.trouble if s.trouble and s.trouble.members == verdict.member_set else None,
        reducing_since=s.now if s.proposal is None else s.reducing_since,
        probed_at=s.probed_at if s.num_retries else s.now,
    )


def _close(s: ReplicaState, verdict: Verdict, out: Out) -> ReplicaState:
    assert s.head is not None
    head = s.head
    s = replace(s, ends_job=s.ends_job or verdict.ends_job)
    if not s.is_complete and any(ballot.is_complete for ballot in verdict.members):
        head = replace(head, data_end_step=head.step)
        s = replace(s, head=head)
    if s.phase != "closing":
        out.append(fx.RewindToCommit())
        return moves.close(s, out)
    if any(ballot.has_saved for ballot in verdict.members):
        s = replace(s, saved=head.commit_index, saved_step=head.step)
        ending: Ending = "completed" if s.is_complete else "stopped"
        return moves.end(s, out, ending, wrote=s.has_saved_last, ends_job=s.ends_job or s.is_complete)
    writers = [ballot.member for ballot in verdict.members if ballot.is_closing][:_MAX_WRITERS]
    if verdict.writer != s.member:
        if s.member in writers and s.helped != head.commit_index:
            out.append(fx.HelpSave(head, s.is_complete, writers.index(s.member), len(writers)))
            s = replace(s, helped=head.commit_index)
        return moves.ask(replace(s, waits_for="the last checkpoint to be written"), out, ASK_AGAIN_SECONDS)
    s = moves.enter(s, "saving")
    out.append(fx.SaveLast(s.task, head, s.is_complete, num_writers=len(writers)))
    return s
