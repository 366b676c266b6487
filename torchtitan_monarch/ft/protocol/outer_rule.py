"""The settings of the outer optimizer for each commit."""

import math
from typing import NamedTuple

_SLOW_GAIN_FACTOR = 2.0
_MEMORY_PART_OF_STEPS = 0.25
_RISING_STEPS = 1000
_FADING_PART_OF_RUN = 0.1
# No longer memory, and no more replicas, have been measured.
_LONGEST_MEMORY_STEPS = 2000
_MOST_REPLICAS = 16

# The rule with a short memory.
_SHORT_FADING_PART_OF_RUN = 0.25
_FULL_GAIN_STEPS = 20
_MAX_MOMENTUM = 0.85


class OuterSGD(NamedTuple):
    """These are the settings of the SGD that applies the replicas' average change to the anchor."""

    lr: float
    momentum: float
    nesterov: bool
    lookahead: float | None = None
    """A Nesterov step is the average plus a multiple of the buffer. That is this, or else `momentum`."""

    @property
    def buffer_weight(self) -> float:
        return self.momentum if self.lookahead is None else self.lookahead

    @property
    def gain(self) -> float:
        """How far the weights move in the long run, as a multiple of the replicas' average change."""
        return self.lr * (1 + self.buffer_weight / (1 - self.momentum))


AVERAGE = OuterSGD(lr=1.0, momentum=0.0, nesterov=False)
FIXED_DEFAULTS = OuterSGD(lr=0.7, momentum=0.9, nesterov=True)
"""A config that sets any outer key has a fixed rule, and these fill in the keys that it leaves out."""


def best_gain(num_replicas: int) -> float:
    """Return the factor by which the average of the replicas' changes falls short of plain training.

    Adam sizes a replica's steps by the noise of its own batch, which is this much above the noise of all
    batches together.
    """
    return math.sqrt(num_replicas)


def adaptive(num_replicas: int, round_steps: int, step: int, end_step: int) -> OuterSGD:
    """Return the settings for the commit at `step`.

    The average counts once, and a slow momentum supplies the rest of the gain. Where the loss curves sharply
    the replicas reach its floor within a round, and their averages cancel over many rounds. So a momentum
    with a long memory pushes only where the way is flat, and can push harder than a short one.

    The gain rises while the memory fills, and fades at the end, where it would only add noise.
    """
    share = min(1.0, step / _RISING_STEPS) * min(1.0, (1 - step / end_step) / _FADING_PART_OF_RUN)
    extra_gain = (_SLOW_GAIN_FACTOR * best_gain(min(num_replicas, _MOST_REPLICAS)) - 1) * share
    memory_steps = min(_MEMORY_PART_OF_STEPS * step, _LONGEST_MEMORY_STEPS)
    # The first of these keeps the lookahead within Nesterov's, beyond which a commit would overshoot.
    momentum = max(extra_gain / (1 + extra_gain), 1 - round_steps / memory_steps)
    return OuterSGD(lr=1.0, momentum=momentum, nesterov=True, lookahead=extra_gain * (1 - momentum))


def with_short_memory(num_replicas: int, round_steps: int, progress: float) -> OuterSGD:
    """Return the settings of a stored run's adaptive rule, when the share `progress` of the run is done.

    Nesterov momentum supplies the gain, and would overshoot in short rounds.
    """
    share = min(1.0, round_steps / _FULL_GAIN_STEPS) * min(1.0, (1 - progress) / _SHORT_FADING_PART_OF_RUN)
    gain = 1 + (best_gain(num_replicas) - 1) * share
    return OuterSGD(lr=1.0, momentum=min(1 - 1 / gain, _MAX_MOMENTUM), nesterov=True)
