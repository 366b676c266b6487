"""Where the slots' time went, and the one definition of goodput."""

from dataclasses import dataclass


@dataclass(slots=True)
class TimeSpent:
    """Seconds, summed over slots. Time between two launches of a run is in none of these."""

    training: float = 0.0
    """Steps that were committed and kept."""

    sync: float = 0.0
    """Blocked in a sync, which includes waiting for slower replicas and for a quorum."""

    lost: float = 0.0
    """Steps that a failure, a rejected update or a return to a checkpoint threw away."""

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
