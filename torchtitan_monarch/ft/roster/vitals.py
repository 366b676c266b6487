"""What the roster's host has last heard from each rank of one replica."""

from collections.abc import Callable

from torchtitan_monarch.ft.protocol.watchdog import LastPulse, Pulse
from torchtitan_monarch.ft.roster.link.wire import ReplicaPulses, StepStarted


class RankPulses:
    def __init__(self, num_ranks: int, now: float) -> None:
        self._pulses = [(Pulse(), now)] * num_ranks
        self._relayed: set[int] = set()
        self.stepping: StepStarted | None = None
        self.is_announced = False
        self.well_until = 0.0
        """Until then there is no need to look at it, unless another pulse comes."""

    @property
    def heard_at(self) -> float:
        """From the rank that has been silent longest."""
        return min(heard_at for _, heard_at in self._pulses)

    def hear(self, rank: int, pulse: Pulse, now: float) -> None:
        self._pulses[rank], self.well_until = (pulse, now), 0.0
        self._relayed.discard(rank)

    def hear_all(self, pulses: ReplicaPulses, now: float) -> None:
        self.hear(0, pulses.own, now)
        for rank, (pulse, age) in pulses.others.items():
            if rank in self._relayed or now - age >= self._pulses[rank][1]:
                self._pulses[rank] = (pulse, now - age)
                self._relayed.add(rank)

    def signs(self, now: float, host_silence: Callable[[int], float | None]) -> list[LastPulse]:
        """Rank 0's silence says nothing of the ranks that it speaks for."""
        relayed_at = self._pulses[0][1]
        return [
            LastPulse(pulse, (relayed_at if rank in self._relayed else now) - heard_at, host_silence(rank))
            for rank, (pulse, heard_at) in enumerate(self._pulses)
        ]
