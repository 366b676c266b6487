"""Decides which faults are due. The controller keeps the plan, so a fault outlives the replica it is for."""

import itertools
import random

from torchtitan_monarch.config.schema import KINDS_NEEDING_A_MODEL, ChaosConfig, Fault

_DEFAULT_INTERVAL_SECONDS = 180.0


class FaultPlan:
    """Holds the armed faults by number: those that the config lists, and those drawn at each interval."""

    def __init__(self, config: ChaosConfig, num_replicas: int) -> None:
        self._config = config
        self._num_replicas = num_replicas
        self._random = random.Random(config.seed)
        self._ids = itertools.count()
        self._armed = {next(self._ids): fault for fault in config.faults if config.enable}
        default_interval = None if config.faults else _DEFAULT_INTERVAL_SECONDS
        self._interval_seconds = config.interval_seconds or default_interval
        self._next_at: float | None = None
        self._num_drawn = 0

    def tick(self, now: float, num_replicas: int | None = None) -> bool:
        """Arm the interval's next fault if it is due. The first call starts the clock.

        `num_replicas` is the job's size, if that may have changed since its launch.
        """
        self._num_replicas = num_replicas or self._num_replicas
        config = self._config
        if not config.enable or self._interval_seconds is None or self._num_drawn == config.max_faults:
            return False
        is_due = self._next_at is not None and now >= self._next_at
        if is_due or self._next_at is None:
            self._next_at = now + self._interval_seconds
        if is_due:
            self._num_drawn += 1
            self._armed[next(self._ids)] = self.draw()
        return is_due

    def pause(self) -> None:
        """Begin the interval afresh at the next tick, so that a job that has restarted trains for a while."""
        self._next_at = None

    def draw(self) -> Fault:
        """Draw a random fault. The same seed gives the same sequence, whatever becomes of the replicas."""
        replica = self._random.randrange(self._num_replicas)
        kind = self._random.choice(self._config.kinds)
        phase = self._random.choice(self._config.phases)
        if phase == "startup" and kind in KINDS_NEEDING_A_MODEL:
            phase = "compute"
        return Fault(kind=kind, replica=replica, phase=phase)

    def armed_for(self, slot: int) -> dict[int, Fault]:
        return {number: fault for number, fault in self._armed.items() if fault.replica == slot}

    def strike(self, number: int) -> Fault | None:
        """Disarm a fault that a rank is about to inject. Returns None if the fault was not armed."""
        return self._armed.pop(number, None)
