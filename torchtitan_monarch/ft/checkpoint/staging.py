"""Checks that a commit is fit to save, and gets it into host memory. Nothing here touches storage.

If a memory copy has the commit, a snapshot refers to that copy, and is checked there while training goes on.
Otherwise training stands still for the checks and for a copy of the save's own.

Every rank calls the same function, and all raise `SaveError` together.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from torchtitan_monarch.ft.checkpoint import contents
from torchtitan_monarch.ft.checkpoint.block_form import BlockCopy, are_finite
from torchtitan_monarch.ft.checkpoint.context import CheckpointContext, SaveError, UnfitError, on_each
from torchtitan_monarch.ft.checkpoint.dcp_form import DcpCopy
from torchtitan_monarch.ft.checkpoint.interfaces import HeldCopy
from torchtitan_monarch.ft.checkpoint.record import RankRecord
from torchtitan_monarch.ft.checkpoint.shares import WriterShare
from torchtitan_monarch.ft.methods.shared_state import with_digests
from torchtitan_monarch.ft.profiling import profiler_span
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.ledger import Ledger

_LOCK_SECONDS = 10.0


@dataclass(frozen=True)
class StagedCommit:
    """One rank's part of a checkpoint, in host memory, which no longer depends on the live state."""

    commit: Commit
    copy: DcpCopy | BlockCopy
    lr: float
    is_rescue: bool = False
    share: WriterShare | None = None
    """Set if several replicas write the checkpoint together."""

    sets_aside: bool = False
    """The commit is no part of the run's history, so it is written where no resume takes it."""

    is_from_memory: bool = False
    """The values lie in a memory copy."""

    blocked_seconds: float | None = None
    """How long a snapshot has kept the training thread."""


def stage_in_copy(ctx: CheckpointContext, ranks: Ranks, commit: Commit, held: HeldCopy) -> StagedCommit:
    """Do as `stage_snapshot` does, given a memory copy of the commit. `await_copy` completes the checks."""
    ledger = replace(ctx.ledger, commit=commit)
    with profiler_span("ft::save::check"):
        # The copy compares the anchors with their digests. This is the method's own check of all else.
        if not ranks.all(on_each(ranks, lambda: ctx.state.is_intact([]))):
            raise UnfitError("it does not match its digests")
    with profiler_span("ft::save::stage"):
        copy = contents.capture(ctx, ranks, ledger, held, with_own_work=True)
    return StagedCommit(commit, copy, ctx.state.inner.lr, is_from_memory=True)


def await_copy(ranks: Ranks, held: HeldCopy) -> None:
    """Wait until the memory copy is on the host. Raises `UnfitError` unless it is sound on every rank."""
    with profiler_span("ft::save::await_copy"):
        problems = ranks.gather(on_each(ranks, held.wait))
    for problem in filter(None, problems):
        raise UnfitError(f"its memory copy cannot be used: {problem}")


def verify_copy(ranks: Ranks, held: HeldCopy) -> None:
    """Call this after the write, since a bit that has flipped before or during it is still flipped then."""
    with profiler_span("ft::save::verify"):
        if not ranks.all(on_each(ranks, held.verify)):
            raise UnfitError("its memory copy does not match its digest")


def stage_snapshot(ctx: CheckpointContext, ranks: Ranks, commit: Commit) -> StagedCommit:
    """Stage the commit of a replica that trains on, with the replica's own work since that commit."""
    ledger = replace(_checked_ledger(ctx, ranks), commit=commit)
    if not _is_own_work_finite(ctx, ranks):
        raise SaveError("the writer's own weights or its optimizer are not finite")
    return StagedCommit(commit, _copy_as_dcp(ctx, ranks, ledger, with_own_work=True), ctx.state.inner.lr)


def stage_last(
    ctx: CheckpointContext, ranks: Ranks, commit: Commit, share: WriterShare | None
) -> StagedCommit:
    """Stage the commit at which the job stops or ends. Only a lone writer saves its own work too."""
    with _holding_still(ctx, ranks):
        ledger = replace(_checked_ledger(ctx, ranks), commit=commit)
        copy = _copy_at_any_cost(ctx, ranks, ledger, wants_own_work=share is None)
        if isinstance(copy, BlockCopy):  # Raw blocks cannot be shared out.
            share = None
        return StagedCommit(commit, copy, ctx.state.inner.lr, share=share)


def stage_rescue(ctx: CheckpointContext, ranks: Ranks, *, can_use_trainer: bool) -> StagedCommit:
    """Stage whichever commit a failed replica holds."""
    with _holding_still(ctx, ranks):
        if can_use_trainer:
            ledger = _checked_ledger(ctx, ranks)
            copy = _copy_at_any_cost(ctx, ranks, ledger, wants_own_work=False)
            return StagedCommit(ledger.commit, copy, ctx.state.inner.lr, is_rescue=True)
        with tensors.SideStream(ctx.state.device).use():  # The trainer's stream may be stuck in a collective.
            ledger = _checked_ledger(ctx, ranks)
            blocks = _copy_as_blocks(ctx, ranks, ledger)
            return StagedCommit(ledger.commit, blocks, ctx.state.inner.lr, is_rescue=True)


def digest_of_copy(ctx: CheckpointContext, ranks: Ranks, wanted: CommitIndex) -> str:
    """Return the digest of a sound copy of that commit. The trainer may be stuck, or may have raised."""
    with _holding_still(ctx, ranks), tensors.SideStream(ctx.state.device).use():
        commit = _checked_ledger(ctx, ranks).commit
    if commit.commit_index != wanted or commit.digest is None:
        raise UnfitError("it holds another commit")
    return commit.digest


@contextlib.contextmanager
def _holding_still(ctx: CheckpointContext, ranks: Ranks) -> Iterator[None]:
    """Keep any commit from being applied, on every rank."""
    has_lock = ctx.state.lock.acquire(timeout=_LOCK_SECONDS)
    try:
        if not ranks.all(has_lock):
            raise SaveError("a commit is still being applied")
        yield
    finally:
        if has_lock:
            ctx.state.lock.release()


def _checked_ledger(ctx: CheckpointContext, ranks: Ranks) -> Ledger:
    """Return the ledger, with its digests. Raises `UnfitError` unless all ranks hold one sound commit."""
    state = ctx.state
    with profiler_span("ft::save::check"):
        ledger = state.ledger
        is_whole = ledger is not None and state.await_applied()
        own = (ledger.commit.commit_index, ledger.commit.id) if ledger and is_whole else None
        held = ranks.gather(own)
        if ledger is None or None in held:
            raise UnfitError("it was caught half-way through a change")
        if len(set(held)) > 1:
            raise UnfitError("its ranks hold different commits")
        if not ranks.all(on_each(ranks, lambda: state.is_intact(state.parts))):
            raise UnfitError("it does not match its digests")
        if not ranks.all(ledger.commit.digest is not None):
            digests = on_each(ranks, lambda: {part.name: part.digest() for part in state.parts})
            ledger = with_digests(replace(ledger, digests=digests), [], ranks)
        shared = [tensor for part in state.parts for group in part.block().groups for tensor in group]
        if not ranks.all(on_each(ranks, lambda: _are_finite_on(state.device, shared))):
            raise UnfitError("the shared state is not finite")
        return ledger


def _are_finite_on(device: torch.device, shared: list[torch.Tensor]) -> bool:
    """Offloaded state visits the device a tensor at a time, which is far quicker than the host's check."""
    elsewhere = [tensor for tensor in shared if tensor.device.type != device.type]
    at_hand = [tensor for tensor in shared if tensor.device.type == device.type]
    return are_finite(at_hand) and all(are_finite([tensor.to(device)]) for tensor in elsewhere)


def _is_own_work_finite(ctx: CheckpointContext, ranks: Ranks) -> bool:
    weights = [piece.weights for fragment in ctx.state.anchored for piece, _, _ in fragment.views()]
    return ranks.all(on_each(ranks, lambda: ctx.state.inner.is_finite() and are_finite(weights)))


def _copy_at_any_cost(
    ctx: CheckpointContext, ranks: Ranks, ledger: Ledger, *, wants_own_work: bool
) -> DcpCopy | BlockCopy:
    """Copy the state of a replica that is ending, and so has no second chance.

    To keep the shared state, it first gives up its own work if that is not finite, and then the DCP form.
    """
    with contextlib.suppress(SaveError):
        is_finite = _is_own_work_finite(ctx, ranks)
        if not is_finite:
            for private in ctx.state.method.private_state:
                private.clear()
        return _copy_as_dcp(ctx, ranks, ledger, with_own_work=is_finite and wants_own_work)
    return _copy_as_blocks(ctx, ranks, ledger)


def _copy_as_blocks(ctx: CheckpointContext, ranks: Ranks, ledger: Ledger) -> BlockCopy:
    record = RankRecord(ledger, changes=ctx.state.trainable.changes or None)
    with profiler_span("ft::save::stage"):
        return on_each(ranks, lambda: BlockCopy(ctx.state, record, ctx.rank))


def _copy_as_dcp(ctx: CheckpointContext, ranks: Ranks, ledger: Ledger, *, with_own_work: bool) -> DcpCopy:
    state = ctx.state

    def mend_averages() -> None:
        if not are_finite(state.inner.averages.flats()):
            tensors.reshard(state.model_parts)
            with state.global_weights():
                state.inner.averages.restart_unless_finite()

    with profiler_span("ft::save::stage"):
        on_each(ranks, mend_averages)
        return contents.capture(ctx, ranks, ledger, None, with_own_work=with_own_work)
