"""What the roster's host tells it. A name stands for one replica's processes, and is never reused."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.messages import Failure, Field, Status
from torchtitan_monarch.ft.protocol.roster.requests import Request
from torchtitan_monarch.ft.protocol.watchdog import Activity, Stall


class Event(Struct, frozen=True):
    pass


class Tick(Event, frozen=True):
    """The roster decides only on a tick. Other events just bring it facts."""

    stalls: dict[str, Stall] = {}
    strangers: tuple[int, ...] = ()
    """Slots with a process of this job that has not spoken to this roster, and is not known to be dead."""

    errands: dict[str, Activity] = {}
    """What `watchdog.find_errand` says, for each name of which it says anything."""

    laggards: frozenset[str] = frozenset()
    """Those that are slow, or late with a step."""

    step_seconds: float = 0.0
    """What a step usually takes. 0 is unknown."""

    unreachable: tuple[int, ...] = ()
    """As `strangers`, for processes whose host does not answer. They may be dead, or training on."""


class Arrived(Event, frozen=True):
    name: str
    whereabouts: dict[str, Field] = {}
    """Fields for its events."""

    slot: int | None = None
    """Under torchrun a process comes with its slot and its attempt."""

    attempt: int = 0
    last_epoch: int = 0
    """The last that has been claimed in the run folder."""

    was_admitted: bool = False
    """By an earlier roster, so it may hold the model."""


class Heard(Event, frozen=True):
    name: str
    status: Status


class Raised(Event, frozen=True):
    """One of its ranks has failed, and is waiting to be ended."""

    name: str
    failure: Failure


class Struck(Event, frozen=True):
    """By [chaos], so its failure counts against neither its slot nor its host."""

    name: str


class Died(Event, frozen=True):
    """For certain. `Gone` follows when the cause is known."""

    name: str


class Gone(Event, frozen=True):
    name: str
    failure: Failure


class LighthouseMoved(Event, frozen=True):
    url: str | None


class Paced(Event, frozen=True):
    """The slots whose steps are far slower than the others'."""

    slow: tuple[int, ...]


class Asked(Event, frozen=True):
    """By an operator. It is answered at once, with one `Reply`."""

    request: Request
    capacity: int | None = None
    """The most replicas that there are hosts for, if that is known."""


class StopAsked(Event, frozen=True):
    exit_status: int
    detail: str
