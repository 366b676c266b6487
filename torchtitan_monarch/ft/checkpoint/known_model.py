"""What an adapter may know of its model beyond the tensors. A trainer offers it as `known_model`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from torchtitan_monarch.store.descriptions import Naming
from torchtitan_monarch.store.schemas import Manifest

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Fusion:
    """Makes one weight from some of an older version's. It only moves elements, so it serves moments too."""

    sources: tuple[str, ...]
    fuse: Callable[[list["torch.Tensor"]], "torch.Tensor"]


class KnownModel:
    """By itself it stands for a model of which nothing is known."""

    def settings(self) -> dict[str, str]:
        """Added to those that a checkpoint records."""
        return {}

    def fixed_keys(self) -> tuple[str, ...]:
        """Those of `settings` that a resume cannot change."""
        return ()

    def pretrained_path(self) -> str | None:
        """Return what `load_pretrained` would load, without reading it."""
        return None

    def load_pretrained(self) -> str | None:
        """Every rank calls it where a run would start from the seed. Returns what it has loaded."""
        return None

    def describe(self, folder: Path) -> Naming:
        """Write all that `from_pretrained` needs but the weights. Only one rank of a replica calls it."""
        return Naming(
            refusal="its model is not known to be one of transformers. Have the script save it after "
            "training, as with save_pretrained or torch.save, and run the same command again"
        )

    def migration(
        self, path: Path, manifest: Manifest, keys: Collection[str], *, with_data: bool
    ) -> dict[str, Fusion] | None:
        """By new name, if another version of the framework wrote it. `ConfigError` if it cannot be used."""
        return None
