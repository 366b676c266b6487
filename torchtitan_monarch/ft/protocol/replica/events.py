"""What happens to a replica. A result names its task, so that a late one is dropped."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import Commit, Mark
from torchtitan_monarch.ft.protocol.messages import Ballot, DonorTry, Failure, Orders, Unsaved, Update


class Event(Struct, frozen=True):
    pass


class Tick(Event, frozen=True):
    pass


class Told(Event, frozen=True):
    orders: Orders


class RosterDied(Event, frozen=True):
    """Known for certain, and it will not be back."""


class Notified(Event, frozen=True):
    """Its hosts will soon be taken away."""


class Crashed(Event, frozen=True):
    """One of its threads raised. The process and its tensors are still there."""

    failure: Failure


class Heartbeat(Event, frozen=True):
    """Heartbeats to the Lighthouse have begun to fail, or to succeed again."""

    is_answered: bool


class Probed(Event, frozen=True):
    unreachable: tuple[int, ...]


class Published(Event, frozen=True):
    mark: Mark
    step: int


class SaveFailed(Event, frozen=True):
    """Of a checkpoint that was written in the background. One that was skipped has not failed."""

    unsaved: Unsaved


class Result(Event, frozen=True):
    task: int


class Started(Result, frozen=True):
    commit: Commit | None
    """None if the run folder says that another roster has opened this epoch or a later one."""

    last_epoch: int = 0


class Fetched(Result, frozen=True):
    commit: Commit | None
    """What it holds now, which may be what it held before."""

    problem: str = ""
    """Set if no donor could be read."""

    has_written: bool = True
    followed: Commit | None = None
    """The commit that it holds part of."""

    tries: tuple[DonorTry, ...] = ()


class Offered(Result, frozen=True):
    """The trainer has reached the start of the sync."""

    update: Update | None
    is_intact: bool = True


class RanOut(Result, frozen=True):
    """With a sync at every step: the recipe wants to take no more."""


class Answered(Result, frozen=True):
    ballots: tuple[Ballot, ...] | None
    """None if the request failed."""


class Reduced(Result, frozen=True):
    pass


class Confirmed(Result, frozen=True):
    pass


class Broke(Result, frozen=True):
    """A collective failed."""

    detail: str
    is_own: bool = False


class Applied(Result, frozen=True):
    digest: str | None


class Checked(Result, frozen=True):
    digest: str
    is_intact: bool


class Examined(Result, frozen=True):
    digest: str
    """Empty if the tensors are not a sound copy of the commit that was named."""


class Saved(Result, frozen=True):
    problem: str = ""
    is_hopeless: bool = False
    """The state is not sound, or its epoch is over, so trying again cannot help."""
