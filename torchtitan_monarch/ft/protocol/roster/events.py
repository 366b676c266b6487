"""What the roster's host tells it. A name stands for one replica's processes, and is never reused."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.messages import Failure, Status
from torchtitan_monarch.ft.protocol.roster.requests import Request
from torchtitan_monarch.ft.protocol.watchdog import Activity, Stall
from torchtitan_monarch.store import events


class RosterEvent(Struct, frozen=True):
    pass


class RosterTick(RosterEvent, frozen=True):
    """The roster decides only on a tick. Other events just bring it facts."""

    stalls: dict[str, Stall] = {}
    absent: tuple[int, ...] = ()
    """Slots with a process of this job that has not spoken to this roster, and is not known to be dead."""

    long_activities: dict[str, Activity] = {}
    """What `watchdog.find_errand` says, for each name of which it says anything."""

    laggards: frozenset[str] = frozenset()
    """Those that are slow, or late with a step."""

    step_seconds: float = 0.0
    """What a step usually takes. 0 is unknown."""

    unreachable: tuple[int, ...] = ()
    """As `absent`, for processes whose host does not answer. They may be dead, or training on."""


class Arrived(RosterEvent, frozen=True):
    name: str
    location: events.ProcessFields = {}
    """Fields for its events."""

    slot: int | None = None
    """Under torchrun a process comes with its slot and its attempt."""

    attempt: int = 0
    last_epoch: int = 0
    """The last that has been claimed in the run folder."""

    was_admitted: bool = False
    """By an earlier roster, so it may hold the model."""


class StatusReceived(RosterEvent, frozen=True):
    name: str
    status: Status


class RankRaised(RosterEvent, frozen=True):
    """One of its ranks has failed, and is waiting to be ended."""

    name: str
    failure: Failure


class ChaosStruck(RosterEvent, frozen=True):
    """By [chaos], so its failure counts against neither its slot nor its host."""

    name: str


class Died(RosterEvent, frozen=True):
    """For certain. `Gone` follows when the cause is known."""

    name: str


class Gone(RosterEvent, frozen=True):
    name: str
    failure: Failure


class LighthouseMoved(RosterEvent, frozen=True):
    url: str | None


class StragglersFound(RosterEvent, frozen=True):
    """The slots whose steps are far slower than the others'."""

    slow: tuple[int, ...]


class RequestReceived(RosterEvent, frozen=True):
    """By an operator. It is answered at once, with one `Reply`."""

    request: Request
    capacity: int | None = None
    """The most replicas that there are hosts for, if that is known."""


class StopAsked(RosterEvent, frozen=True):
    exit_status: int
    detail: str
