"""What one rank holds of a commit besides its tensors. It travels and is saved with them."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import Commit


class Ledger(Struct, frozen=True):
    commit: Commit
    digests: dict[str, str] = {}
    """By part. Empty after an ordinary per-step commit."""

    cursors: dict[int, bytes] = {}
    """Where each slot's committed data ends. Rolling back the state rolls these back with it."""
