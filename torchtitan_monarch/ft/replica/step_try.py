"""What one try at a step of exact mode has under way on a rank, and how that is undone."""

import functools
from collections.abc import Callable, Sequence

import torch

from torchtitan_monarch.ft.methods.base import SyncMethod
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.replica.collectives import CollectiveFailure, Collectives
from torchtitan_monarch.ft.replica.gradient_sum import GradientSum, SumStream
from torchtitan_monarch.ft.replica.interfaces import TrainerAdapter
from torchtitan_monarch.ft.replica.passes import Passes
from torchtitan_monarch.ft.replica.workers_group import WorkersGroup
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.ledger import has_gradient_anywhere
from torchtitan_monarch.ft.state.tallies import ReduceOp, Tally
from torchtitan_monarch.ft.threads import AbandonedError


class StepTensors:
    """These are the tensors that a step's passes write to: gradients, tallies and the model's counters."""

    def __init__(self, trainer: TrainerAdapter, method: SyncMethod) -> None:
        local = method.local
        self.trainer = trainer
        self.method = method
        self.stream = None if local.device.type == "cpu" else SumStream(local.device)
        self._weights = list(local.trainable.weights.values())
        self._counters = [each for each in local.model.copied.values() if each.dtype == torch.int64]

    def split_tallies(self) -> tuple[list[torch.Tensor], list[Tally]]:
        """Return the tallies that ride with the last bucket, as flat tensors, and the other tallies."""
        riders = []
        others = []
        for tally in self.trainer.tallies:
            if tally.can_ride and tally.tensor.device == self.method.local.model.device:
                riders.append(tensors.local(tally.tensor))
            else:
                others.append(tally)
        return riders, others

    def has_gradient(self) -> bytes:
        return bytes(weight.grad is not None for weight in self._weights)

    def gradient_norm(self) -> torch.Tensor:
        """Return the norm of this rank's gradients, which is a pass over all of them."""
        flats = [tensors.local(weight.grad) for weight in self._weights if weight.grad is not None]
        return torch.nn.utils.get_total_norm([flat for flat in flats if len(flat)])

    def forget_unused_gradients(self, data_positions: dict[int, bytes]) -> None:
        """Given zeros, weight decay and momentum would move a weight that no replica has used."""
        is_used = has_gradient_anywhere(data_positions, len(self._weights))
        for weight, used in zip(self._weights, is_used, strict=True):
            if not used:
                weight.grad = None

    def discard_gradients(self) -> None:
        for weight in self._weights:
            if not self.trainer.has_static_gradients:
                weight.grad = None
            elif weight.grad is not None:
                tensors.local(weight.grad).zero_()

    def copy_counters(self) -> Sequence[torch.Tensor]:
        """Return the values of the counters, such as BatchNorm's. The other buffers have anchors."""
        flats = [tensors.local(counter) for counter in self._counters]
        return torch.cat(flats).split([len(flat) for flat in flats]) if flats else ()

    def restore_counters(self, values: Sequence[torch.Tensor]) -> None:
        for counter, value in zip(self._counters, values, strict=False):
            tensors.local(counter).copy_(value)


class StepTry:
    """One try at a step, from its `Train` until it is applied or dropped. Only the training thread uses it.

    A rank's first failure is kept, and not raised. The rank goes on through the same phases as its fellows,
    leaves out its collectives between replicas, and tells its fellows when they next meet.
    """

    def __init__(
        self, train: fx.Train, passes: Passes, step_tensors: StepTensors, collectives: Collectives
    ) -> None:
        self.train = train
        self.passes = passes
        self._tensors = step_tensors
        self._collectives = collectives
        # A replica that takes no passes changes no counter, and may be about to load them.
        self._counters = () if train.is_joining else step_tensors.copy_counters()
        self.failure: CollectiveFailure | None = None

        # From the exchange of token counts.
        self.workers: WorkersGroup | None = None
        self.has_counted = False
        self.is_void = False
        """The exchange has failed, and every rank knows it."""

        self.has_equal_passes = False
        self.scale = 1.0
        """The factor from this replica's gradients to its share of the job's."""

        self.to_own_mean = 1.0
        """The factor from this replica's gradients to the mean over its own tokens."""

        # From the offer.
        self.is_intact: Callable[[], bool] = lambda: True
        self.buffers_norm: torch.Tensor | None = None
        """Zero, or NaN if a buffer that the passes have changed is not finite."""

        self.data_positions: dict[int, bytes] = {}

        # From the sum.
        self.gradient_sum: GradientSum | None = None
        self.order: fx.Reduce | fx.ReduceAndConfirm | None = None
        """The order for a sum that is queued, and has not been answered."""

        self.norm: tensors.HostCopy | None = None
        """The framework's own norm of the sum, over all the replica's ranks."""

        self.agreed_norm: float | None = None
        self.is_confirmed = False

    def copy_norm(self, norm: torch.Tensor) -> tensors.HostCopy:
        """Send a norm of the gradients on its way to the host. It becomes NaN if a buffer is not finite."""
        return tensors.HostCopy(norm if self.buffers_norm is None else norm + self.buffers_norm.to(norm))

    # Collectives between replicas

    def attempt(self, collectives: Callable[[], None]) -> None:
        """Call the function, unless this try has failed already."""
        if self.failure is None:
            self.failure = self._collectives.attempt(collectives)
        if self.failure is not None and self.gradient_sum is not None:
            self.gradient_sum.group.abort()
            self.gradient_sum.drop()

    def check(self, task: int) -> Callable[[], None]:
        """Return what a wait for peers calls now and then. It raises to end the wait."""

        def check() -> None:
            if self.passes.are_queued:
                self._collectives.note_progress()
                self.passes.poll()
            self._collectives.raise_if_abandoned(task)

        return check

    def exchange(self, kind: str, own: bytes, task: int) -> list[bytes]:
        """Return every worker's message of this kind."""
        assert self.workers is not None
        about = f"{self.train.sync.step} {self._tensors.method.layout_id}"
        return self.workers.exchange(kind, own, self.check(task), about=about)

    def open_sum(self) -> GradientSum:
        """Return the sum of the gradients, which begins on whichever group is open."""
        if self.gradient_sum is None:
            group = self._collectives.group
            if group is None:
                raise AbandonedError("its group was aborted during the step")
            self.gradient_sum = GradientSum(
                group,
                self._tensors.method.buckets,
                self._tensors.stream,
                scale=self.scale,
                is_static=self._tensors.trainer.has_static_gradients,
                riders=self._tensors.split_tallies()[0],
            )
        return self.gradient_sum

    def queue_all_reduce(self, task: int, tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
        """Reduce a tensor for later work on the device. The result counts only once the sum is finished."""
        self.open_sum().all_reduce(tensor, op, self.check(task))

    def all_reduce(self, task: int, tensor: torch.Tensor, op: ReduceOp = "sum") -> None:
        """Reduce a tensor, and wait for the result."""
        group = self.open_sum().group
        group.finish([group.begin_all_reduce(tensor, op)], self.check(task))

    def finish_sum(self, task: int) -> None:
        if self.gradient_sum is not None:
            finish = self.gradient_sum.finish
            self.attempt(functools.partial(finish, self.check(task), self._collectives.note_progress))

    # The end of the try

    def end_overlap(self) -> bool:
        """Stop watching the backward pass. Return whether this rank has sent a gradient too early."""
        backward = self._tensors.trainer.backward
        if backward is None:
            return False
        backward.stop()
        return self.gradient_sum is not None and self.gradient_sum.was_too_early(backward.completed_again())

    def note_committed(self) -> None:
        self.gradient_sum = None
        self._counters = ()

    def rewind(self) -> None:
        """Undo all that the passes have left behind. This may be called again."""
        self.end_overlap()
        self.drop_gradients()
        self.passes.wait()
        self._tensors.restore_counters(self._counters)
        self._counters = ()

    def drop_gradients(self) -> None:
        """Leave nothing of this try on the device, and nothing that could still write to the gradients."""
        gradient_sum = self.gradient_sum
        self.gradient_sum = None
        if gradient_sum is not None:
            if not gradient_sum.is_finished:
                gradient_sum.group.abort()
            gradient_sum.drop()
            gradient_sum.join_stream()
            with self.passes.draining():
                tensors.synchronize(self._tensors.trainer.device)
        self._tensors.discard_gradients()
        for tally in self._tensors.trainer.tallies:
            tally.clear()
