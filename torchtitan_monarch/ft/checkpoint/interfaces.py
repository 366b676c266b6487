"""All that saving and restoring need of the replica, the trainer and the model."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from torchtitan_monarch.config.schema import FaultPhase
from torchtitan_monarch.ft.protocol.memory import MemorySource
from torchtitan_monarch.ft.protocol.messages import Start
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state.cursor import Cursor
from torchtitan_monarch.ft.state.ledger import Ledger, Uncommitted
from torchtitan_monarch.store.cursors import StateDict
from torchtitan_monarch.store.descriptions import Naming
from torchtitan_monarch.store.events import RunEvent
from torchtitan_monarch.store.schemas import Manifest
from torchtitan_monarch.store.settings import CheckpointSettings

Contents = dict[str, Any]
"""Tensors and stateful objects by name, as torch's distributed checkpoints take them."""


class _Feed(Protocol):
    def close(self) -> None: ...


class CheckpointTrainer(Protocol):
    """The part of a framework's `TrainerAdapter` that checkpoints use. One thread at a time calls it.

    A trainer may also have a `known_model` (a `KnownModel`), and an `is_purge_exempt` that takes a step.
    """

    checkpointing: CheckpointSettings
    dp_rank: int
    """Which of the replica's readers of data this rank is, or reads the same data as."""

    @property
    def feed(self) -> _Feed: ...

    @property
    def step(self) -> int:
        """The number of the step under way, from 1. Between steps it is the number that are done."""

    def cursor(self) -> Cursor:
        """Return the feed's position and the framework's small state, which each commit keeps by slot."""

    def return_to(self, cursor: Cursor | None) -> None:
        """Take the framework's small state from a cursor, or with None from the start of the run."""

    def checkpoint_contents(self, cursor: Cursor | None, loader: StateDict, step: int) -> Contents:
        """Return what the framework's own checkpoint would hold at `step`."""

    def load_contents(self, load: Callable[[Contents], None], *, with_optimizer: bool) -> None:
        """Have `load` fill in the model and the optimizer's state. The hyperparameters stay the config's."""

    def load_own_checkpoint(self, path: Path | None) -> str | None:
        """Load a checkpoint that the framework wrote without us, or with None the recipe's initial one.

        Return the path that was loaded, if any.
        """

    def saved_places(self, source: str) -> list[tuple[int, StateDict]]:
        """Return, for each shard of the data in such a checkpoint, its position and this rank's state."""

    def export(self, folder: Path, step: int) -> None:
        """Write the final weights to `folder`/step-N, in the form that the recipe asks for."""


class ReplicaProgress(Protocol):
    """Knows the replica's slot, and how far the replica has trained beyond its last commit."""

    @property
    def slot(self) -> int: ...

    def uncommitted(self) -> Uncommitted: ...

    def return_to(self, ledger: Ledger, saved: Uncommitted | None = None) -> None:
        """Go to the ledger's step and place in the data, or on to where `saved` was taken."""


class HeldCopy(Protocol):
    """This rank's part of a memory copy, which is not overwritten until it is released.

    The copy may still be on its way to the host. Any thread may call any method.
    """

    began_at: float
    """When the training thread began the copy, by `time.monotonic`."""

    def host_view(self, live: torch.Tensor) -> torch.Tensor | None:
        """Return where the copy has a contiguous live tensor, or a view into one. This does not wait."""

    def wait(self) -> str:
        """Wait until the copy is on the host. Return what is wrong with it, or an empty string.

        A sound copy is finite, and its anchored parts match the ledger's digests.
        """

    def verify(self) -> bool:
        """Return whether the bytes on the host have the digest that the live tensors had."""

    def release(self) -> None:
        """Let later copies overwrite this copy. A second call does nothing."""


class _Link(Protocol):
    def emit(self, event: RunEvent, /) -> None: ...


class JobAccess(Protocol):
    """The part of a launcher's `RankContext` that checkpoints use."""

    @property
    def rules(self) -> Rules: ...

    @property
    def link(self) -> _Link: ...

    def fault_point(self, phase: FaultPhase, step: int) -> None: ...


class TakeFromReaders(Protocol):
    """Fetches a job's first state from the few replicas that read it, to spare the storage."""

    def __call__(self, ranks: Ranks, start: Start, *, with_optimizer: bool) -> bool:
        """Return False if this replica has to load the state itself."""


class CopyLoad(NamedTuple):
    """This is how the load of a memory copy has ended. It is the same on every rank."""

    problem: str = ""
    has_written: bool = False
    """With a problem: the replica's tensors are no longer what they were."""

    remote_bytes: int = 0


LoadCopy = Callable[[MemorySource], CopyLoad]
"""Makes the replica's state that of a memory copy. Every rank calls it."""


@dataclass(frozen=True)
class Fusion:
    """Makes one weight from some of an older version's. It only moves elements, so it serves moments too."""

    sources: tuple[str, ...]
    fuse: Callable[[list[torch.Tensor]], torch.Tensor]


class KnownModel:
    """What an adapter knows of its model beyond the tensors. The base class knows nothing."""

    def settings(self) -> dict[str, str]:
        """Return settings to add to those that a checkpoint records."""
        return {}

    def fixed_keys(self) -> tuple[str, ...]:
        """Return the keys of `settings` that a resume cannot change."""
        return ()

    def pretrained_path(self) -> str | None:
        """Return what `load_pretrained` would load, without reading it."""
        return None

    def load_pretrained(self) -> str | None:
        """Load pretrained weights in place of the seed's, if any, and return their path. Every rank calls."""
        return None

    def describe(self, folder: Path) -> Naming:
        """Write all that `from_pretrained` needs but the weights. Only one rank of a replica calls this."""
        return Naming(
            refusal="its model is not known to be one of transformers. Have the script save it after "
            "training, as with save_pretrained or torch.save, and run the same command again"
        )

    def migration(
        self, path: Path, manifest: Manifest, keys: Collection[str], *, with_data: bool
    ) -> dict[str, Fusion] | None:
        """Return how to make each renamed weight, if another version of the framework wrote the checkpoint.

        Raises `ConfigError` if this version cannot use the checkpoint.
        """
        return None
