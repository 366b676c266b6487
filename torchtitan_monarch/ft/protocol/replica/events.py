"""What happens to a replica. The runtime passes each event to `machine.step`."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex
from torchtitan_monarch.ft.protocol.messages import Ballot, DonorTry, Failure, Orders, Unsaved, Update


class ReplicaTick(Struct, frozen=True):
    """Time has passed. The runtime sends a tick several times a second."""


class OrdersReceived(Struct, frozen=True):
    """The roster has sent its orders. They may be late, or the same as the last."""

    orders: Orders


class RosterDied(Struct, frozen=True):
    """The roster is known for certain to be dead, and will not be back."""


class PreemptionNoticed(Struct, frozen=True):
    """The replica's hosts will soon be taken away."""


class Crashed(Struct, frozen=True):
    """A thread of the replica has raised an error. The process and its tensors are still there."""

    failure: Failure


class HeartbeatChanged(Struct, frozen=True):
    """Heartbeats to the Lighthouse have begun to fail, or to succeed again."""

    is_answered: bool


class Probed(Struct, frozen=True):
    """A `Probe` is over, and has failed to connect to these slots."""

    unreachable: tuple[int, ...]


class Published(Struct, frozen=True):
    """A checkpoint of this commit is on disk, where a resume takes it."""

    commit_index: CommitIndex
    step: int


class SaveFailed(Struct, frozen=True):
    """A checkpoint that was written in the background has failed. A skipped checkpoint is no failure."""

    unsaved: Unsaved


class TaskResult(Struct, frozen=True):
    """The base of the events that answer an effect. Each names its task, so that a late one is dropped."""

    task: int


class EpochOpened(TaskResult, frozen=True):
    """`OpenEpoch` is over."""

    commit: Commit | None
    """The epoch's first commit. None if another roster has opened this epoch or a later one."""

    last_epoch: int = 0
    """With no commit: the newest epoch that is claimed in the run folder."""

    problem: str = ""
    """With no commit: why `Start.memory` could not be used."""

    has_written: bool = False
    """With a problem: the replica's tensors are no longer as the seed made them."""


class Fetched(TaskResult, frozen=True):
    """`FetchState` is over, whether it succeeded, failed or was cancelled."""

    commit: Commit | None
    """The commit that the replica now has a whole copy of, which may be the one that it had before."""

    problem: str = ""
    """Set if no donor could be read."""

    has_written: bool = True
    """The fetch has changed the replica's tensors."""

    followed: Commit | None = None
    """The commit that the replica has a part of."""

    tries: tuple[DonorTry, ...] = ()


class CountsExchanged(TaskResult, frozen=True):
    """Every worker has begun the step and told the others its token counts. The `Train` goes on."""


class Offered(TaskResult, frozen=True):
    """The trainer has reached the start of the sync."""

    update: Update | None
    """None from a joiner."""

    is_intact: bool = True
    """The shared state has passed its check for flipped bits."""

    digest: str | None = None
    """The digest of the last commit, if `Apply.wants_digest` asked for one and `Applied` had none."""


class DataRanOut(TaskResult, frozen=True):
    """The recipe wants to take no more steps. Only a job that syncs at every step ends in this way."""


class QuorumAnswered(TaskResult, frozen=True):
    """The Lighthouse has answered `RequestQuorum`, or `GatherBallots` has brought every worker's ballot."""

    ballots: tuple[Ballot, ...] | None
    """The ballot of everyone in the quorum. None if the request failed."""


class Reduced(TaskResult, frozen=True):
    """The all-reduce is complete here, and the replica holds its result."""


class Confirmed(TaskResult, frozen=True):
    """The replica has passed the barrier, so every member holds the all-reduce's result."""

    norm: float = 0.0
    """After `ReduceAndConfirm`, the largest of the members' norms of the sum, which is the same for all.

    It is infinite if any member's is not finite, or if any member has found a flipped bit in its state.
    """


class CollectiveFailed(TaskResult, frozen=True):
    """A collective between replicas has failed here. It may have completed on other members."""

    detail: str
    is_own: bool = False
    """The error does not point at a peer."""

    held_norm: float | None = None
    """After `ReduceAndConfirm`, the replica's own norm of the sum, if every rank holds the whole sum.

    It must be set whenever another member could have passed the barrier. The replica then keeps the sum
    until it is told to `Apply` it or to `RewindToCommit`.
    """


class Applied(TaskResult, frozen=True):
    """The trainer has applied the commit."""

    digest: str | None


class Checked(TaskResult, frozen=True):
    """`Check` is over."""

    digest: str
    is_intact: bool


class Examined(TaskResult, frozen=True):
    """`Examine` is over."""

    digest: str
    """Empty if the tensors are not a sound copy of the commit that was named."""


class Saved(TaskResult, frozen=True):
    """`SaveLast` or `Rescue` is over. With no problem, the commit is on disk."""

    problem: str = ""
    is_hopeless: bool = False
    """The state is not sound, or its epoch is over, so trying again cannot help."""


ReplicaEvent = (
    ReplicaTick
    | OrdersReceived
    | RosterDied
    | PreemptionNoticed
    | Crashed
    | HeartbeatChanged
    | Probed
    | Published
    | SaveFailed
    | EpochOpened
    | Fetched
    | CountsExchanged
    | Offered
    | DataRanOut
    | QuorumAnswered
    | Reduced
    | Confirmed
    | CollectiveFailed
    | Applied
    | Checked
    | Examined
    | Saved
)
