"""How a replica watches the peers that it waits for, gives up a try at a sync, and votes again.

The roster hears of tries that keep failing, and of links that are cut, as `Trouble`. It finds the culprit.
"""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import verdict as verdicts
from torchtitan_monarch.ft.protocol.messages import Donor, Failure, Trouble
from torchtitan_monarch.ft.protocol.replica import actions, shutdown
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.ft.protocol.replica.effects import Effects
from torchtitan_monarch.ft.protocol.replica.state import COLLECTIVE_PHASES, ReplicaState
from torchtitan_monarch.store import events

_MAX_TRIES_ALONE = 3
_RETRY_DELAY_SECONDS = 0.1
_MAX_RETRY_DELAY_SECONDS = 1.0
_PROBE_SECONDS = 3.0
_MAX_PROBED_PEERS = 8
_UNREACHABLE_SECONDS = 5.0


def note_unreachable(state: ReplicaState, slots: tuple[int, ...]) -> None:
    """Take a probe's result. The roster hears of peers that have been unreachable for some time."""
    if not state.sync.peers or state.phase not in (*COLLECTIVE_PHASES, "voting", "training"):
        return
    group = state.group
    since = {slot: group.unreachable_since.get(slot, state.now) for slot in slots}
    lasting = tuple(slot for slot, first in since.items() if state.now - first >= _UNREACHABLE_SECONDS)
    group.unreachable_since = since
    if lasting or (group.trouble is not None and group.trouble.unreachable):
        group.trouble = replace(_trouble_so_far(state), unreachable=lasting)


def abandon_if_peer_is_lost(state: ReplicaState, effects: Effects, *, heeds_withdrawals: bool = True) -> bool:
    """Give up this try if a peer will never enter its collectives, and return whether that is so."""
    withdrawn = state.orders.view.withdrawn if heeds_withdrawals else {}
    excused = state.roster.excused
    for ballot in state.sync.peers:
        slot = ballot.member.slot
        if slot in excused and ballot.member <= excused[slot]:
            abandon_try(state, effects, f"replica {slot} died or was excused")
            state.group.trouble = None  # The cause is known, and gone.
            return True
        if slot in withdrawn and withdrawn[slot] >= (ballot.member, ballot.term):
            abandon_try(state, effects, f"replica {slot} gave up on this try")
            return True
    return False


def probe_now_and_then(state: ReplicaState, effects: Effects) -> None:
    """While the replica waits for its peers, find out whether its links to them are cut."""
    ballots = state.sync.peers
    if state.sync.is_alone or state.now - state.sync.probed_at < _PROBE_SECONDS:
        return
    place = next(number for number, ballot in enumerate(ballots) if ballot.member == state.member)
    peers = (ballots[place + 1 :] + ballots[:place])[:_MAX_PROBED_PEERS]
    effects.append(fx.Probe(tuple(Donor(ballot.member, ballot.addresses.state) for ballot in peers)))
    state.sync.probed_at = state.now


def retry_after(state: ReplicaState, effects: Effects, failed: ev.CollectiveFailed) -> None:
    """Vote again after an error in a collective, or park if the error can only be this replica's."""
    if _keeps_failing_alone(state):
        step = state.sync.plan.step
        detail = f"The sync at step {step} keeps failing: {failed.detail}"
        shutdown.become_parked(state, effects, Failure(cause="exception", detail=detail, step=step))
        return
    abandon_try(state, effects, failed.detail, is_own_error=failed.is_own)
    vote_again(state, effects)


def abandon_try(state: ReplicaState, effects: Effects, detail: str, *, is_own_error: bool = False) -> None:
    """Abort the groups, and count the try as trouble."""
    before = _trouble_so_far(state)
    trouble = replace(before, tries=before.tries + 1)
    if is_own_error:
        trouble = replace(trouble, own_errors=before.own_errors + 1, detail=detail)
    elif not before.own_errors:  # The replica's own error says more than any that a peer has caused.
        trouble = replace(trouble, detail=detail)
    effects.append(fx.LogEvent(events.SyncRetriedEvent(step=state.sync.plan.step, detail=detail)))
    actions.withdraw(state, effects)
    state.group.trouble = trouble
    state.sync.num_retries += 1


def vote_again(state: ReplicaState, effects: Effects) -> None:
    """Ask the Lighthouse, with whatever is prepared and with the same update unless that is void."""
    state.phase = "voting"
    earlier_tries = max(0, state.group.trouble.tries - 1) if state.group.trouble else 0
    delay_seconds = min(_RETRY_DELAY_SECONDS * earlier_tries, _MAX_RETRY_DELAY_SECONDS)
    actions.request_quorum(state, effects, delay_seconds)


def _trouble_so_far(state: ReplicaState) -> Trouble:
    members = verdicts.member_set_of(ballot.member for ballot in state.sync.peers)
    trouble = state.group.trouble
    return trouble if trouble is not None and trouble.members == members else Trouble(members=members)


def _keeps_failing_alone(state: ReplicaState) -> bool:
    """Return whether to give up after this failure, for which there is no peer to blame."""
    return state.sync.is_alone and _trouble_so_far(state).tries + 1 >= _MAX_TRIES_ALONE
