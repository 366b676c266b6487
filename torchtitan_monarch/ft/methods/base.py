"""The base class of the sync methods, which is all that the rest of the package knows of them.

The controller asks a method for its rules, and must start without torch. So this file and each method's file
import torch, and the modules that need torch, only inside the functions that a rank calls.
"""

from __future__ import annotations

import contextlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.config.sync_methods import SYNC_METHODS
from torchtitan_monarch.errors import ConfigError

if TYPE_CHECKING:
    import torch

    from torchtitan_monarch.ft.methods.fragment import Fragment, WeightSlice
    from torchtitan_monarch.ft.methods.gradients import Bucket
    from torchtitan_monarch.ft.methods.part import MemberShare, Part, PartAverage
    from torchtitan_monarch.ft.protocol.ledger import Commit
    from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD
    from torchtitan_monarch.ft.protocol.replica.effects import Train
    from torchtitan_monarch.ft.protocol.rules import Rules
    from torchtitan_monarch.ft.protocol.schedule import Schedule, Sync
    from torchtitan_monarch.ft.state.backward import Backward
    from torchtitan_monarch.ft.state.digest import PendingDigest
    from torchtitan_monarch.ft.state.inner import InnerState
    from torchtitan_monarch.ft.state.ledger import Ledger
    from torchtitan_monarch.ft.state.tensors import ModelTensors
    from torchtitan_monarch.ft.state.trainable import Additions, Agreement, TrainableWeights, TrainingChanges
    from torchtitan_monarch.store.events import NoteEvent, WarningEvent


def method_of(settings: FaultToleranceConfig) -> type[SyncMethod]:
    """Return the class of the method that the settings name."""
    name = settings.method
    if name not in SYNC_METHODS:
        known = " or ".join(f'"{each}"' for each in SYNC_METHODS)
        raise ConfigError(f'fault_tolerance.semi_sync_method is "{name}"; set it to {known}.')
    method: type[SyncMethod] = pkgutil.resolve_name(SYNC_METHODS[name])
    return method


class SyncMethod(ABC):
    """A sync method decides what replicas send each other, when, and how the average changes the model.

    The protocol is the same for every method. It forms the quorum, retries a sync that fails, heals a
    replica and saves a checkpoint, and it calls the hooks below wherever methods differ:

    1. The schedule: which steps end in a sync. These are class methods, as the controller calls them.
    2. The state: the tensors that are equal on all replicas, as `Part`s. A part is healed, digested and
       rescued with no further code.
    3. A step: where in the trainer's step the update is offered, and where the commit is awaited.
    4. The merge: taking an update, averaging it with the others', and applying the average.
    5. The checkpoint keys: what is stored besides the framework's own model and optimizer.

    To add a method, write a subclass in a file of its own, and name it in `config/sync_methods.py`.
    A method that syncs in rounds can subclass `LocalSGD`, as `DiLoCo` does, and replace only `merge`.

    Each rank has one instance, which its `SharedState` owns and only the training thread changes. `reduce`
    and `reduce_unfrozen` run beside training, and a donor's and a rescue's threads read the parts.
    """

    # 1. The schedule

    @classmethod
    @abstractmethod
    def schedule(cls, settings: FaultToleranceConfig) -> Schedule:
        """Return the steps at which each fragment is synced."""

    @classmethod
    @abstractmethod
    def adjust_rules(cls, rules: Rules, settings: FaultToleranceConfig) -> Rules:
        """Return the job's rules, with all else that the protocol must know of this method."""

    @classmethod
    def describe(
        cls, settings: FaultToleranceConfig, rules: Rules, commit: Commit
    ) -> Iterator[NoteEvent | WarningEvent]:
        """Yield what the user should be told of the method, when a job starts from `commit`."""
        yield from ()

    # 2. The state

    def __init__(self, local: LocalState, settings: FaultToleranceConfig) -> None:
        from torchtitan_monarch.ft.methods.fragment import BufferFragment
        from torchtitan_monarch.ft.state.trainable import Additions

        self.local = local
        self.settings = settings
        self.additions = Additions()
        """The unfrozen weights that the parts are laid out for."""

        self.buffers: list[Fragment] = []
        """The part for buffers that training changes, if the model has any. It goes in the first fragment."""

        if local.model.averaged:
            self.buffers.append(BufferFragment(local.model.averaged, local.device))

    @property
    @abstractmethod
    def fragments(self) -> Sequence[Sequence[Part]]:
        """The parts of each fragment of the schedule. Checkpoints store their names and their order."""

    @property
    @abstractmethod
    def anchored(self) -> list[Fragment]:
        """The parts that keep anchors apart from the model's weights. Those of `unsynced` come last."""

    @property
    @abstractmethod
    def private_state(self) -> Sequence[InnerState]:
        """The optimizer state that is in no part, because it differs between replicas.

        A joiner copies this state from a donor, and a rescue saves it. It has no digest, and may be cleared.
        """

    @property
    def layout_id(self) -> str | None:
        """A hash of the order in which the update is sent, if that could differ between members."""
        return None

    @property
    def buckets(self) -> Sequence[Bucket]:
        """The weights whose gradients each step sums over the replicas. A method in rounds has none."""
        return ()

    def begin_digests(self) -> dict[str, PendingDigest]:
        """Queue each part's digest on the device. Only a method whose digests may come late needs this."""
        raise NotImplementedError

    def unsynced(self) -> dict[str, Fragment]:
        """Return, by weight, the parts of the weights that are unfrozen here and are in no commit yet."""
        return {}

    def unfrozen_with_parts(self) -> set[str]:
        """Return the unfrozen weights that have a part of their own, synced or not."""
        return set()

    def on_trainable_changed(self) -> None:  # noqa: B027
        """Make the state of each weight that has just been unfrozen, before the optimizer moves it."""

    def arrange(self, additions: Additions) -> None:
        """Lay the parts out for a commit that has these unfrozen weights."""
        weights = self.local.trainable.weights
        self.local.inner.include([weights[name] for name in additions.optimized if name in weights])
        self.additions = additions

    def on_state_whole(self, ledger: Ledger) -> None:  # noqa: B027
        """Note that the tensors are a whole copy of this commit, after a sync, a heal or a load."""

    def begin_check(self, parts: Sequence[Part], ledger: Ledger) -> Callable[[], bool]:
        """Begin to check that no bit of these parts has flipped. Any thread may call the result to finish."""
        names = {part.name for part in parts} & ledger.digests.keys()
        anchored = [part for part in self.anchored if part.name in names]
        return lambda: all(part.has_digest(ledger.digests[part.name]) for part in anchored)

    # 3. A step

    @classmethod
    def watch_backward(
        cls, weights: Iterable[torch.Tensor], settings: FaultToleranceConfig, *, backend: str, num_ranks: int
    ) -> Backward | None:
        """Hook into the backward pass before the warm-up, if the method sends anything during a pass."""
        return None

    def guard_optimizers(self) -> contextlib.AbstractContextManager[object]:
        """Return a context for a script's loop, which refuses any use of optimizers that cannot be healed."""
        return contextlib.nullcontext()

    @abstractmethod
    def join(self, replica: ReplicaControl, train: Train) -> None:
        """Have a joiner take part in the sync of `train`, with no update."""

    @abstractmethod
    def skip_idle_step(self, replica: ReplicaControl, *, wants_end: bool) -> bool:
        """Decide on a step that has no data. Return True if the trainer is to leave the step out."""

    def after_last_pass(self, replica: ReplicaControl) -> bool:
        """Run before clipping. Return False if the optimizer must not apply this step's gradients."""
        return True

    def before_update(self, replica: ReplicaControl) -> bool:
        """Run once or more between `after_last_pass` and the optimizer. Return False to skip the step."""
        return True

    def on_optimizer_stepped(self) -> None:  # noqa: B027
        """Run inside the optimizer's step, at its end."""

    @abstractmethod
    def after_step(self, replica: ReplicaControl) -> None:
        """Run when the trainer has finished the step."""

    # 4. The merge

    def take_update(self, fragment: int) -> TakenUpdate:
        """Have the parts of a fragment take this replica's update. The work may only be queued on a GPU."""
        return TakenUpdate.of(self.fragments[fragment])

    @abstractmethod
    def update_scale(self, lr_sum: float) -> float:
        """Return what an update's norm is proportional to, given the sum of its steps' learning rates."""

    def num_moved_weights(self, fragment: int) -> int:
        """Return how many elements of this rank's update grow with the learning rate.

        From this count the protocol estimates the norm of a healthy first update. 0 means no estimate.
        """
        return 0

    def reduce(self, reduction: Reduction) -> Average:
        """Average the members' updates. This must change no state, because it may be abandoned or retried."""
        average = Average()
        for fragment, share in reduction.shares.items():
            for part in self.fragments[fragment]:
                average.parts.append(part.reduce(share, has_update=part.name in reduction.taken))
        return average

    @abstractmethod
    def reduce_unfrozen(
        self, reduction: Reduction, sent: Mapping[int, TrainingChanges], average: Average
    ) -> None:
        """Add to `average` the weights that no part holds, given what each sender has frozen and unfrozen.

        Replicas need not unfreeze a weight in the same step, so they learn of such weights only in the sync.
        """

    def adopt_agreement(self, agreement: Agreement) -> None:
        """Freeze and unfreeze what the senders have, before the commit. This moves no weight."""
        self.local.trainable.adopt(agreement.changes)

    def may_apply(self, is_cancelled: Callable[[], bool]) -> bool:
        """Return whether to apply a commit that the protocol has ordered. `is_cancelled` is a collective."""
        return True

    def keeps_progress(self, sync: Sync, step: int) -> bool:
        """Return whether the local weights keep what the update left out: later steps, and rounding."""
        has_sent_all = step == sync.start and self.settings.rounds.delta_dtype == "float32"
        return not (has_sent_all or sync.is_last)

    def apply(self, average: Average, sgd: OuterSGD, *, keep_progress: bool) -> bool:
        """Apply the average. Return True if that completes the commit, and False if the optimizer will."""
        while average.parts:  # Each is freed as soon as it is applied.
            average.parts.pop(0).apply(sgd, keep_progress=keep_progress)
        return True

    def digests_to_keep(self, digests: dict[str, str]) -> dict[str, str]:
        """Return the digests that carry over to the next commit. The synced parts are then hashed anew."""
        return digests

    def merged_digests(self) -> dict[str, str]:
        """Return the digests that parts have worked out in their latest merge, by the part's name."""
        return {}

    # 5. The checkpoint keys

    def load_checkpoint_tensors(
        self, stored: Collection[str], fill: Callable[[dict[str, object]], None]
    ) -> None:
        """Have `fill` load the `stored` keys. What a checkpoint of another method lacks stays as it is."""
        # A rank has no key for a weight of which its shard is empty.
        pieces = {key: piece for key, piece, _ in self.stored_slices() if key in stored}
        whole = {key: piece.empty_weight_on_host() for key, piece in pieces.items()}
        fill(dict(whole))
        for key, piece, live in self.stored_slices():
            if key in whole:
                live.copy_(piece.within(whole[key]))

    def stored_slices(self) -> Iterator[tuple[str, WeightSlice, torch.Tensor]]:
        """Yield each live tensor that a checkpoint stores, with its key and its slice of a weight.

        The outer state `KIND` of a weight is `outer.KIND.WEIGHT`. The model's own keys hold the anchors, so
        an anchor needs `outer.anchor.WEIGHT` only where the weight's dtype would round it.
        """
        for fragment in self.anchored:
            for piece, anchor, outer_state in fragment.slices():
                for kind, live in outer_state.items():
                    yield f"outer.{kind}.{piece.weight_name}", piece, live
                if piece.tensor.dtype != anchor.dtype:
                    yield f"outer.anchor.{piece.weight_name}", piece, anchor

    def slices_of_kind(self, kind: str) -> list[tuple[WeightSlice, torch.Tensor]]:
        """Return one kind of `stored_slices`, or the replica's own weights for the kind `local`."""
        if kind == "local":
            return [(piece, piece.weights) for fragment in self.anchored for piece, _, _ in fragment.views()]
        prefix = f"outer.{kind}."
        return [(piece, live) for key, piece, live in self.stored_slices() if key.startswith(prefix)]


@dataclass(frozen=True)
class LocalState:
    """A sync method is built from one rank's model and optimizers, which are the same for every method."""

    device: torch.device
    model_parts: Sequence[torch.nn.Module]
    model: ModelTensors
    inner: InnerState
    trainable: TrainableWeights
    gradient_order: Sequence[int]
    """The `id` of each weight, in the order in which a backward pass completes their gradients."""

    current_step: Callable[[], int]


class ReplicaControl(Protocol):
    """A method's step hooks move the replica through a sync with these calls, on the training thread.

    Some of them are collectives, so every rank must make the same calls in the same order.
    """

    @property
    def step(self) -> int:
        """The trainer's step."""

    @property
    def train(self) -> Train:
        """The protocol's order to train, which names the next sync."""

    @property
    def base(self) -> Commit:
        """The commit on which the current step builds."""

    @property
    def has_offered(self) -> bool:
        """Whether the update for the next sync has been offered."""

    def begin_training(self, train: Train) -> None:
        """Send the trainer into its next step, under this order."""

    def go_to_step(self, step: int) -> None:
        """Set the trainer's step, and its learning rate with it."""

    def is_hurried(self) -> bool:
        """Return whether the others wait for this replica, so that it should cut its round short."""

    def may_train_on(self) -> bool:
        """Return whether the commit is late, and the replica may take another step meanwhile."""

    def offer_update(self, train: Train, *, wants_end: bool = False) -> None:
        """Take the update and ask for a quorum, without waiting for either."""

    def wait_for_commit(self) -> None:
        """Wait until the commit is applied, or the protocol has other work for the trainer."""

    def skip_to_commit(self) -> None:
        """Jump to the step of the next commit, and wait for that commit."""

    def report_no_data(self) -> None:
        """Tell the protocol that this replica will offer no update, because its data has ended."""

    def begin_sum(self) -> bool:
        """Offer the gradients, and queue their sum on the device. Return False if the step was dropped."""

    def await_sum(self) -> Commit | None:
        """Wait until the sum may be applied, and return its commit. Return None if the step was dropped."""

    def skip_optimizer_step(self) -> None:
        """Complete a commit that waits for the optimizer, with the weights as they are."""

    def finish_commit(self) -> None:
        """Tell the protocol of a commit that the optimizer has completed."""


@dataclass(frozen=True)
class TakenUpdate:
    """A taken update names one fragment's parts and gives their norm. The tensors stay in the parts."""

    part_names: list[str]
    squared_norm: torch.Tensor

    @classmethod
    def of(cls, parts: Sequence[Part]) -> TakenUpdate:
        """Have each of the parts take its update."""
        first, *others = [part.take_update() for part in parts]
        return cls([part.name for part in parts], sum(others, first))


@dataclass(frozen=True)
class Reduction:
    """A reduction gives a method all that it needs for one attempt at a sync's all-reduces."""

    sync: Sync
    shares: Mapping[int, MemberShare]
    """This member's share in each fragment of the sync, in the sync's order."""

    taken: Collection[str]
    """The names of the parts that have taken an update. A joiner has none."""

    own_slot: int


@dataclass
class Average:
    """An average holds the results of a sync's all-reduces until the protocol orders the commit."""

    parts: list[PartAverage] = field(default_factory=list)
    agreement: Agreement | None = None
    """Which weights the senders have frozen or unfrozen. None if no sender has done either."""

    first_synced: set[str] = field(default_factory=set)
    """The unfrozen weights that get a part of their own with this commit."""
