"""The settings of the outer optimizer for each commit."""

import math
from typing import NamedTuple

_FULL_GAIN_STEPS = 20
_FADING_PART_OF_RUN = 0.25
_MAX_MOMENTUM = 0.85


class OuterSGD(NamedTuple):
    """These are the settings of the SGD that applies the replicas' average change to the anchor."""

    lr: float
    momentum: float
    nesterov: bool

    @property
    def gain(self) -> float:
        """How far the weights move in the long run, as a multiple of the replicas' average change."""
        return self.lr / (1 - self.momentum)


AVERAGE = OuterSGD(lr=1.0, momentum=0.0, nesterov=False)
FIXED_DEFAULTS = OuterSGD(lr=0.7, momentum=0.9, nesterov=True)
"""A config that sets any outer key has a fixed rule, and these fill in the keys that it leaves out."""


def best_gain(num_replicas: int) -> float:
    """Return the factor by which the average of the replicas' changes falls short of plain training.

    Adam sizes a replica's steps by the noise of its own batch, which is this much above the noise of all
    batches together.
    """
    return math.sqrt(num_replicas)


def adaptive(num_replicas: int, round_steps: int, progress: float) -> OuterSGD:
    """Return the settings for one commit, when the share `progress` of the run is done.

    Momentum supplies the gain. It overshoots in short rounds, and at the end it would only add noise.
    """
    share = min(1.0, round_steps / _FULL_GAIN_STEPS) * min(1.0, (1 - progress) / _FADING_PART_OF_RUN)
    gain = 1 + (best_gain(num_replicas) - 1) * share
    return OuterSGD(lr=1.0, momentum=min(1 - 1 / gain, _MAX_MOMENTUM), nesterov=True)
