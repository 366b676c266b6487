"""What happens to a replica. A result names its task, so that a late one is dropped."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex
from torchtitan_monarch.ft.protocol.messages import Ballot, DonorTry, Failure, Orders, Unsaved, Update


class ReplicaEvent(Struct, frozen=True):
    pass


class ReplicaTick(ReplicaEvent, frozen=True):
    pass


class OrdersReceived(ReplicaEvent, frozen=True):
    orders: Orders


class RosterDied(ReplicaEvent, frozen=True):
    """Known for certain, and it will not be back."""


class PreemptionNoticed(ReplicaEvent, frozen=True):
    """Its hosts will soon be taken away."""


class Crashed(ReplicaEvent, frozen=True):
    """One of its threads raised. The process and its tensors are still there."""

    failure: Failure


class HeartbeatChanged(ReplicaEvent, frozen=True):
    """Heartbeats to the Lighthouse have begun to fail, or to succeed again."""

    is_answered: bool


class Probed(ReplicaEvent, frozen=True):
    unreachable: tuple[int, ...]


class Published(ReplicaEvent, frozen=True):
    commit_index: CommitIndex
    step: int


class SaveFailed(ReplicaEvent, frozen=True):
    """Of a checkpoint that was written in the background. One that was skipped has not failed."""

    unsaved: Unsaved


class TaskResult(ReplicaEvent, frozen=True):
    task: int


class EpochOpened(TaskResult, frozen=True):
    commit: Commit | None
    """None if the run folder says that another roster has opened this epoch or a later one."""

    last_epoch: int = 0


class Fetched(TaskResult, frozen=True):
    commit: Commit | None
    """What it holds now, which may be what it held before."""

    problem: str = ""
    """Set if no donor could be read."""

    has_written: bool = True
    followed: Commit | None = None
    """The commit that it holds part of."""

    tries: tuple[DonorTry, ...] = ()


class Offered(TaskResult, frozen=True):
    """The trainer has reached the start of the sync."""

    update: Update | None
    is_intact: bool = True


class DataRanOut(TaskResult, frozen=True):
    """With a sync at every step: the recipe wants to take no more."""


class QuorumAnswered(TaskResult, frozen=True):
    ballots: tuple[Ballot, ...] | None
    """None if the request failed."""


class Reduced(TaskResult, frozen=True):
    pass


class Confirmed(TaskResult, frozen=True):
    pass


class CollectiveFailed(TaskResult, frozen=True):
    """A collective failed."""

    detail: str
    is_own: bool = False


class Applied(TaskResult, frozen=True):
    digest: str | None


class Checked(TaskResult, frozen=True):
    digest: str
    is_intact: bool


class Examined(TaskResult, frozen=True):
    digest: str
    """Empty if the tensors are not a sound copy of the commit that was named."""


class Saved(TaskResult, frozen=True):
    problem: str = ""
    is_hopeless: bool = False
    """The state is not sound, or its epoch is over, so trying again cannot help."""
