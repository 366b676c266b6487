"""The machine's driver reports these events. It also passes on the roster's effects that concern hosts."""

from collections.abc import Mapping

from msgspec import Struct

from torchtitan_monarch.ft.protocol.hosts.effects import RetireHost
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.roster.effects import (
    BarHost,
    BlameHost,
    ClearHostFailure,
    Kill,
    ReleaseHosts,
)


class RosterView(Struct, frozen=True, kw_only=True):
    """This is what the machine needs of the roster's state. Each set but the last holds names of ranks."""

    size: int = 0
    num_given_up: int = 0
    is_open: bool = True
    """The job is neither stopping nor ending."""

    has_seats: bool = False
    with_slot: frozenset[str] = frozenset()
    built: frozenset[str] = frozenset()
    going: frozenset[str] = frozenset()
    """These replicas are to leave with all their hosts, so the job needs as many more groups meanwhile."""

    needed_hosts: frozenset[str] = frozenset()
    """These hosts may hold the only copy of the newest state."""


class HostsTick(Struct, frozen=True):
    """The machine starts ranks, and asks for hosts or gives them back, only on a tick.

    Before a tick, the roster must have had all earlier effects, and the machine the roster's answers.
    """

    roster: RosterView
    silence: Mapping[str, float] = {}
    """The seconds since each lease's agent was heard."""


class HostsAcquired(Struct, frozen=True):
    """A request has been granted, perhaps although it was cancelled."""

    request: str
    hosts: dict[str, str]
    """Each host's own name, by its lease."""


class AcquireFailed(Struct, frozen=True):
    """A request has failed. With `is_hopeless`, asking again cannot help."""

    request: str
    error: str
    is_hopeless: bool = False


class AgentStarted(Struct, frozen=True):
    """Ranks can start on this host, or else `error` says why they cannot."""

    lease: str
    error: str | None = None


class HostLost(Struct, frozen=True):
    """The scheduler says that a host is gone."""

    lease: str
    why: str


class NoticeGiven(Struct, frozen=True):
    """The scheduler will soon take a host back, and has told the ranks there."""

    lease: str


class HostUnanswered(Struct, frozen=True):
    """A host's agent has not answered a `KillRanks` or a `ProbeHost`."""

    lease: str


class HostProbed(Struct, frozen=True):
    """A host is fit for new ranks, or else `fault` says why it is not."""

    lease: str
    fault: str | None = None


class HostReleased(Struct, frozen=True):
    """The scheduler has taken a host back, or has failed to."""

    lease: str


class RetireAnswered(Struct, frozen=True):
    """The scheduler has retired a host, or has too few others."""

    order: RetireHost
    is_retired: bool


class RanksSpawned(Struct, frozen=True):
    """All of a replica's processes wait for `StartRanks`, or else `failure` says why not."""

    name: str
    failure: Failure | None = None


class RankExited(Struct, frozen=True):
    """An agent, or Monarch, has seen one of a replica's processes end."""

    name: str
    failure: Failure


class RanksKilled(Struct, frozen=True):
    """A host's agent has killed the ranks there."""

    lease: str


RosterOrder = Kill | BlameHost | ClearHostFailure | ReleaseHosts | BarHost
"""These effects of the roster's machine are events of this machine."""

HostsEvent = (
    HostsTick
    | HostsAcquired
    | AcquireFailed
    | AgentStarted
    | HostLost
    | NoticeGiven
    | HostUnanswered
    | HostProbed
    | HostReleased
    | RetireAnswered
    | RanksSpawned
    | RankExited
    | RanksKilled
    | RosterOrder
)
