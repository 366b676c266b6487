"""`HostsState` holds all that the hosts' machine remembers."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.hosts import effects as fx
from torchtitan_monarch.ft.protocol.hosts.events import RosterView
from torchtitan_monarch.ft.protocol.messages import Failure
from torchtitan_monarch.ft.protocol.restart_policy import HostRecord, restart_delay

Effects = list[fx.HostsEffect]

LeasePhase = Literal["starting", "ready", "killing", "unchecked", "probing"]
"""A host's agent is `starting`, and then the host is `ready`. The other three follow the end of its ranks."""

LeavingReason = Literal["lost", "silent", "failed", "preempted", "retired", "slow", "drained", "surplus"]
"""Only the scheduler can say that a host is `lost`. Any other host may still serve its memory copies."""


class HostRules(Struct, frozen=True, kw_only=True):
    """The rules are all that the machine knows of the job's config."""

    hosts_per_replica: int = 1
    procs_per_host: int = 1
    min_replicas: int = 1
    num_standbys: int = 0
    num_spare_hosts: int = 0
    max_restarts: int = 5
    backoff_seconds: float = 1.0
    max_host_failures: int = 3
    startup_seconds: float = 1800.0
    outage_seconds: float = 900.0


class HeldHost(Struct, frozen=True, kw_only=True):
    """The job holds a lease on this host. A host that is in no group, and is not leaving, is *free*."""

    lease: str
    """The lease's name, which is never used again."""

    host: str
    """The host's own name, which a later lease may have again."""

    request: str
    """Hosts that came by one request stay together if they can, since their scheduler placed them so."""

    phase: LeasePhase = "starting"
    position: int | None = None
    """The place that the host last had in a group, which says whose memory copies it holds."""

    noticed_at: float | None = None
    leaving: LeavingReason | None = None
    """The host gets no more ranks, and is released once no memory copy on it is needed."""

    @property
    def has_notice(self) -> bool:
        return self.noticed_at is not None


class GroupRanks(Struct, frozen=True, kw_only=True):
    """These are the processes of one replica or standby, from their spawn until the roster forgets them."""

    name: str
    leases: tuple[str, ...]
    hosts: tuple[str, ...]
    began_at: float
    phase: Literal["spawning", "spawned", "running"] = "spawning"
    """Spawned ranks use no GPU, and wait for their hosts' probes. The roster knows only running ranks."""

    failure: Failure | None = None
    """Set once the ranks are to end."""

    kill_at: float | None = None
    """Until the kill is ordered, at this time, a truer cause may take the place of `failure`."""


class BackOff(NamedTuple):
    """Starts that fail in a row are tried again ever later."""

    num_failures: int = 0
    not_before: float = 0.0
    last_error: str = ""

    def after_failure(self, error: str, rules: HostRules, now: float) -> "BackOff":
        count = self.num_failures + 1
        return BackOff(count, now + restart_delay(count, rules.max_restarts, rules.backoff_seconds), error)


class HostGroup(Struct, frozen=True, kw_only=True):
    """A group is the hosts of one replica or standby. It outlives its ranks, and any one of its hosts."""

    number: int
    leases: tuple[str | None, ...]
    """By position, which is the order of the ranks. None is a vacancy."""

    former_hosts: dict[int, str] = {}
    """The host that has left each vacant position."""

    vacated_at: float = 0.0
    """When the group was made, or a host last left it."""

    ranks: GroupRanks | None = None
    last_ranks: GroupRanks | None = None
    """The ranks that have ended last, whose failure the roster may count against their hosts."""

    back_off: BackOff = BackOff()
    rests_until: float = 0.0
    """The hosts are slow, and are kept idle in case the job runs short."""

    is_dismissed: bool = False
    """The job can do without the group. Its hosts are free once its ranks have ended."""

    @property
    def held(self) -> list[str]:
        return [lease for lease in self.leases if lease is not None]

    @property
    def num_vacant(self) -> int:
        return self.leases.count(None)

    @property
    def live_ranks(self) -> GroupRanks | None:
        """The group's ranks, unless they are being ended."""
        return self.ranks if self.ranks is not None and self.ranks.failure is None else None


class HostsState(Struct, frozen=True, kw_only=True):
    """The state holds all that the machine remembers. Each `with_` method returns a changed copy."""

    rules: HostRules
    now: float = 0.0
    roster: RosterView = RosterView()
    silence: Mapping[str, float] = {}
    """These two are as of the last tick. See `HostsTick`."""

    hosts: dict[str, HeldHost] = {}
    """By lease, oldest first."""

    groups: dict[int, HostGroup] = {}
    requests: dict[str, int] = {}
    """How many hosts each open request asks for. Its hosts go to whichever group then needs them."""

    releasing: dict[str, float] = {}
    """The leases that are being given back, each with the time until which a request waits for that."""

    spare_back_off: BackOff = BackOff()
    """This delays the requests that no group is waiting for."""

    spares: tuple[str, ...] | None = None
    """The leases of the spare hosts that are ready, as last announced."""

    replaceable: frozenset[str] = frozenset()
    """The names of the ranks on a drained or noticed host for which another host is ready."""

    records: dict[str, HostRecord] = {}
    """This and the next two are by a host's own name, and so outlive its leases."""

    slow_until: dict[str, float] = {}
    drained: frozenset[str] = frozenset()

    num_named: int = 0
    """Makes each name of a request or of ranks, and each number of a group, unique in the job."""

    @property
    def num_groups_needed(self) -> int:
        return self.roster.size + self.rules.num_standbys

    @property
    def groups_in_use(self) -> list[HostGroup]:
        return [group for group in self.groups.values() if not group.is_dismissed]

    @property
    def free_hosts(self) -> list[HeldHost]:
        grouped = {lease for group in self.groups.values() for lease in group.leases}
        return [held for lease, held in self.hosts.items() if lease not in grouped and held.leaving is None]

    @property
    def num_to_start(self) -> int:
        """How many more groups should have ranks. A slot that the roster has given up gets none."""
        if not self.roster.is_open:
            return 0
        idle = [group for group in self.groups_in_use if group.live_ranks is None]
        return len(idle) - self.roster.num_given_up

    def is_held_back(self, group: HostGroup) -> bool:
        return self.now < max(group.back_off.not_before, group.rests_until)

    def group_of(self, lease: str) -> HostGroup | None:
        return next((group for group in self.groups.values() if lease in group.leases), None)

    def group_running(self, name: str) -> HostGroup | None:
        return next((each for each in self.groups.values() if each.ranks and each.ranks.name == name), None)

    def record_of(self, host: str) -> HostRecord:
        return self.records.get(host, HostRecord())

    def with_host(self, lease: str, **fields: object) -> "HostsState":
        return replace(self, hosts=self.hosts | {lease: replace(self.hosts[lease], **fields)})

    def with_group(self, number: int, **fields: object) -> "HostsState":
        return replace(self, groups=self.groups | {number: replace(self.groups[number], **fields)})

    def with_record(self, host: str, record: HostRecord) -> "HostsState":
        return replace(self, records=self.records | {host: record})

    def with_vacancy(self, group: HostGroup, lease: str) -> "HostsState":
        """Take a host out of its group. The group's other hosts keep their positions."""
        position = group.leases.index(lease)
        leases = tuple(None if each == lease else each for each in group.leases)
        former_hosts = group.former_hosts | {position: self.hosts[lease].host}
        return self.with_group(group.number, leases=leases, former_hosts=former_hosts, vacated_at=self.now)

    def take_number(self) -> tuple["HostsState", int]:
        return replace(self, num_named=self.num_named + 1), self.num_named
