"""The facts that the fold in `state.py` derives from events. Times are Unix seconds."""

from dataclasses import dataclass
from typing import Literal

SlotStatus = Literal[
    "starting", "training", "restarting", "fetching", "regrouping", "absent", "excused", "given_up", "ended"
]

CheckpointChange = Literal["saved", "rescued", "exported", "failed", "unusable", "set aside"]

Scalars = dict[str, float]
"""Values by their tags in a dashboard."""

PHASES = ("detect", "promote", "fetch", "regroup")
BLAMELESS_CAUSES = ("preempted", "restart", "rescue", "outage", "replaced", "storage", "donor")
"""A replica that ends for one of these says nothing about its host."""


@dataclass(frozen=True, slots=True)
class Loss:
    """The job's loss at a step, with the other figures that its replicas logged there."""

    step: int
    loss: float
    time: float
    held_out: bool = False
    lr: float | None = None
    grad_norm: float | None = None
    tokens_per_second: float | None = None
    """All replicas together, since the logged step before."""

    mfu: float | None = None
    """A share from 0 to 1, of the peak of all the job's devices."""

    scalars: Scalars | None = None
    """All that a dashboard shows of the step, if the `JobState` was made `with_scalars`."""


@dataclass(frozen=True, slots=True)
class RecipeScalars:
    """Scalars that a recipe has logged apart from any loss, as figures for the job."""

    step: int
    scalars: Scalars | None


@dataclass(frozen=True, slots=True)
class CommitRecord:
    """One commit of the job, as the first of its participants reported it."""

    step: int
    time: float
    participants: tuple[int, ...]
    blocked_seconds: float | None
    total_tokens: int | None
    num_replicas: int = 0
    """The job's size at the time."""


@dataclass(frozen=True, slots=True)
class RewindRecord:
    """The job went back to a checkpoint or a copy, so the steps after `step` no longer count."""

    step: int
    time: float
    num_steps: int
    """How many steps the job takes again."""


@dataclass(frozen=True, slots=True)
class MemoryCopyRecord:
    """The hosts held a whole memory copy of `step` at that time."""

    step: int
    time: float


@dataclass(frozen=True, slots=True)
class SlotInterval:
    """A stretch that a slot spent in one state."""

    replica: int
    state: SlotStatus
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class FailureRecord:
    """The death of a replica, a standby or the Lighthouse."""

    who: str
    replica: int | None
    time: float
    step: int
    cause: str
    detail: str
    hosts: tuple[str, ...]
    log: str
    batch: int | None = None


@dataclass(frozen=True, slots=True)
class Wait:
    """The job has been unable to commit since a time."""

    since: float
    detail: str


@dataclass(frozen=True, slots=True)
class CheckpointRecord:
    """Something that happened to a checkpoint."""

    what: CheckpointChange
    time: float
    step: int | None
    path: str
    detail: str


@dataclass(slots=True)
class Recovery:
    """A slot's outage, from a failure to its next commit. Further failures on the way extend it."""

    failure: FailureRecord
    injected_at: float | None = None
    ready_at: float | None = None
    fetched_at: float | None = None
    committed_at: float | None = None
    donor: int | None = None
    is_from_memory: bool = False

    @property
    def phases(self) -> dict[str, float]:
        """The seconds in each of `PHASES`. A phase whose last event is missing counts as the next."""
        seconds = {}
        previous = self.failure.time
        if self.injected_at is not None:
            seconds["detect"] = max(previous - self.injected_at, 0.0)
        for phase, end in zip(PHASES[1:], (self.ready_at, self.fetched_at, self.committed_at), strict=True):
            if end is not None:
                seconds[phase] = max(end - previous, 0.0)
                previous = max(end, previous)
        return seconds

    @property
    def seconds(self) -> float | None:
        """The whole outage, or None if the slot has not committed since."""
        return None if self.committed_at is None else sum(self.phases.values())


@dataclass(slots=True)
class TimeSpent:
    """Says where the slots' time went, and defines goodput.

    Each field is in seconds, summed over slots. The time between two launches of a run is in no field.
    """

    training: float = 0.0
    """Steps that were committed and kept."""

    sync: float = 0.0
    """Blocked in a sync, which includes waiting for slower replicas and for a quorum."""

    lost: float = 0.0
    """Steps that a failure, a rejected update or a return to an earlier step threw away."""

    recovery: float = 0.0
    """From a failure, a rejected update or the start of a refetch, to the slot's next commit."""

    vacant: float = 0.0
    """After the slot was given up."""

    startup: float = 0.0
    """From a launch until the slot first holds the model."""

    @property
    def after_startup(self) -> float:
        return self.training + self.sync + self.lost + self.recovery + self.vacant

    @property
    def goodput(self) -> float | None:
        """The share of slot time after start-up that went into steps which the model kept."""
        if self.training + self.sync + self.lost == 0:
            return None
        return self.training / self.after_startup

    def add(self, use: str, seconds: float) -> None:
        setattr(self, use, getattr(self, use) + seconds)

    def discard(self, share: float) -> None:
        """Count a share of the training so far as lost."""
        self.lost += self.training * share
        self.training *= 1 - share


Fact = (
    Loss
    | RecipeScalars
    | CommitRecord
    | RewindRecord
    | SlotInterval
    | FailureRecord
    | Recovery
    | CheckpointRecord
)
