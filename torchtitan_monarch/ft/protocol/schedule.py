"""When each fragment syncs, and what is in it. Pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Sync:
    start: int
    """Deltas are taken after this step."""

    step: int
    """The result is committed after this step."""

    fragments: tuple[int, ...]
    is_last: bool


@dataclass(frozen=True)
class Schedule:
    round_steps: int
    num_fragments: int
    delay_steps: int

    def next_sync(self, committed_step: int, end_step: int) -> Sync:
        """The sync that follows the commit at `committed_step`. The last one has every fragment."""
        round_start = committed_step - committed_step % self.round_steps
        for fragment in range(self.num_fragments):
            step = round_start + (fragment + 1) * self.round_steps // self.num_fragments
            if committed_step < step < end_step:
                return Sync(max(step - self.delay_steps, committed_step + 1), step, (fragment,), False)
        return Sync(end_step, end_step, tuple(range(self.num_fragments)), True)


def crosses_multiple(before: int, after: int, interval: int) -> bool:
    """Whether a multiple of `interval` lies in (before, after]."""
    return after // interval > before // interval


def balance(sizes: Sequence[int], num_fragments: int) -> list[list[int]]:
    """Deal items to fragments, largest first, each to the lightest so far. Returns their indices."""
    fragments: list[list[int]] = [[] for _ in range(num_fragments)]
    totals = [0] * num_fragments
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lightest = totals.index(min(totals))
        fragments[lightest].append(index)
        totals[lightest] += sizes[index]
    return [sorted(fragment) for fragment in fragments]
