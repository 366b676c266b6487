"""All that a replica needs of the framework that trains in it, and of the launcher that started it.

`adapters/session.py` has the other direction: the calls that a framework makes, and their order.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch

from torchtitan_monarch.config.schema import FaultPhase
from torchtitan_monarch.ft.checkpoint.interfaces import CheckpointTrainer
from torchtitan_monarch.ft.memory.client import CopyStoreClient
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.replica.effects import End
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.replica.feed import Feed
from torchtitan_monarch.ft.roster.link.rank import RankLink
from torchtitan_monarch.ft.state.backward import Backward
from torchtitan_monarch.ft.state.tallies import Tally
from torchtitan_monarch.store.settings import CheckpointSettings

if TYPE_CHECKING:
    from torchtitan_monarch.ft.replica.runtime import ReplicaRuntime


class TrainerAdapter(CheckpointTrainer, Protocol):
    """Gives a replica access to one framework's model, optimizer, step and checkpoint format.

    Each framework implements it and passes it to `Session.attach`. One thread at a time calls it, from
    inside the session's methods or while the training thread waits:

    | When | Calls |
    |---|---|
    | A run starts with no checkpoint of ours | `load_own_checkpoint`, then `saved_places` |
    | A run resumes | `load_contents` |
    | After either, a heal or a rollback | `return_to`, then `go_to_step` |
    | Before a step, in a job that its data bounds | `set_rate` |
    | The replica offers an update | `cursor` |
    | The replica saves | `cursor`, `checkpoint_contents`, and at the end `export` |

    The base class, `CheckpointTrainer`, has the members that checkpoints use.
    """

    device: torch.device
    model_parts: Sequence[torch.nn.Module]
    optimizers: Sequence[torch.optim.Optimizer]
    """The optimizers' state must exist before the first step, so that a joiner has tensors to heal into."""

    feed: Feed
    """The feed that `Session.open_feed` has returned."""

    dp_degree: int
    """The number of this replica's ranks that read different data."""

    has_static_gradients: bool
    """Whether a CUDA graph or DDP holds on to the gradients' memory, so that they must not move."""

    backward: Backward | None
    """The order in which gradients are completed, if a reduce may overlap a pass. The session sets it."""

    tallies: Sequence[Tally]
    """The small tensors that are reduced with each step's gradients. A step that is dropped clears them."""

    def canonical_name(self, name: str) -> str:
        """Return a weight's name as checkpoints have it, without the prefixes that wrappers add."""

    def go_to_step(self, step: int) -> None:
        """Set the step, and the learning rate to what it is after that many steps."""

    def set_rate(self, step: float) -> None:
        """Set only the learning rate, to what it is after that many steps."""


class RankContext(Protocol):
    """Gives one rank its place in the job: the rules, the secret, an address and the link to the roster.

    Each launcher implements it, and is told through the `on_` methods how far the replica has come.
    """

    name: str
    """The name of this replica's own output folder. It is known before the slot is."""

    rules: Rules
    token: str
    """The job's secret."""

    host: str
    """The address to listen on."""

    backend: str
    """`gloo` or `nccl`, for the group between replicas."""

    logs_metrics: bool
    """Whether the launcher writes TensorBoard and W&B for the whole job."""

    @property
    def link(self) -> RankLink: ...

    def on_ranks_met(self) -> None:
        """The replica's ranks can now talk to each other. The adapter calls it."""

    def open_copy_store(self) -> CopyStoreClient | None:
        """Return this rank's one client of its host's store, once the ranks have met.

        It is None if memory copies are turned off, or if nothing here outlives the rank.
        """

    def on_ready(self, replica: "ReplicaRuntime") -> None:
        """The trainer is built and compiled."""

    def on_taking(self, commit: Commit, checkpointing: CheckpointSettings) -> None:
        """This rank is about to apply the commit, or has fetched it and has yet to say so."""

    def fault_point(self, phase: FaultPhase, step: int) -> None:
        """Inject any fault that `[chaos]` has planned for this phase and step. Any thread calls it."""

    def on_end(self, end: End, step: int) -> None:
        """The replica has ended at that step. Another thread calls it if the trainer is stuck."""


class SupervisedRankContext(RankContext, Protocol):
    """The context of a rank that a controller has started."""

    def await_epilogue(self) -> None:
        """Wait, once training is complete. It returns only in the replica that is to run the epilogue."""
