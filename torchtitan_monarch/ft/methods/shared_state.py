"""A replica's copy of the shared state, in the parts that its sync method calls for."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch.optim.lr_scheduler import LRScheduler

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.checksums import BitChecksums
from torchtitan_monarch.ft.methods.fragment import Fragment, slices_of
from torchtitan_monarch.ft.methods.gradients import Gradients, Router
from torchtitan_monarch.ft.methods.part import MemberShare, Part
from torchtitan_monarch.ft.methods.unfrozen import Agreement, UnfrozenFragments, agree, first_step_of
from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.protocol.outer_rule import FIXED_DEFAULTS, OuterSGD
from torchtitan_monarch.ft.protocol.schedule import Sync, balance
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.ft.state.ledger import Ledger, changes_in
from torchtitan_monarch.ft.state.trainable import Additions, TrainableWeights, TrainingChanges

_BUFFERS = "buffers"


class SharedState:
    def __init__(
        self,
        model_parts: Sequence[torch.nn.Module],
        optimizers: Sequence[torch.optim.Optimizer],
        device: torch.device,
        settings: FaultToleranceConfig,
        canonical_name: Callable[[str], str] = str,
        gradient_order: Sequence[int] = (),
        routers: Sequence[Router] = (),
        schedulers: Sequence[LRScheduler] = (),
        current_step: Callable[[], int] = int,
    ) -> None:
        self.device = device
        self.is_per_step = settings.semi_sync_method == "none"
        self.sends_float32 = settings.delta_dtype == "float32"
        self.model_parts = model_parts
        self.model = tensors.ModelTensors(model_parts, canonical_name)
        self.inner = InnerState(optimizers, list(self.model.copied.values()), device)
        self.inner.around_step = self._around_optimizer_step
        self.ledger: Ledger | None = None
        """None while the tensors are not a whole copy of some commit."""

        self.lock = threading.RLock()
        """Held while a commit changes the anchors, and while an unfrozen weight gets its own."""

        self._seal = BitChecksums(device)
        self._next_ledger: Ledger | None = None
        self.is_torn = False
        """An optimizer step that is part of a commit has begun and not ended."""

        copied = self.model.copied.items()
        frozen = {name: each for name, each in copied if isinstance(each, torch.nn.Parameter)}
        self.trainable = TrainableWeights(self.model.trained | frozen, optimizers, schedulers, current_step)
        self._new_fragment = functools.partial(
            Fragment,
            device=device,
            has_momentum=settings.semi_sync_method == "diloco" and settings.outer_momentum != 0,
            delta_dtype=settings.delta_dtype,
            on_host=settings.enable_host_offload,
        )
        self._unfrozen = UnfrozenFragments(self.trainable, settings.num_fragments, self._new_fragment)
        self.additions = Additions()

        self.fragments: list[list[Part]]
        self.gradients: Gradients | None = None
        if self.is_per_step:
            trained = list(self.model.trained.values())
            self.gradients = Gradients(trained, self.inner, device, gradient_order, routers)
            self.fragments = [[self.gradients]]
        else:
            self.fragments = [[fragment] for fragment in self._split(settings)]
        if self.model.averaged:
            self.fragments[0].append(
                Fragment(_BUFFERS, slices_of(self.model.averaged), self.device, is_averaged=True)
            )
        self._fragments_at_start = self.fragments
        self.parts = self.parts_of(range(len(self.fragments)))
        biases = {id(router.bias) for router in routers}
        self._biases = [
            view for part in self.anchored for view in part.views() if id(view[0].tensor) in biases
        ]

    @property
    def anchored(self) -> list[Fragment]:
        return [part for part in self.parts if isinstance(part, Fragment)] + self.unsynced

    @property
    def unsynced(self) -> list[Fragment]:
        """The fragments of weights that are unfrozen here, and that no commit has had yet."""
        return list(self._unsynced().values())

    def unsynced_among(self, changes: TrainingChanges) -> list[Fragment]:
        return [fragment for name, fragment in self._unsynced().items() if name in changes.switches]

    def parts_of(self, fragments: Iterable[int]) -> list[Part]:
        return [part for fragment in fragments for part in self.fragments[fragment]]

    def is_intact(self, parts: Sequence[Part]) -> bool:
        """Whether these parts are still what the last commit made them."""
        return self.begin_check(parts)()

    def begin_check(self, parts: Sequence[Part]) -> Callable[[], bool]:
        """Queue on the device what `is_intact` can, and return the rest of it, for any thread to call."""
        ledger = self.ledger
        if ledger is None:
            return lambda: True
        differences = self._seal.look(ledger.commit.step)
        anchored = [part for part in parts if isinstance(part, Fragment) and part.name in ledger.digests]

        def finish() -> bool:
            is_sealed = self._seal.is_unbroken(differences)
            return is_sealed and all(part.digest() == ledger.digests[part.name] for part in anchored)

        return finish

    def seal(self) -> None:
        """With a sync at every step: note what the tensors are, now that they are a copy of a commit."""
        if self.gradients is None or self.ledger is None:
            return
        # On a GPU it costs a few percent, so it is kept for the one size that can have no majority.
        if self.device.type != "cpu" and len(self.ledger.commit.members) != 2:
            self._seal.cover([])
        elif self.ledger.digests or self._seal.is_empty:  # Listing the tensors is too slow for every step.
            self._seal.cover([tensor for group in self.gradients.block().groups for tensor in group])
        self._seal.put(self.ledger.commit.step)

    def num_weights(self, fragment: int) -> int:
        first = self.fragments[fragment][0]
        return sum(piece.count for piece, _, _ in first.views()) if isinstance(first, Fragment) else 0

    def take_update(self, fragment: int) -> tuple[dict[str, Any], torch.Tensor]:
        """By part, with the square of the norm.

        Buffers do not move with the learning rate, so they show in the norm only if they are not finite.
        """
        homes = self._unfrozen.homes
        unsynced = [part for name, part in self._unsynced().items() if homes[name] == fragment]
        taken = {part.name: part.take_update() for part in (*self.fragments[fragment], *unsynced)}
        first, *others = (square * 0 if name == _BUFFERS else square for name, (_, square) in taken.items())
        if self.is_per_step:
            unfrozen = self._unfrozen_in(self.trainable.changes)
            gradients = [self.trainable.weights[name].grad for name in unfrozen]
            if flats := [tensors.local(each) for each in gradients if each is not None]:
                others.append(torch.nn.utils.get_total_norm(flats).float().square())
        return {name: update for name, (update, _) in taken.items()}, sum(others, first)

    def notice_changes(self) -> None:
        """Look for weights that the script has frozen or unfrozen, before anything has moved them."""
        with self.lock:
            self.trainable.notice()
            self._anchor_unfrozen()

    def adopt_changes(self, changes: TrainingChanges, *, with_options: bool = False) -> None:
        """Freeze and unfreeze weights as another replica has. Every rank calls it."""
        with self.lock:
            self.trainable.adopt(changes, with_options=with_options)
            self._anchor_unfrozen()

    def reduce_unfrozen(
        self,
        sync: Sync,
        parcels: Mapping[int, bytes],
        own_slot: int,
        updates: Mapping[str, Any],
        shares: Mapping[int, MemberShare],
    ) -> Agreement | None:
        """Reduce the weights that no part holds, now that the parcels have told every member of them."""
        sent = changes_in(parcels)
        if not any(sent.values()):
            return None
        agreement = agree(self.trainable, sent, None if self.is_per_step else first_step_of(sync))
        unfrozen = self._unfrozen_in(agreement.changes)
        new = [name for name in unfrozen if name not in self.additions.synced]
        if not self.is_per_step:
            agreement.first_synced = {name for name in new if self._unfrozen.homes[name] in shares}
            self._unfrozen.reduce_first(agreement, sent, own_slot, updates, shares)
        elif weights := [self.trainable.weights[name] for name in unfrozen if name not in agreement.frozen]:
            gradients = Gradients(weights, self.inner, self.device)
            agreement.gradients = gradients, gradients.reduce(bool(updates), shares[0])
        return agreement

    def prepare_commit(self, agreement: Agreement | None) -> Additions:
        """Adopt the senders' changes, which moves no weight. Returns the additions of the commit."""
        if agreement is None:
            return self.additions
        # With a sync at every step, the optimizer's next step must be the same on every member.
        self.adopt_changes(agreement.changes, with_options=self.is_per_step)
        return self.additions.plus(agreement.first_synced, self.trainable.newly_optimized(agreement.changes))

    def apply(
        self,
        sync: Sync,
        reduced: dict[str, Any],
        agreement: Agreement | None,
        sgd: OuterSGD,
        *,
        keep_progress: bool,
    ) -> None:
        """Apply a sync's averages, after `prepare_commit`. It empties `reduced`, to free each in turn."""
        agreement = agreement or Agreement(TrainingChanges(), frozen=set())
        frozen = [self.trainable.weights[name] for name in agreement.frozen]
        parts = self.parts_of(sync.fragments)
        for name in agreement.first_synced:
            fragment = self._unfrozen.by_weight[name]
            fragment.start_from(agreement.anchors.pop(name))
            reduced[fragment.name] = agreement.deltas.pop(fragment.name)
            parts.append(fragment)
        frozen_ids = set(map(id, frozen))
        for part in parts:
            if isinstance(part, Fragment):
                part.frozen = frozen_ids
            part.apply(reduced.pop(part.name), sgd, keep_progress=keep_progress)
        if agreement.gradients is not None:
            gradients, total = agreement.gradients
            gradients.apply(total, sgd, keep_progress=keep_progress)
            agreement.gradients = None
        if self.is_per_step:
            for weight in frozen:  # With zeros, weight decay and momentum would go on moving it.
                weight.grad = None

    def all_additions(self) -> Additions:
        """Return the additions that there would be if every change that is known here were committed."""
        optimized = self.trainable.newly_optimized(self.trainable.changes)
        return Additions().plus(set(self._unfrozen.by_weight), optimized)

    def arrange(self, additions: Additions) -> None:
        """Lay the parts and the blocks out for a commit with these additions, whose changes are adopted."""
        if additions == self.additions:
            return
        fragments = [list(parts) for parts in self._fragments_at_start]
        for name in additions.synced:
            if name in self._unfrozen.by_weight:
                fragments[self._unfrozen.homes[name]].append(self._unfrozen.by_weight[name])
        self.fragments = fragments
        self.parts = self.parts_of(range(len(fragments)))
        weights = self.trainable.weights
        self.inner.added = [weights[name] for name in additions.optimized if name in weights]
        self.additions = additions
        self._seal.cover([])

    @contextlib.contextmanager
    def changing_to(self, ledger: Ledger) -> Iterator[None]:
        """Around applying a commit's parts. If that fails half-way, no ledger claims the tensors.

        With a sync at every step the commit is complete only after the optimizer's next step.
        """
        with self.lock:
            try:
                yield
            except BaseException:
                self.ledger = None
                raise
            if self.is_per_step:
                self._next_ledger = ledger
            else:
                self.arrange(ledger.additions)
                self.ledger = ledger

    def skip_optimizer_step(self) -> None:
        """With a sync at every step: complete the commit with the weights as they are."""
        self._around_optimizer_step(is_over=True)

    def _around_optimizer_step(self, is_over: bool) -> None:
        if not is_over:
            self.notice_changes()
        if self.is_per_step and is_over:
            for piece, anchor, _ in self._biases:  # Every replica has moved them by the same loads.
                anchor.copy_(piece.weights)
        if self._next_ledger is not None:
            with self.lock:
                self.is_torn = not is_over
                if is_over:
                    self.arrange(self._next_ledger.additions)
                    self.ledger, self._next_ledger = self._next_ledger, None

    def weights_to_anchors(self) -> None:
        tensors.reshard(self.model_parts)
        for fragment in self.anchored:
            fragment.weights_to_anchor()

    @contextlib.contextmanager
    def global_weights(self) -> Iterator[dict[str, torch.Tensor]]:
        """Put the anchors in the model for a while. Yields host copies of the weights that differ."""
        differing = [
            (piece, anchor)
            for fragment in self.anchored
            for piece, anchor, _ in fragment.views()
            if not torch.equal(piece.weights, anchor.to(piece.weights))
        ]
        local_weights = {piece.name: piece.weights.to("cpu", copy=True) for piece, _ in differing}
        for piece, anchor in differing:
            piece.weights.copy_(anchor)
        try:
            yield local_weights
        finally:
            tensors.reshard(self.model_parts)
            for piece, _ in differing:
                piece.weights.copy_(local_weights[piece.name])

    def warm_up(self) -> None:
        """Commit a zero delta, so that a first sync compiles and allocates no more than any other."""
        alone = MemberShare(1.0, 1, lambda tensor: None)
        for fragment in self.anchored:
            reduced = fragment.reduce(fragment.take_update()[0], alone)
            for keep_progress in (True, False):
                fragment.apply(reduced, FIXED_DEFAULTS, keep_progress=keep_progress)
            fragment.digest()

    def _unsynced(self) -> dict[str, Fragment]:
        fragments = self._unfrozen.by_weight
        return {name: fragments[name] for name in sorted(fragments.keys() - set(self.additions.synced))}

    def _unfrozen_in(self, changes: TrainingChanges) -> list[str]:
        return sorted(changes.switches.keys() & self.trainable.frozen_at_start)

    def _anchor_unfrozen(self) -> None:
        if not self.is_per_step and (names := self._unfrozen.missing()):
            self._unfrozen.add(names)

    def _split(self, settings: FaultToleranceConfig) -> list[Fragment]:
        slices = slices_of(self.model.trained)
        return [
            self._new_fragment(f"fragment{number}", [slices[index] for index in indices])
            for number, indices in enumerate(
                balance([piece.count for piece in slices], settings.num_fragments)
            )
        ]


def with_digests(ledger: Ledger, changed: Sequence[Part], ranks: Ranks) -> Ledger:
    """The ledger once these parts have changed. Every rank calls it."""
    digests = ledger.digests | {part.name: part.digest() for part in changed}
    whole = hash_of(ranks.gather(sorted(digests.items())))
    return replace(ledger, digests=digests, commit=replace(ledger.commit, digest=whole))
