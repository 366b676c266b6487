"""A sync in flight: the update that went out, and the commit that it becomes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from torchtitan_monarch.ft.protocol.ledger import Ledger
from torchtitan_monarch.ft.protocol.schedule import Sync
from torchtitan_monarch.ft.protocol.verdict import Ballot
from torchtitan_monarch.ft.runtime.progress import Progress
from torchtitan_monarch.ft.runtime.ranks import Ranks
from torchtitan_monarch.ft.runtime.threads import Stopwatch
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.shared import SharedState
from torchtitan_monarch.ft.sync import Outcome, Request


class Flight:
    def __init__(
        self, sync: Sync, ballot: Ballot, state: SharedState, progress: Progress, ranks: Ranks
    ) -> None:
        """As made, it carries no update, which is how a joiner takes part in its first sync."""
        self.sync = sync
        self.request = Request(ballot, sync.step, sync.fragments)
        self.outcome = Outcome()
        self.blocked = Stopwatch()
        self._outer = Stopwatch()
        self._state = state
        self._progress = progress
        self._ranks = ranks
        self._parts = state.parts_of(sync.fragments)
        self._start = self._end = progress.committed
        self._new_tokens = 0

    @property
    def is_joining(self) -> bool:
        return not self.request.updates

    def take_update(self, ledger: Ledger, *, dp_degree: int, is_out_of_data: bool) -> None:
        progress, fragments = self._progress, self.sync.fragments
        with self._outer:
            taken = {part.name: part.take_update() for part in self._parts}
            squared_norm = sum(float(square) for _, square in taken.values())
        self._end, cursor = progress.position, progress.cursor()
        counts = [self._end.tokens - self._start.tokens, *map(progress.unsynced_tokens, fragments)]
        all_counts, squares, sizes = zip(
            *self._ranks.gather((counts, squared_norm, len(cursor))), strict=True
        )
        # Ranks that split a model between them read the same tokens.
        copies = self._ranks.size // dp_degree
        self._new_tokens, *tokens = (sum(column) // copies for column in zip(*all_counts, strict=True))
        usual = [ledger.norms.get(fragment, 0.0) for fragment in fragments]
        ballot = dataclasses.replace(
            self.request.ballot,
            tokens=tuple(tokens),
            new_tokens=self._new_tokens,
            norm=math.sqrt(sum(squares)),
            usual_norm=math.hypot(*usual) if all(usual) else 0.0,
            is_out_of_data=is_out_of_data,
            cursor_bytes=max(sizes),
        )
        updates = {name: update for name, (update, _) in taken.items()}
        self.request = Request(ballot, self.sync.step, fragments, updates, cursor)

    def apply(self, *, keep_progress: bool) -> None:
        with self._outer:
            for part in self._parts:
                part.apply(self.outcome.reduced.pop(part.name), keep_progress=keep_progress)
            tensors.synchronize(self._state.device)

    def next_ledger(self, ledger: Ledger, *, with_digest: bool) -> Ledger:
        verdict, step = self.outcome.verdict, self.sync.step
        digest_fields: dict[str, Any] = {"digests": {}, "digest": None}
        if with_digest:
            with self._outer:
                digest_fields = self._state.digest_fields(self._ranks, self._parts)
        data_end_step = ledger.data_end_step
        if data_end_step is None and any(ballot.is_out_of_data for ballot in verdict.senders):
            data_end_step = step if self.sync.is_last or self._state.is_per_step else step + 1
        if not self.is_joining:
            self._progress.commit(self._end, self.sync.fragments)
        return Ledger(
            index=ledger.index + 1,
            step=step,
            data_end_step=data_end_step,
            norms=ledger.norms | _usual_norms(self.sync, verdict.senders, ledger),
            participants=tuple(ballot.member for ballot in verdict.members),
            total_tokens=ledger.total_tokens + sum(ballot.new_tokens for ballot in verdict.senders),
            cursors=ledger.cursors | self.outcome.cursors,
            **digest_fields,
        )

    def describe(self, before: Ledger, after: Ledger) -> dict[str, Any]:
        """The fields of the `commit` event."""
        device = self._state.device
        return {
            "step": after.step,
            "index": after.index,
            "participants": [member.slot for member in after.participants],
            "digest": after.digest,
            "parent": before.digest,
            "fragments": list(self.sync.fragments),
            "tokens": self._new_tokens,
            "total_tokens": after.total_tokens,
            "batches": [self._start.batches, self._end.batches],
            "data_digest": f"{self._end.digest:016x}",
            "lr": self._state.inner.lr,
            "blocked_seconds": self.blocked.seconds,
            "quorum_seconds": self.outcome.quorum.seconds,
            "regroup_seconds": self.outcome.regroup.seconds,
            "reduce_seconds": self.outcome.reduce.seconds,
            "outer_seconds": self._outer.seconds,
            "retries": self.outcome.retries,
            "peak_memory_bytes": None if device.type == "cpu" else torch.cuda.max_memory_reserved(device),
        }


def _usual_norms(sync: Sync, senders: Sequence[Ballot], ledger: Ledger) -> dict[int, float]:
    """The yardstick for outliers falls by half at most, so one short round does not make it strict."""
    largest = max(ballot.norm for ballot in senders)
    return {fragment: max(largest, ledger.norms.get(fragment, 0.0) / 2) for fragment in sync.fragments}
