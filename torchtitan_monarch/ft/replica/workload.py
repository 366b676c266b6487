"""The job that a launcher runs in each rank. An adapter implements it. This module imports no torch."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from torchtitan_monarch.config.schema import FaultToleranceConfig

if TYPE_CHECKING:
    from torchtitan_monarch.ft.replica.interfaces import SupervisedRankContext

Train = Callable[[FaultToleranceConfig, "SupervisedRankContext"], None]
"""A rank's whole work. It is called with torchrun's variables set."""


class Workload(Protocol):
    """Describes a recipe or a script to the launcher, which knows no framework.

    It is pickled and sent to each rank, and unpickling it must import no framework.
    """

    @property
    def preloader(self) -> str:
        """The `module:function` that imports what every rank needs and runs none of the user's code."""

    @property
    def has_epilogue(self) -> bool:
        """Whether there is code that one replica runs once training is complete."""

    def load(self) -> Train:
        """Import the framework and return the rank's work. The rank has its device mask by now."""
