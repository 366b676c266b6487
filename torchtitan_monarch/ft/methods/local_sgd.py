"""Local SGD: each replica trains by itself for a round, and then the replicas average their weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from torchtitan_monarch.ft.methods.base import SyncMethod, TakenUpdate
from torchtitan_monarch.ft.protocol.schedule import Schedule, balance

if TYPE_CHECKING:
    import torch

    from torchtitan_monarch.config.schema import FaultToleranceConfig
    from torchtitan_monarch.ft.methods.base import Average, LocalState, Reduction, ReplicaControl
    from torchtitan_monarch.ft.methods.fragment import Fragment, SliceUpdate, SpanAverage, WeightSlice
    from torchtitan_monarch.ft.methods.offload import OffloadedFragment
    from torchtitan_monarch.ft.protocol.outer_rule import OuterSGD
    from torchtitan_monarch.ft.protocol.replica.effects import Train
    from torchtitan_monarch.ft.protocol.rules import Rules
    from torchtitan_monarch.ft.state.inner import InnerState
    from torchtitan_monarch.ft.state.trainable import Additions, TrainingChanges

# By default, a sync is in flight for one in this many of the steps between two syncs.
_INTERVAL_PER_DELAY_STEP = 10


class LocalSGD(SyncMethod):
    """Local SGD syncs once in `sync_steps` steps, so it suits a network that is too slow for every step.

    The shared state is the anchors: the weights as of the last commit. The update is the delta from a
    replica's weights to the anchors, and a commit moves the anchors by the average delta. The model is cut
    into fragments that sync at different steps, and each sync runs beside the next `sync_delay_steps` steps.
    Each replica keeps an inner optimizer of its own.

    A weight costs 4 bytes for its anchor, and 2 for its delta (4 in float32). A large model has both in
    host memory. The model is worse than DiLoCo's. Other methods in rounds subclass `LocalSGD`, and replace
    `outer_state_names` and `merge`.

    See Stich, "Local SGD Converges Fast and Communicates Little".
    """

    # 1. The schedule

    @classmethod
    def schedule(cls, settings: FaultToleranceConfig) -> Schedule:
        rounds = settings.rounds
        delay_steps = settings.sync_delay_steps
        if delay_steps is None:
            delay_steps = rounds.sync_steps // rounds.num_fragments // _INTERVAL_PER_DELAY_STEP
        return Schedule(rounds.sync_steps, rounds.num_fragments, delay_steps)

    @classmethod
    def adjust_rules(cls, rules: Rules, settings: FaultToleranceConfig) -> Rules:
        return replace(rules, has_uneven_rounds=settings.rounds.enable_uneven_rounds)

    # 2. The state

    def __init__(self, local: LocalState, settings: FaultToleranceConfig) -> None:
        from torchtitan_monarch.ft.methods.fragment import slices_of

        super().__init__(local, settings)
        slices = slices_of(local.model.trained)
        self._offloads = self._should_offload(slices)
        slices_by_fragment = balance([piece.count for piece in slices], settings.rounds.num_fragments)
        self._fragments_at_start = [
            [
                self._new_fragment(
                    f"fragment{number}", [slices[index] for index in indices], spills=number == 0
                )
            ]
            for number, indices in enumerate(slices_by_fragment)
        ]
        self._fragments_at_start[0] += self.buffers
        # Other threads read these two, so each is replaced and never changed.
        self._fragments = self._fragments_at_start
        self._unfrozen: dict[str, Fragment] = {}
        """The part of each weight that was frozen at the start and has been unfrozen, by its name."""

        frozen_sizes = local.trainable.frozen_shard_sizes()
        names = list(frozen_sizes)
        self._fragment_of_frozen = {
            names[index]: number
            for number, indices in enumerate(
                balance(list(frozen_sizes.values()), settings.rounds.num_fragments)
            )
            for index in indices
        }
        """For each weight that was frozen at the start, the fragment that will sync it once unfrozen."""

    def _should_offload(self, slices: Sequence[WeightSlice]) -> bool:
        """Each rank decides for itself where its state lives, because the weights do not depend on that."""
        from torchtitan_monarch.ft.methods import offload

        if all(piece.weights.is_cpu for piece in slices):
            return False
        if self.settings.enable_host_offload is not None:
            return self.settings.enable_host_offload
        schedule = self.schedule(self.settings)
        num_weights = sum(piece.count for piece in slices)
        return offload.is_worthwhile(num_weights, schedule.round_steps, schedule.delay_steps)

    def outer_state_names(self) -> tuple[str, ...]:
        """Name the float32 tensors that `merge` keeps for each weight, beside the anchor.

        Each starts at zero. It is healed, digested, and saved as `outer.NAME.WEIGHT`.
        """
        return ()

    @property
    def fragments(self) -> Sequence[Sequence[Fragment]]:
        return self._fragments

    @property
    def anchored(self) -> list[Fragment]:
        synced = [part for parts in self._fragments for part in parts]
        return [*synced, *self.unsynced().values()]

    @property
    def private_state(self) -> Sequence[InnerState]:
        return (self.local.inner,)

    def unsynced(self) -> dict[str, Fragment]:
        unfrozen = self._unfrozen
        return {name: unfrozen[name] for name in sorted(unfrozen.keys() - set(self.additions.synced))}

    def unfrozen_with_parts(self) -> set[str]:
        return set(self._unfrozen)

    def part_of_unfrozen(self, name: str) -> Fragment:
        return self._unfrozen[name]

    def on_trainable_changed(self) -> None:
        trainable = self.local.trainable
        new = [name for name in trainable.unfrozen_in(trainable.changes) if name not in self._unfrozen]
        if new:
            self._unfrozen = self._unfrozen | {name: self._new_unfrozen_fragment(name) for name in new}

    def arrange(self, additions: Additions) -> None:
        fragments = [list(parts) for parts in self._fragments_at_start]
        for name in additions.synced:
            if name in self._unfrozen:
                fragments[self._fragment_of_frozen[name]].append(self._unfrozen[name])
        self._fragments = fragments
        super().arrange(additions)

    def _new_fragment(self, name: str, slices: Sequence[WeightSlice], *, spills: bool = False) -> Fragment:
        """Return a part whose anchors are the weights as they are now."""
        from torchtitan_monarch.ft.methods.fragment import Fragment
        from torchtitan_monarch.ft.methods.offload import NUM_SPILLED_SPANS, OffloadedFragment

        kind: Callable[..., Fragment] = Fragment
        if self.settings.enable_host_offload and self._offloads:
            kind = functools.partial(OffloadedFragment, num_spilled_spans=None)
        elif self._offloads:
            kind = functools.partial(OffloadedFragment, num_spilled_spans=NUM_SPILLED_SPANS if spills else 0)
        return kind(
            name,
            slices,
            self.local.model.device,
            merge=self.merge,
            outer_state_names=self.outer_state_names(),
            delta_dtype=self.settings.rounds.delta_dtype,
        )

    def offloaded(self, parts: Iterable[Fragment]) -> list[OffloadedFragment]:
        from torchtitan_monarch.ft.methods.offload import OffloadedFragment

        return [part for part in parts if isinstance(part, OffloadedFragment)]

    def _new_unfrozen_fragment(self, name: str) -> Fragment:
        from torchtitan_monarch.ft.methods.fragment import slices_of

        return self._new_fragment(f"unfrozen {name}", slices_of({name: self.local.trainable.weights[name]}))

    # 3. A step

    def join(self, replica: ReplicaControl, train: Train) -> None:
        """A joiner takes no step before its first commit."""
        replica.offer_update(train)

    def skip_idle_step(self, replica: ReplicaControl, *, wants_end: bool) -> bool:
        """A replica that has no more data for this round sends what it has."""
        if not replica.has_offered:
            replica.offer_update(replica.train, wants_end=wants_end)
        replica.skip_to_commit()
        return True

    def after_step(self, replica: ReplicaControl) -> None:
        """Offer the update at the sync's start, train on through its delay, and then wait for the commit."""
        sync = replica.train.sync
        if self._offloads and replica.step == sync.start - 1 and not replica.has_offered:
            for part in self.offloaded(part for number in sync.fragments for part in self._fragments[number]):
                part.begin_early_check()
        if not replica.has_offered and (replica.step >= sync.start or replica.is_hurried()):
            replica.offer_update(replica.train)
            if replica.step < sync.start:  # The round was cut short.
                replica.go_to_step(sync.step)
        if replica.step >= sync.step and not replica.may_train_on():
            replica.wait_for_commit()

    # 4. The merge

    def take_update(self, fragment: int) -> TakenUpdate:
        unsynced = self.unsynced().items()
        own_unsynced = [part for name, part in unsynced if self._fragment_of_frozen[name] == fragment]
        return TakenUpdate.of([*self._fragments[fragment], *own_unsynced])

    def update_scale(self, lr_sum: float) -> float:
        return lr_sum

    def num_moved_weights(self, fragment: int) -> int:
        return sum(view.piece.count for view in self._fragments[fragment][0].views())

    def reduce_unfrozen(
        self, reduction: Reduction, sent: Mapping[int, TrainingChanges], average: Average
    ) -> None:
        """Give each newly unfrozen weight the same anchors on all members, and average its first deltas."""
        trainable = self.local.trainable
        first_step_of_round = reduction.sync.step - reduction.sync.round_steps + 1
        agreement = trainable.agree(sent, frozen_by=first_step_of_round)
        average.agreement = agreement
        for name in trainable.unfrozen_in(agreement.changes):
            share = reduction.shares.get(self._fragment_of_frozen[name])
            if share is None or name in self.additions.synced:
                continue
            part = self._unfrozen.get(name)
            if part is None or part.name not in reduction.taken:
                part = self._new_unfrozen_fragment(name)  # A new part's delta is zero.
            # A joiner may have copied the weight while its donor was training it, so anchors can differ.
            source = min(slot for slot, changes in sent.items() if name in changes.switches)
            anchors = part.broadcast_anchors(share, is_source=source == reduction.own_slot)
            deltas = part.average_deltas(share, has_update=True)
            average.parts.append(_FirstAverage(self, name, anchors, deltas))
            average.first_synced.add(name)

    def may_apply(self, is_cancelled: Callable[[], bool]) -> bool:
        """A commit waits for the steps of its delay, and the protocol may give it up meanwhile."""
        return not is_cancelled()

    def merged_digests(self) -> dict[str, str]:
        return {part.name: part.merged_digest for part in self.offloaded(self.anchored) if part.merged_digest}

    def merge(self, update: SliceUpdate, sgd: OuterSGD) -> None:
        """Apply the average delta to one slice of a weight, and to its outer state.

        Every member must get the same bits. Each element must be treated by itself, because a joiner applies
        commits to a copy that is not whole yet. The warm-up merges a zero delta, which must change nothing.
        Under host offload it runs on other threads, and more than once for a commit.
        """
        update.move_to_average()


@dataclass(frozen=True)
class _FirstAverage:
    """An unfrozen weight's first average brings anchors too, since each member has taken its own."""

    method: LocalSGD
    weight_name: str
    anchors: list[torch.Tensor]
    """The anchors that one sender took before it trained the weight."""

    deltas: list[SpanAverage]

    def apply(self, sgd: OuterSGD, *, keep_progress: bool) -> None:
        # A member that has not unfrozen the weight gets its part only after the reduce.
        part = self.method.part_of_unfrozen(self.weight_name)
        part.start_from(self.anchors)
        part.apply(self.deltas, sgd, keep_progress=keep_progress)
