"""What a launcher is handed to run. An adapter implements it, and importing this does not import torch."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from torchtitan_monarch.config.schema import FaultToleranceConfig

if TYPE_CHECKING:
    from torchtitan_monarch.ft.replica.interfaces import SupervisedRankContext

Train = Callable[[FaultToleranceConfig, "SupervisedRankContext"], None]
"""A rank's whole work. It is called with torchrun's variables set."""


class Workload(Protocol):
    """It is pickled and sent to each rank, and loading it must import no framework."""

    @property
    def preloader(self) -> str:
        """`module:function`, which imports what every rank needs and runs none of the user's code."""

    @property
    def has_epilogue(self) -> bool:
        """It has code that one replica runs once training is complete."""

    def load(self) -> Train:
        """In a rank that has its device mask."""
