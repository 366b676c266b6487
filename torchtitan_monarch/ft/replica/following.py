"""A joiner's copy that is read a slice at a time, between commits that it applies to what it has so far.

The optimizers in common use, and the outer step, treat each element by itself. So whatever they make of
the tensors' unread parts does no harm to the rest.
"""

from collections.abc import Callable

from torchtitan_monarch.ft.methods.part import Part
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.transport import Block


class PartialCopy:
    def __init__(self, parts: list[Part], ledger: Ledger) -> None:
        """Parts that match the ledger's digests are kept."""
        self.commit_id = ledger.commit.id
        """Of the commit that all its chunks belong to."""

        self._additions = ledger.additions
        stale = [part for part in parts if not ledger.digests or part.digest() != ledger.digests[part.name]]
        self._blocks = [(part.paired_block(), set[int]()) for part in stale]

    def is_of(self, ledger: Ledger) -> bool:
        """A commit that has added weights has changed the blocks' layout, so the copy must begin again."""
        return self.commit_id == ledger.commit.id and self._additions == ledger.additions

    @property
    def is_whole(self) -> bool:
        return all(len(done) == block.num_chunks for block, done in self._blocks)

    def read_on(self, fetch: Callable[[Block, set[int]], None]) -> None:
        """Until `fetch` leaves a block unfinished."""
        for block, done in self._blocks:
            fetch(block, done)
            if 0 not in done:
                done.clear()  # It holds the optimizer's step counts, without which the rest would go wrong.
            if len(done) < block.num_chunks:
                return
