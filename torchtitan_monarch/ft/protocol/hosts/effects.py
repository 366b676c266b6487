"""The hosts' machine does no I/O. It returns these effects, and its driver carries them out.

An effect that waits concerns one host or one request, so a host that does not answer holds up no other.
"""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.roster.effects import RecordEvent

# For the scheduler.


class AcquireHosts(Struct, frozen=True):
    """Lease this many hosts, all or none, and report `HostsAcquired` or `AcquireFailed`."""

    request: str
    count: int


class CancelRequest(Struct, frozen=True):
    """Give up on an `AcquireHosts`."""

    request: str


class ReleaseHost(Struct, frozen=True):
    """Tell the roster that a host's copy store is gone, end the lease, and report `HostReleased`."""

    lease: str
    is_surplus: bool
    """No request waits for this release, so the scheduler should keep nothing."""


class RetireHost(Struct, frozen=True):
    """Lease this host no more, unless too few would be left. Report `RetireAnswered` before the next tick."""

    host: str
    num_hosts_needed: int
    lease: str = ""
    why: str = ""
    is_slow: bool = False


class ReinstateHost(Struct, frozen=True):
    """Undo `RetireHost`."""

    host: str


# For the hosts.


class StartAgent(Struct, frozen=True):
    """Start a host's agent, connect its copy store, wait for its template, and report `AgentStarted`."""

    lease: str


class ProbeHost(Struct, frozen=True):
    """Probe a host's GPUs, for as long as held memory falls. Report `HostProbed` or `HostUnanswered`."""

    lease: str


class SpawnRanks(Struct, frozen=True):
    """Spawn a replica's processes on these hosts, in this order, and report `RanksSpawned`."""

    name: str
    leases: tuple[str, ...]


class StartRanks(Struct, frozen=True):
    """Have the agents watch the ranks, tell the roster that they have arrived, and let them run."""

    name: str


class KillRanks(Struct, frozen=True):
    """Kill a replica's ranks on one host, and report `RanksKilled` or `HostUnanswered`."""

    name: str
    lease: str
    dumps_stacks: bool


# For the roster.


class NoteDeath(Struct, frozen=True):
    """Tell the roster that a replica is dead. `failure` is the cause as far as it is known."""

    name: str
    failure: Failure


class ForgetRanks(Struct, frozen=True):
    """Tell the roster that a replica is gone, and why. End any of its processes that were never started."""

    name: str
    failure: Failure


class StopJob(Struct, frozen=True):
    """Tell the roster that the job cannot go on."""

    exit_status: int
    detail: str


HostsEffect = (
    AcquireHosts
    | CancelRequest
    | ReleaseHost
    | RetireHost
    | ReinstateHost
    | StartAgent
    | ProbeHost
    | SpawnRanks
    | StartRanks
    | KillRanks
    | NoteDeath
    | ForgetRanks
    | StopJob
    | RecordEvent
)
