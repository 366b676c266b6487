"""Moving averages of the weights, which a framework updates in each of its optimizer's steps."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from torchtitan_monarch.ft.state import tensors

logger = logging.getLogger(__name__)


class WeightAverages:
    """Averages go wherever the optimizer's moments go: in a heal, a rescue and a digest.

    In exact mode they are equal on all replicas. In a method with rounds each replica averages its own
    weights, which every commit brings back to the job's. The base class has no averages.
    """

    name = "ema"
    """The averages' key in a checkpoint, and in `checkpoint.exclude_from_loading`."""

    def by_weight(self) -> Mapping[torch.Tensor, Sequence[torch.Tensor]]:
        """Return the live averages of each weight or buffer, in an order that all replicas share."""
        return {}

    def contents(self) -> dict[str, object]:
        """Return what a checkpoint holds of the averages."""
        return {}

    def contents_in_place(self) -> tuple[dict[str, object], dict[str, torch.Tensor]]:
        """Return `contents` without copying an average, and by its key each average that is not in them.

        Under such a key stands the average's weight, which has the shape and the sharding to store.
        """
        return self.contents(), {}

    def load(self, stored: Collection[str], fill: Callable[[dict[str, object]], None]) -> bool:
        """Have `fill` load the averages whose keys are `stored`. Return whether all of them were."""
        return True

    def flats(self) -> list[torch.Tensor]:
        return [tensors.local(average) for averages in self.by_weight().values() for average in averages]

    def restart(self) -> None:
        """Set every average to its weight, as at the start of a run."""
        for weight, averages in self.by_weight().items():
            for average in averages:
                tensors.local(average).copy_(tensors.local(weight))

    def restart_unless_finite(self) -> None:
        """A replica can drop a round that made its weights NaN, but an average never forgets that round."""
        flats = [flat for flat in self.flats() if flat.numel()]
        if flats and not torch.nn.utils.get_total_norm(flats, float("inf")).isfinite():
            logger.warning("The EMA is not finite, so it starts again from the weights.")
            self.restart()
