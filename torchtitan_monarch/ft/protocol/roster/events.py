"""The roster's host reports these events. A name stands for a replica's processes, and is never reused."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.memory import StoreReport
from torchtitan_monarch.ft.protocol.messages import Failure, Status
from torchtitan_monarch.ft.protocol.roster.requests import Request
from torchtitan_monarch.ft.protocol.watchdog import Activity, Stall
from torchtitan_monarch.store import events


class RosterTick(Struct, frozen=True):
    """The roster decides only on a tick. Other events just bring it facts."""

    stalls: dict[str, Stall] = {}
    absent: tuple[int, ...] = ()
    """Slots with a process of this job that has not spoken to this roster, and is not known to be dead."""

    long_activities: dict[str, Activity] = {}
    """For each replica that has been kept from training for some time, what it is doing."""

    laggards: frozenset[str] = frozenset()
    """The names of the replicas that are slow, or late with a step."""

    step_seconds: float = 0.0
    """The usual time of a step, or 0 while that is unknown."""

    unreachable: tuple[int, ...] = ()
    """As `absent`, for processes whose host does not answer. They may be dead, or training on."""

    silent_hosts: frozenset[str] = frozenset()
    """The hosts that have not been heard for `HOST_SILENCE_SECONDS`."""

    leaving_hosts: frozenset[str] = frozenset()
    """The hosts that the job still has, and gives up as soon as it can: they are retired or drained."""

    noticed_hosts: frozenset[str] = frozenset()
    """The hosts that their scheduler is about to take back, whatever the job needs."""

    replaceable: frozenset[str] = frozenset()
    """The names of the replicas on a drained host for which another host is ready."""


class Arrived(Struct, frozen=True):
    """A replica's processes have started."""

    name: str
    location: events.ProcessFields = {}
    """Fields for the events about the replica."""

    slot: int | None = None
    """Under torchrun a process comes with its slot and its attempt."""

    attempt: int = 0
    last_epoch: int = 0
    """The last epoch that has been claimed in the run folder."""

    was_admitted: bool = False
    """An earlier roster admitted the process, so it may hold the model."""


class StatusReceived(Struct, frozen=True):
    """A replica has reported its status. Reports may be lost, repeated or late."""

    name: str
    status: Status


class RankRaised(Struct, frozen=True):
    """One of a replica's ranks has failed, and is waiting to be ended."""

    name: str
    failure: Failure


class ChaosStruck(Struct, frozen=True):
    """A [chaos] fault has struck a replica, so its failure counts against neither its slot nor its host."""

    name: str


class Died(Struct, frozen=True):
    """One of a replica's processes is certainly dead. `Gone` follows when the cause is known."""

    name: str
    crash: Failure | None = None
    """Set if the process is known already to have crashed in a step, which the others will now compute."""


class Gone(Struct, frozen=True):
    """A replica's processes have ended, for this cause, and the roster can forget them."""

    name: str
    failure: Failure


class StoreReported(Struct, frozen=True):
    """A host's copy store has said what it holds. Reports may be lost, repeated or late."""

    name: str
    report: StoreReport


class StoreGone(Struct, frozen=True):
    """A host is lost or released, and its memory copies with it. Later reports of that name do not count."""

    name: str


class LighthouseMoved(Struct, frozen=True):
    """The Lighthouse has a new URL. With None there is no Lighthouse for the moment."""

    url: str | None


class StragglersFound(Struct, frozen=True):
    """The steps of these slots, and of no others, are far slower than the rest's."""

    slots: tuple[int, ...]


class HostSupply(Struct, frozen=True):
    """The controller knows this of the job's hosts. Under torchrun nothing is known."""

    capacity: int | None = None
    """The most hosts that the job could hold, not counting retired or drained hosts, if that is known."""

    hosts_per_replica: int = 1
    held: frozenset[str] = frozenset()
    """The hosts that the job has in use, with the spares and others that have no replica just now."""


class RequestReceived(Struct, frozen=True):
    """An operator has made a request. The machine answers at once, with one `Reply`."""

    request: Request
    supply: HostSupply = HostSupply()


class StopAsked(Struct, frozen=True):
    """A signal has come, or the roster's host has found that the job cannot go on."""

    exit_status: int
    detail: str


RosterEvent = (
    RosterTick
    | Arrived
    | StatusReceived
    | RankRaised
    | ChaosStruck
    | Died
    | Gone
    | StoreReported
    | StoreGone
    | LighthouseMoved
    | StragglersFound
    | RequestReceived
    | StopAsked
)
