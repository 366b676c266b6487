"""All that a replica needs of the trainer in it, and of whoever launched it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch

from torchtitan_monarch.config.schema import FaultPhase
from torchtitan_monarch.ft.methods.gradients import Router
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.replica.effects import End
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.replica.feed import Feed
from torchtitan_monarch.ft.roster.link.rank import RankLink
from torchtitan_monarch.ft.settings import Checkpointing
from torchtitan_monarch.ft.state.backward import Backward
from torchtitan_monarch.ft.state.cursor import Cursor

if TYPE_CHECKING:
    from torchtitan_monarch.ft.replica.runtime import ReplicaRuntime

Contents = dict[str, Any]
"""Tensors and stateful objects by name, as torch's distributed checkpoints take them."""


class TrainerAdapter(Protocol):
    """An adapter implements this for its framework. One thread at a time calls it."""

    device: torch.device
    model_parts: Sequence[torch.nn.Module]
    optimizers: Sequence[torch.optim.Optimizer]
    checkpointing: Checkpointing
    feed: Feed
    dp_degree: int
    """Ranks of this replica that read different data."""

    dp_rank: int
    """Which of them this one is, or reads the same data as."""

    full_tokens: int
    """In one of this replica's steps, if no label is masked. It must not change from step to step."""

    backward: Backward | None
    """With a sync at every step, one that has learned from a pass. With None, no reduce overlaps a pass."""

    routers: Sequence[Router]

    @property
    def step(self) -> int: ...

    def canonical_name(self, name: str) -> str:
        """A weight's name without the marks of wrappers, as checkpoints have it."""

    def go_to_step(self, step: int) -> None:
        """Set the step, and the learning rate to what it is after that many."""

    def set_rate(self, step: float) -> None:
        """Set only the learning rate."""

    def cursor(self) -> Cursor: ...

    def return_to(self, cursor: Cursor | None) -> None:
        """Take the trainer's own state from a cursor, or from the start of the run."""

    def checkpoint_contents(self, cursor: Cursor | None, loader: dict[str, Any], step: int) -> Contents:
        """What the framework's own checkpoint would hold at `step`."""

    def load_contents(self, load: Callable[[Contents], None], *, with_optimizer: bool) -> None:
        """Have `load` fill in the model and the optimizer's state. Its hyperparameters stay the config's."""

    def load_own_checkpoint(self, path: Path | None) -> str | None:
        """Load one that the framework wrote without us, or else the recipe's initial one. Returns which."""

    def saved_places(self, source: str) -> list[tuple[int, dict[str, Any]]]:
        """For each shard in such a checkpoint: its position, and this rank's loader state there."""

    def export(self, folder: Path, step: int) -> None:
        """Write the final weights to `folder`/step-N, in the form that the recipe asks for."""


class RankContext(Protocol):
    """A launcher implements this for each rank."""

    name: str
    """Names this replica's own output folder. It is known before the slot is."""

    rules: Rules
    token: str
    """The job's secret."""

    host: str
    """The address to listen on."""

    backend: str
    """`gloo` or `nccl`, for the group between replicas."""

    logs_metrics: bool
    """The launcher writes TensorBoard and W&B for the whole job."""

    @property
    def link(self) -> RankLink: ...

    def on_ranks_met(self) -> None:
        """The replica's ranks can now talk to each other."""

    def on_ready(self, replica: "ReplicaRuntime") -> None:
        """The trainer is built and compiled."""

    def on_taking(self, commit: Commit, checkpointing: Checkpointing) -> None:
        """This rank is about to apply the commit, or has fetched it and has yet to say so."""

    def fault_point(self, phase: FaultPhase, step: int) -> None:
        """A point at which a fault may be injected. Any thread calls it."""

    def on_end(self, end: End, step: int) -> None:
        """The replica has ended at that step. It is called on another thread if the trainer is stuck."""


class SupervisedRankContext(RankContext, Protocol):
    """One under a controller."""

    def await_epilogue(self) -> None:
        """Once training is complete. It returns only in the replica that is to run the epilogue."""
