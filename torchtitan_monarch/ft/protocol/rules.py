"""The settings that the machines obey."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.schedule import Schedule


class Rules(Struct, frozen=True, kw_only=True):
    job: str
    num_replicas: int
    min_replicas: int
    total_steps: int
    schedule: Schedule

    is_per_step: bool = False
    """The shared state changes at every step, so a copy is out of date by the time that it arrives."""

    digest_steps: int = 1
    """A commit has a digest if its step is a multiple of this, or if anyone will need one."""

    outlier_factor: float = 10.0
    save_steps: int = 0
    """Steps between checkpoints. With 0, only the last copy is saved."""

    saves_first_commit: bool = False
    outage_seconds: float = 900.0
    pulse_seconds: float = 0.5
    hang_seconds: float | None = None
    """None is learned from the run."""

    can_restart: bool = True
    """The roster's host starts processes. Under torchrun it can only ask them to end."""

    max_restarts: int = 5
    backoff_seconds: float = 1.0
    max_skipped: int = 0
