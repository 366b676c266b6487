"""Exact mode: the replicas average their gradients at every step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from torchtitan_monarch.ft.methods.base import SyncMethod
from torchtitan_monarch.ft.protocol.schedule import Schedule

if TYPE_CHECKING:
    import torch

    from torchtitan_monarch.config.schema import FaultToleranceConfig
    from torchtitan_monarch.ft.methods.base import Average, LocalState, Reduction, ReplicaControl
    from torchtitan_monarch.ft.methods.fragment import Fragment
    from torchtitan_monarch.ft.methods.gradients import Bucket
    from torchtitan_monarch.ft.methods.part import Part
    from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD
    from torchtitan_monarch.ft.protocol.replica.effects import Train
    from torchtitan_monarch.ft.protocol.rules import Rules
    from torchtitan_monarch.ft.protocol.schedule import Sync
    from torchtitan_monarch.ft.state.backward import Backward
    from torchtitan_monarch.ft.state.digest import PendingDigest
    from torchtitan_monarch.ft.state.inner import InnerState
    from torchtitan_monarch.ft.state.ledger import Ledger
    from torchtitan_monarch.ft.state.trainable import Additions, Agreement, TrainingChanges

# Gradient norms spike in healthy runs, and clipping copes with that.
_GRADIENT_MARGIN = 100


class ExactMode(SyncMethod):
    """Exact mode trains the model that plain data parallelism would, to rounding.

    The update is the gradients. They are averaged before clipping, and the optimizer's step is the commit. So
    the weights and the optimizer are themselves the shared state, and a checkpoint needs no further keys.

    Every step costs an all-reduce of all gradients, and every replica waits for the slowest. The sum is made
    in place and needs no memory, so after a failure the survivors compute the step again.
    """

    # 1. The schedule

    @classmethod
    def schedule(cls, settings: FaultToleranceConfig) -> Schedule:
        return Schedule(round_steps=1, num_fragments=1, delay_steps=0)

    @classmethod
    def adjust_rules(cls, rules: Rules, settings: FaultToleranceConfig) -> Rules:
        return replace(
            rules,
            is_per_step=True,
            digest_steps=settings.rounds.sync_steps,
            outlier_factor=rules.outlier_factor * _GRADIENT_MARGIN,
        )

    # 2. The state

    def __init__(self, local: LocalState, settings: FaultToleranceConfig) -> None:
        from torchtitan_monarch.ft.methods.checksums import BitChecksums
        from torchtitan_monarch.ft.methods.gradients import Gradients

        super().__init__(local, settings)
        weights = list(local.model.trained.values())
        self.gradients = Gradients(weights, local.inner, local.device, local.gradient_order)
        self._checksums = BitChecksums(local.model.device)

    @property
    def fragments(self) -> Sequence[Sequence[Part]]:
        return [[self.gradients, *self.buffers]]

    @property
    def anchored(self) -> list[Fragment]:
        return list(self.buffers)

    @property
    def private_state(self) -> Sequence[InnerState]:
        return ()

    @property
    def layout_id(self) -> str | None:
        return self.gradients.layout

    @property
    def buckets(self) -> Sequence[Bucket]:
        return self.gradients.buckets

    def begin_digests(self) -> dict[str, PendingDigest]:
        from torchtitan_monarch.ft.state.digest import PendingDigest

        digests = {self.gradients.name: self.gradients.begin_digest()}
        for part in self.buffers:
            anchors = [tensor for group in part.block().groups for tensor in group]
            digests[part.name] = PendingDigest(anchors, self.local.device)
        return digests

    def arrange(self, additions: Additions) -> None:
        super().arrange(additions)
        self._checksums.cover([])

    def on_state_whole(self, ledger: Ledger) -> None:
        """Digests are too slow for every step, so record the checksums that guard the steps in between."""
        # On a GPU checksums cost a few percent. So they run only with two members, whose digests can tie.
        if self.local.device.type != "cpu" and len(ledger.commit.members) != 2:
            self._checksums.cover([])
        elif ledger.digests or self._checksums.is_empty:  # Listing the tensors is too slow for every step.
            self._checksums.cover([tensor for group in self.gradients.block().groups for tensor in group])
        self._checksums.record(ledger.commit.step)

    def begin_check(self, parts: Sequence[Part], ledger: Ledger) -> Callable[[], bool]:
        differences = self._checksums.begin_comparison(ledger.commit.step)
        are_buffers_intact = super().begin_check(parts, ledger)
        return lambda: self._checksums.finish_comparison(differences) and are_buffers_intact()

    # 3. A step

    @classmethod
    def watch_backward(
        cls, weights: Iterable[torch.Tensor], settings: FaultToleranceConfig, *, backend: str, num_ranks: int
    ) -> Backward | None:
        from torchtitan_monarch.ft.state.backward import Backward

        if settings.enable_sharded_overlap or num_ranks == 1 or backend != "nccl":
            return Backward(weights)
        return None

    def guard_optimizers(self) -> contextlib.AbstractContextManager[object]:
        """A joiner must step as its peers do, and it cannot get the state of an unknown optimizer."""
        return self.local.inner.refuse_later_optimizers(self.local.model_parts, self.local.current_step)

    def join(self, replica: ReplicaControl, train: Train) -> None:
        """A joiner takes a step with no passes, since its optimizer must apply the others' gradients."""
        replica.begin_training(train)

    def skip_idle_step(self, replica: ReplicaControl, *, wants_end: bool) -> bool:
        """A replica with no data still applies the others' gradients, unless it wants the job to end."""
        if wants_end:
            replica.report_no_data()
            replica.skip_to_commit()
        return wants_end

    def after_last_pass(self, replica: ReplicaControl) -> bool:
        return replica.begin_sum()

    def before_update(self, replica: ReplicaControl) -> bool:
        commit = replica.await_sum()
        if commit is None:
            return False
        if not any(commit.member_steps):
            # No member had data, and the optimizer's momentum would still move the weights.
            replica.skip_optimizer_step()
            replica.go_to_step(replica.step)
            replica.finish_commit()
            return False
        return True

    def on_optimizer_stepped(self) -> None:
        # The optimizer's hooks have moved buffers, such as the experts' biases, alike on every replica.
        for part in self.buffers:
            part.reset_anchors()

    def after_step(self, replica: ReplicaControl) -> None:
        replica.finish_commit()

    # 4. The merge

    def update_scale(self, lr_sum: float) -> float:
        """Gradients do not depend on the learning rate."""
        return 1.0

    def reduce_unfrozen(
        self, reduction: Reduction, sent: Mapping[int, TrainingChanges], average: Average
    ) -> None:
        """Sum the gradients of the unfrozen weights, with zeros from each member that has none."""
        from torchtitan_monarch.ft.methods.gradients import Gradients

        trainable = self.local.trainable
        agreement = trainable.agree(sent, frozen_by=None)
        average.agreement = agreement
        unfrozen = trainable.unfrozen_in(agreement.changes)
        weights = [trainable.weights[name] for name in unfrozen if name not in agreement.frozen]
        if weights:
            gradients = Gradients(weights, self.local.inner, self.local.device)
            average.parts.append(gradients.reduce(reduction.shares[0], has_update=bool(reduction.taken)))

    def adopt_agreement(self, agreement: Agreement) -> None:
        """Also copy the rates of added groups, because every member's optimizer must take the same step."""
        self.local.trainable.adopt(agreement.changes, with_options=True)

    def keeps_progress(self, sync: Sync, step: int) -> bool:
        """Every replica's buffers must have the same bits, since the optimizer's step makes them anchors."""
        return False

    def apply(self, average: Average, sgd: OuterSGD, *, keep_progress: bool) -> bool:
        """Put the averages into the buffers. The optimizer's step then completes the commit.

        Until then the anchors stay the parent's, since that is the commit that a rescue would save.
        """
        anchors = [anchor for part in self.buffers for group in part.block().groups for anchor in group]
        of_parent = [anchor.clone() for anchor in anchors]
        super().apply(average, sgd, keep_progress=keep_progress)
        for anchor, values in zip(anchors, of_parent, strict=True):
            anchor.copy_(values)
        if average.agreement is not None:
            # With a gradient of zeros, weight decay and momentum would go on moving a frozen weight.
            for name in average.agreement.frozen:
                self.local.trainable.weights[name].grad = None
        return False

    def digests_to_keep(self, digests: dict[str, str]) -> dict[str, str]:
        """Every commit changes every part, and only some commits take digests."""
        return {}
