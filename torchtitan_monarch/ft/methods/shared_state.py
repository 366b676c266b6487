"""A rank's copy of the shared state: the sync method's tensors, and the ledger of their commit."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch
from msgspec.structs import replace
from torch.optim.lr_scheduler import LRScheduler

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.base import Average, LocalState, method_of
from torchtitan_monarch.ft.methods.fragment import Fragment
from torchtitan_monarch.ft.methods.part import MemberShare, Part
from torchtitan_monarch.ft.protocol.hashing import NOT_FINITE, hash_of
from torchtitan_monarch.ft.protocol.outer_rule import FIXED_DEFAULTS, OuterSGD
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.digest import PendingDigest
from torchtitan_monarch.ft.state.extras import Extras
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.ft.state.trainable import Additions, TrainableWeights, TrainingChanges

# An optimizer's step that has not run on the device after this long is taken to be stuck.
_APPLY_SECONDS = 30.0
_POLL_SECONDS = 0.001


class SharedState:
    """The shared state owns the ledger, and keeps the ledger true to the sync method's tensors.

    A donor or a rescue may look at any moment, and must never take half of a change for a commit. So while
    the tensors change, either `lock` is held, or there is no ledger, or `await_applied` fails.

    Only the training thread changes the state. A rescue's thread reads it under `lock`. A donor's threads
    read it with no lock, and the joiner checks what it got against the ledger's digests.
    """

    def __init__(
        self,
        model_parts: Sequence[torch.nn.Module],
        optimizers: Sequence[torch.optim.Optimizer],
        device: torch.device,
        settings: FaultToleranceConfig,
        canonical_name: Callable[[str], str] = str,
        gradient_order: Sequence[int] = (),
        schedulers: Sequence[LRScheduler] = (),
        current_step: Callable[[], int] = int,
        extras: Extras | None = None,
    ) -> None:
        self.device = device
        self.model_parts = model_parts
        self.model = tensors.ModelTensors(model_parts, canonical_name)
        self.inner = InnerState(optimizers, list(self.model.copied.values()), self.model.device)
        weights = self.model.trained | self.model.frozen
        self.trainable = TrainableWeights(weights, optimizers, schedulers, current_step)
        self.extras = extras or Extras()
        self.extras.keep_of_model(model_parts)
        self.extras.keep_of_optimizers(optimizers, weights)
        local = LocalState(
            device, model_parts, self.model, self.inner, self.trainable, gradient_order, current_step
        )
        self.method = method_of(settings)(local, settings)
        self.lock = threading.RLock()
        """Held while a commit changes the anchors, and while an unfrozen weight gets its own."""

        self._ledger: Ledger | None = None
        self._next_ledger: Ledger | None = None
        """The ledger of a commit that the optimizer's next step will complete."""

        self._is_torn = False
        """An optimizer's step that is part of a commit has begun, and the host has not queued all of it."""

        self._applied: torch.cuda.Event | None = None
        """Follows the kernels of the last commit's optimizer step, for which the trainer does not wait."""

        self._gated: torch.cuda.Event | None = None
        """Follows an optimizer's step that was queued behind a gate. Even a closed one moves its counters."""

        self.before_change: Callable[[bool], None] = lambda changes_anchors: None
        """A memory copy that is under way sets this, to hold back whatever would change the tensors."""

        self.inner.watch_steps(before=self._before_optimizer_step, after=self._after_optimizer_step)

    def warm_up(self) -> None:
        """Commit a zero delta, so that the first sync has nothing more to compile or allocate."""
        alone = MemberShare(1.0, 1, lambda tensor: None, sgd=FIXED_DEFAULTS)
        for fragment in (part.stand_in() for part in self.anchored):
            fragment.take_update()
            average = fragment.reduce(alone, has_update=True)
            for keep_progress in (True, False):
                average.apply(FIXED_DEFAULTS, keep_progress=keep_progress)
            fragment.digest()

    # The parts

    @property
    def parts(self) -> list[Part]:
        """The parts of all fragments, which together make a commit's digest."""
        return [part for parts in self.method.fragments for part in parts]

    def parts_of(self, fragments: Iterable[int]) -> list[Part]:
        return [part for fragment in fragments for part in self.method.fragments[fragment]]

    @property
    def anchored(self) -> list[Fragment]:
        """The parts that keep the committed weights apart from the model's."""
        return self.method.anchored

    @property
    def unsynced(self) -> list[Fragment]:
        """The parts of weights that are unfrozen here, and that no commit has had yet."""
        return list(self.method.unsynced().values())

    def unsynced_among(self, changes: TrainingChanges) -> list[Fragment]:
        """Return those of `unsynced` whose weights another replica's `changes` name."""
        return [fragment for name, fragment in self.method.unsynced().items() if name in changes.switches]

    # The ledger

    @property
    def ledger(self) -> Ledger | None:
        """The ledger, or None while the tensors are not a whole copy of some commit."""
        return self._ledger

    def await_applied(self) -> bool:
        """Wait until the device has applied the ledger's commit. Return False if that is only half done."""
        _await_event(self._gated)  # If that step never runs, it changes nothing.
        return _await_event(self._applied) and not self._is_torn

    def adopt_ledger(self, ledger: Ledger) -> None:
        """Declare that the tensors are a whole copy of this ledger's commit."""
        self._ledger = ledger

    def drop_ledger(self) -> None:
        """Declare that the tensors are no commit's: they are corrupt, or about to be overwritten."""
        self._ledger = None

    def record_checksums(self) -> None:
        """Let the method record checksums, now that a sync, a heal or a load has made the tensors whole."""
        if self._ledger is not None:
            self.method.on_state_whole(self._ledger)

    def is_intact(self, parts: Sequence[Part]) -> bool:
        """Return whether these parts are still what the last commit made them."""
        return self.begin_check(parts)()

    def begin_check(self, parts: Sequence[Part]) -> Callable[[], bool]:
        """Queue the device's work for `is_intact`. Return a function that finishes it, on any thread."""
        ledger = self._ledger
        if ledger is None:
            return lambda: True
        return self.method.begin_check(parts, ledger)

    def finish_digests(self, commit_id: str, pending: dict[str, PendingDigest], ranks: Ranks) -> str | None:
        """Put digests that were queued at a commit into its ledger, and return the whole replica's."""
        ledger = self._ledger
        if ledger is None or ledger.commit.id != commit_id:
            return None
        if ledger.commit.digest is None:
            digests = {name: each.result() for name, each in pending.items()}
            ledger = with_digests(replace(ledger, digests=digests), [], ranks)
            self.adopt_ledger(ledger)
        return ledger.commit.digest

    # A commit

    def prepare_commit(self, average: Average) -> Additions:
        """Freeze and unfreeze what the senders have, which moves no weight. Return the commit's additions."""
        agreement = average.agreement
        if agreement is None:
            return self.additions
        with self.lock:
            self.method.adopt_agreement(agreement)
            self.method.on_trainable_changed()
        return self.additions.plus(average.first_synced, self.trainable.newly_optimized(agreement.changes))

    def commit(self, ledger: Ledger, average: Average, *, keep_progress: bool) -> bool:
        """Apply a sync's average, after `prepare_commit`, and move on to its ledger.

        Return True if the commit is complete. Otherwise the optimizer's next step completes it.
        """
        self.before_change(True)
        with self.lock:
            try:
                is_complete = self.method.apply(average, ledger.commit.outer, keep_progress=keep_progress)
                if is_complete:
                    tensors.synchronize(self.device)
            except BaseException:
                self.drop_ledger()  # Some of the parts may have changed.
                raise
            if is_complete:
                self.arrange(ledger.additions)
                self._ledger = ledger
            else:
                self._next_ledger = ledger
        return is_complete

    def commit_to_partial_copy(self, average: Average, sgd: OuterSGD) -> bool:
        """Do as `commit` does, in a joiner that follows the commits and has no ledger yet."""
        additions = self.prepare_commit(average)
        is_complete = self.method.apply(average, sgd, keep_progress=False)
        self.arrange(additions)
        return is_complete

    @contextlib.contextmanager
    def gated_step(self) -> Iterator[None]:
        """Wrap the queueing of an optimizer's step that can change nothing until the host allows it."""
        self.before_change(False)
        with self.lock:
            yield
            if self.device.type != "cpu":
                self._gated = torch.cuda.current_stream(self.device).record_event()

    def skip_optimizer_step(self) -> None:
        """Complete any commit that waits for the optimizer's step, with the weights as they are."""
        self._after_optimizer_step()

    def _before_optimizer_step(self) -> None:
        self.before_change(False)
        self.notice_changes()
        if self._next_ledger is not None:
            with self.lock:
                self._is_torn = True

    def _after_optimizer_step(self) -> None:
        self.method.on_optimizer_stepped()
        if self.method.buckets and self.device.type != "cpu":
            self._applied = torch.cuda.current_stream(self.device).record_event()
        if self._next_ledger is not None:
            with self.lock:
                self._is_torn = False
                self.arrange(self._next_ledger.additions)
                self._ledger = self._next_ledger
                self._next_ledger = None

    # Weights that are frozen or unfrozen in mid-run

    @property
    def additions(self) -> Additions:
        """The unfrozen weights that the parts are laid out for."""
        return self.method.additions

    def notice_changes(self) -> None:
        """Look for weights that the script has frozen or unfrozen, before anything has moved them."""
        with self.lock:
            self.trainable.notice()
            self.method.on_trainable_changed()

    def adopt_changes(self, changes: TrainingChanges) -> None:
        """Freeze and unfreeze weights as another replica has. Every rank calls this."""
        with self.lock:
            self.trainable.adopt(changes)
            self.method.on_trainable_changed()

    def all_additions(self) -> Additions:
        """Return the additions that there would be if every change that is known here were committed."""
        optimized = self.trainable.newly_optimized(self.trainable.changes)
        return Additions().plus(self.method.unfrozen_with_parts(), optimized)

    def arrange(self, additions: Additions) -> None:
        """Lay the parts and the blocks out for a commit with these additions, whose changes are adopted."""
        if additions != self.additions:
            self.method.arrange(additions)

    # The committed weights and the replica's own

    def restore_committed_weights(self) -> None:
        """Drop the replica's own work: set the model's weights to the committed ones."""
        self.before_change(True)
        tensors.reshard(self.model_parts)
        for fragment in self.anchored:
            fragment.restore_committed_weights()

    def prepare_overwrite(self) -> None:
        """Call this before all the tensors are written from outside, as from a memory copy."""
        self.drop_ledger()
        tensors.reshard(self.model_parts)
        for fragment in self.anchored:
            fragment.forget_copies()
        tensors.synchronize(self.device)

    def reset_anchors(self) -> None:
        """Take the model's weights for the committed ones, as after a load, and clear the outer state."""
        for fragment in self.anchored:
            fragment.reset_anchors()

    @contextlib.contextmanager
    def global_weights(self, names: Collection[str] | None = None) -> Iterator[None]:
        """Put the anchors in the model for a while: those of all weights, or of the named ones."""
        differing = [
            (piece, anchor)
            for fragment in self.anchored
            for piece, anchor, _ in fragment.views()
            if names is None or piece.weight_name in names
            if not torch.equal(piece.weights, anchor.to(piece.weights))
        ]
        local_weights = {piece.name: piece.weights.to("cpu", copy=True) for piece, _ in differing}
        if differing:
            self.before_change(False)
        for piece, anchor in differing:
            piece.weights.copy_(anchor)
        try:
            yield
        finally:
            tensors.reshard(self.model_parts)
            for piece, _ in differing:
                piece.weights.copy_(local_weights[piece.name])


def _await_event(event: torch.cuda.Event | None) -> bool:
    deadline = time.monotonic() + _APPLY_SECONDS
    while event is not None and not event.query():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def with_digests(
    ledger: Ledger, changed: Sequence[Part], ranks: Ranks, known: dict[str, str] | None = None
) -> Ledger:
    """Return the ledger with new digests of these parts, and of the whole replica. Every rank calls this."""
    known = known or {}
    digests = ledger.digests | {part.name: known.get(part.name) or part.digest() for part in changed}
    by_rank = ranks.gather(sorted(digests.items()))
    whole = hash_of(by_rank)
    if any(digest.startswith(NOT_FINITE) for each in by_rank for _, digest in each):
        whole = NOT_FINITE + whole
    return replace(ledger, digests=digests, commit=replace(ledger.commit, digest=whole))
