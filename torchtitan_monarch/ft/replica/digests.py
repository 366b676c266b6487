"""The digest of a whole replica's shared state, from those of its ranks."""

from collections.abc import Sequence

from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.hashing import hash_of
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.ft.state.part import Part


def with_digests(ledger: Ledger, changed: Sequence[Part], ranks: Ranks) -> Ledger:
    """The ledger once these parts have changed. Every rank calls it."""
    digests = ledger.digests | {part.name: part.digest() for part in changed}
    whole = hash_of(ranks.gather(sorted(digests.items())))
    return replace(ledger, digests=digests, commit=replace(ledger.commit, digest=whole))
