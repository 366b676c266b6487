"""Uneven rounds: a replica that is behind sends what it has, and one whose commit is late trains on.

Both change the result, so both need evidence of a fault. The ordinary jitter of a healthy job is none.
"""

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica.moves import Out
from torchtitan_monarch.ft.protocol.replica.state import COLLECTIVE, ReplicaState

_MIN_LATE_REDUCE_SECONDS = 2.0
_LATE_IN_REDUCES = 3


def keep_pace(s: ReplicaState, out: Out) -> ReplicaState:
    if not s.rules.has_uneven_rounds or s.head is None:
        return s
    is_overdue = s.orders.view.overdue == s.head.commit_index
    if s.phase == "training" and is_overdue and not s.is_hurried:
        out.append(fx.Hurry(s.task))
        return replace(s, is_hurried=True)
    if s.phase not in ("voting", *COLLECTIVE) or s.is_training_on or not (num_steps := s.spare_steps):
        return s
    if not (is_overdue or _have_members_changed(s) or _is_reduce_late(s)):
        return s
    assert s.sync is not None
    out.append(fx.TrainOn(s.sync.step + num_steps))
    return replace(s, is_training_on=True)


def _have_members_changed(s: ReplicaState) -> bool:
    """The Lighthouse takes time to give up on a replica, and a new process group takes time to connect."""
    assert s.head is not None
    if s.proposal is not None and s.proposal.verdict.is_regrouping(s.head):
        return True
    return len(s.awaited) < len(s.head.members)


def _is_reduce_late(s: ReplicaState) -> bool:
    if s.proposal is None or s.reduce_seconds is None:
        return False
    return s.now - s.reducing_since > max(_MIN_LATE_REDUCE_SECONDS, _LATE_IN_REDUCES * s.reduce_seconds)
