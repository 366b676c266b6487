"""When each fragment syncs, and which weights are in which fragment."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

# Replicas drift apart fastest at the start of training, so rounds begin at one step and grow slowly.
_STEPS_PER_STEP_OF_GROWTH = 40


@dataclass(frozen=True)
class Sync:
    """This is the plan of one sync: when it begins, when it is committed, and what it covers."""

    start: int
    """Deltas are taken after this step."""

    step: int
    """The result is committed after this step."""

    fragments: tuple[int, ...]
    is_last: bool
    round_steps: int = 1
    """The steps since these fragments were last synced."""


@dataclass(frozen=True)
class Schedule:
    """A schedule syncs each fragment once in a round, at evenly spaced steps."""

    round_steps: int
    num_fragments: int
    delay_steps: int
    """The steps that a replica trains on between a sync's start and its commit."""

    @property
    def grown_at(self) -> int:
        """The step from which growing rounds have their full length."""
        starts = itertools.count(0, self.round_steps)
        return next(start for start in starts if self._num_short_rounds(start) == 1)

    def next_sync(self, committed_step: int, end_step: int, *, grows: bool = False) -> Sync:
        """Return the sync that follows the commit at `committed_step`. The last one has every fragment.

        With `grows`, each early round is cut into short rounds, which sync every fragment at once.
        """
        round_start = committed_step - committed_step % self.round_steps
        num_short_rounds = self._num_short_rounds(round_start) if grows else 1
        is_cut = num_short_rounds > 1
        num_syncs = num_short_rounds if is_cut else self.num_fragments
        for number in range(num_syncs):
            step = round_start + (number + 1) * self.round_steps // num_syncs
            if not committed_step < step < end_step:
                continue
            if is_cut:
                return self._short_round(committed_step, step)
            start = max(step - self.delay_steps, committed_step + 1)
            return Sync(start, step, (number,), is_last=False, round_steps=self.round_steps)
        round_steps = end_step - committed_step
        return Sync(end_step, end_step, self._all_fragments, is_last=True, round_steps=round_steps)

    def whole_sync(self, step: int) -> Sync:
        """Return a sync of every fragment that comes out of turn, with no delay."""
        return Sync(step, step, self._all_fragments, is_last=False, round_steps=self.round_steps)

    @property
    def _all_fragments(self) -> tuple[int, ...]:
        return tuple(range(self.num_fragments))

    def _short_round(self, committed_step: int, step: int) -> Sync:
        """The delay shrinks in proportion to the round."""
        length = step - committed_step
        delay = self.delay_steps * self.num_fragments * length // self.round_steps
        start = max(step - delay, committed_step + 1)
        return Sync(start, step, self._all_fragments, is_last=False, round_steps=length)

    def _num_short_rounds(self, round_start: int) -> int:
        wanted = max(1, (round_start + self.round_steps // 2) // _STEPS_PER_STEP_OF_GROWTH)
        return max(1, round(self.round_steps / wanted))


def crosses_multiple(before: int, after: int, interval: int) -> bool:
    """Return whether a multiple of `interval` lies in (before, after]."""
    return after // interval > before // interval


def balance(sizes: Sequence[int], num_fragments: int) -> list[list[int]]:
    """Return each fragment's items, by index. The largest go first, each to the lightest fragment so far."""
    fragments: list[list[int]] = [[] for _ in range(num_fragments)]
    totals = [0] * num_fragments
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lightest = totals.index(min(totals))
        fragments[lightest].append(index)
        totals[lightest] += sizes[index]
    return [sorted(fragment) for fragment in fragments]
