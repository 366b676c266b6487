"""Copying a commit to host memory, if it is fit to save. Nothing here touches storage."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from torchtitan_monarch.ft.checkpoint import outer
from torchtitan_monarch.ft.checkpoint.block_form import BlockCopy, are_finite
from torchtitan_monarch.ft.checkpoint.context import Context, SaveError, UnfitError, on_each
from torchtitan_monarch.ft.checkpoint.dcp_form import DcpCopy
from torchtitan_monarch.ft.checkpoint.record import RankRecord
from torchtitan_monarch.ft.checkpoint.shares import Share
from torchtitan_monarch.ft.methods.shared_state import with_digests
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.readers import loader_state_in
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.cursor import Cursor
from torchtitan_monarch.ft.state.ledger import Ledger

_LOCK_SECONDS = 10.0


@dataclass(frozen=True)
class Capture:
    commit: Commit
    copy: DcpCopy | BlockCopy
    lr: float
    is_rescue: bool = False
    share: Share | None = None
    sets_aside: bool = False
    """It is no part of the run's history, so it goes where no resume takes it."""


def take_snapshot(c: Context, ranks: Ranks, commit: Commit) -> Capture:
    """Of a replica that trains on."""
    ledger = replace(_fit_ledger(c, ranks), commit=commit)
    if not _is_own_work_finite(c, ranks):
        raise SaveError("the writer's own weights or its optimizer are not finite")
    return Capture(commit, _copy_with_trainer(c, ranks, ledger, has_own_work=True), c.state.inner.lr)


def take_last(
    c: Context, ranks: Ranks, commit: Commit | None, *, can_use_trainer: bool, share: Share | None = None
) -> Capture:
    """Of a replica that ends, so it gives up all else to keep the shared state. A rescue names no commit."""
    state, is_rescue = c.state, commit is None
    with contextlib.ExitStack() as stack:
        stack.enter_context(_holding_still(c, ranks))
        if not can_use_trainer:  # The trainer's stream may be stuck in a collective.
            stack.enter_context(tensors.SideStream(state.device).use())
        ledger = _fit_ledger(c, ranks)
        ledger = replace(ledger, commit=commit or ledger.commit)
        if can_use_trainer:
            with contextlib.suppress(SaveError):
                if not (is_finite := _is_own_work_finite(c, ranks)) and not state.is_per_step:
                    state.inner.clear()
                copy = _copy_with_trainer(
                    c, ranks, ledger, has_own_work=is_finite and not (is_rescue or share)
                )
                return Capture(ledger.commit, copy, state.inner.lr, is_rescue, share)
        record = RankRecord(ledger, changes=state.trainable.changes or None)
        blocks = on_each(ranks, lambda: BlockCopy(state, record, c.rank))
        return Capture(ledger.commit, blocks, state.inner.lr, is_rescue)


def take_digest(c: Context, ranks: Ranks, commit_index: CommitIndex) -> str:
    """Return the digest of a sound copy of that commit. The trainer may be stuck, or have raised."""
    with _holding_still(c, ranks), tensors.SideStream(c.state.device).use():
        commit = _fit_ledger(c, ranks).commit
    if commit.commit_index != commit_index or commit.digest is None:
        raise UnfitError("it holds another commit")
    return commit.digest


@contextlib.contextmanager
def _holding_still(c: Context, ranks: Ranks) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if has_lock := c.state.lock.acquire(timeout=_LOCK_SECONDS):
            stack.callback(c.state.lock.release)
        if not ranks.all(has_lock):
            raise SaveError("a commit is still being applied")
        yield


def _fit_ledger(c: Context, ranks: Ranks) -> Ledger:
    """The ledger, with its digests, if all ranks hold one sound commit."""
    state, ledger = c.state, c.state.ledger
    whole = None if ledger is None or state.is_torn else (ledger.commit.commit_index, ledger.commit.id)
    if None in (held := ranks.gather(whole)):
        raise UnfitError("it was caught half-way through a change")
    if len(set(held)) > 1:
        raise UnfitError("its ranks hold different commits")
    assert ledger is not None
    if not ranks.all(on_each(ranks, lambda: state.is_intact(state.parts))):
        raise UnfitError("it does not match its digests")
    if not ranks.all(ledger.commit.digest is not None):
        digests = on_each(ranks, lambda: {part.name: part.digest() for part in state.parts})
        ledger = with_digests(replace(ledger, digests=digests), [], ranks)
    shared = [tensor for part in state.parts for group in part.block().groups for tensor in group]
    if not ranks.all(on_each(ranks, lambda: are_finite(shared))):
        raise UnfitError("the shared state is not finite")
    return ledger


def _is_own_work_finite(c: Context, ranks: Ranks) -> bool:
    weights = [piece.weights for fragment in c.state.anchored for piece, _, _ in fragment.views()]
    return ranks.all(on_each(ranks, lambda: c.state.inner.is_finite() and are_finite(weights)))


def _copy_with_trainer(c: Context, ranks: Ranks, ledger: Ledger, *, has_own_work: bool) -> DcpCopy:
    """With `has_own_work` the writer's slot can go on exactly where it is, and else from the commit."""
    with contextlib.ExitStack() as stack:

        def prepare() -> tuple[Cursor | None, dict[str, object]]:
            tensors.reshard(c.state.model_parts)
            c.state.notice_changes()
            c.state.trainable.create_state()  # A resume expects it of every weight in the record.
            own_weights = stack.enter_context(c.state.global_weights())
            own_work = c.progress.uncommitted() if has_own_work else None
            record = RankRecord(ledger, own_work, c.state.trainable.changes or None)
            copied = {**outer.copy_to_host(c.state), outer.rank_key(c.rank, "record"): record.encode()}
            if has_own_work:
                copied |= {outer.rank_key(c.rank, f"local.{name}"): w for name, w in own_weights.items()}
                return c.trainer.cursor(), copied
            committed = ledger.cursors.get(c.progress.slot)
            return Cursor.decode(committed) if committed else None, copied

        # A model's `state_dict()` may be a collective, so no rank enters it unless all do.
        cursor, copied = on_each(ranks, prepare)
        hand = ledger.commit.assignment.by_slot.get(c.progress.slot)
        loader = loader_state_in(ledger.last_bookmark(hand.shard if hand else 0))
        return on_each(
            ranks, lambda: DcpCopy(c.trainer.checkpoint_contents(cursor, loader, ledger.commit.step), copied)
        )
