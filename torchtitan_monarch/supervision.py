"""What a replica needs of its supervisor: the controller, or a stand-in under torchrun."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from torchtitan_monarch.config.schema import FaultPhase

Activity = Literal["startup", "compute", "wait", "validate", "save"]
"""What the training thread is doing. Only `compute` has a time limit."""

Holding = Literal["nothing", "fetching", "state", "offer"]
"""`state` is a whole copy of the shared state. `offer` adds a sound optimizer, so it can donate."""

Ending = Literal["completed", "stopped"]


class Member(NamedTuple):
    """One attempt at filling a slot."""

    slot: int
    attempt: int


@dataclass(frozen=True)
class Donor:
    member: Member
    addresses: tuple[str, ...]
    """One state server per rank."""


@dataclass(frozen=True)
class View:
    """The supervisor's latest word on the job."""

    lighthouse: str | None = None
    donors: tuple[Donor, ...] = ()
    dead_attempts: dict[int, int] = field(default_factory=dict)
    """For each slot, the last attempt that is known to be over."""

    broken_groups: tuple[str, ...] = ()
    may_restore: bool = False
    """No replica holds state, so the job starts from disk or from the seed."""

    stop: bool = False
    finished: bool = False

    def is_dead(self, member: Member) -> bool:
        return member.attempt <= self.dead_attempts.get(member.slot, -1)


class Supervisor(Protocol):
    name: str
    """Names this replica's own output folder. It is known before the slot is."""

    job: str
    token: str
    host: str
    """The address to listen on."""

    backend: str
    """`gloo` or `nccl`, for the group between replicas."""

    logs_metrics: bool
    """The supervisor writes TensorBoard and W&B for the whole job."""

    def wait_for_slot(self) -> Member:
        """Say that this rank is built and compiled. A standby waits here."""

    def view(self) -> View: ...

    def is_preempted(self) -> bool: ...

    def is_fenced(self) -> bool:
        """Another controller or attempt has taken over, so this one must not write."""

    def emit(self, event: str, **fields: Any) -> None:
        """Record an event for this replica. One rank calls it."""

    def report_activity(self, activity: Activity, step: int) -> None: ...

    def report_holding(self, holding: Holding, addresses: tuple[str, ...]) -> None: ...

    def report_broken(self, group: str) -> None:
        """Tell the group's other members to stop waiting for its collectives."""

    def report_ending(self, ending: Ending, step: int) -> None: ...

    def after_training(self, ending: Ending) -> None:
        """Called on every rank, once the trainer's loop has ended."""

    def reach(self, phase: FaultPhase, step: int) -> None:
        """A point at which a fault may be injected. Any thread calls it."""
