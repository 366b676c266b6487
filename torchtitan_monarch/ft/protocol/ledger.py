"""The bookkeeping that belongs to a commit, and travels with the shared state."""

import base64
from dataclasses import dataclass, field
from typing import Any

from torchtitan_monarch.supervision import Member


@dataclass(frozen=True)
class Ledger:
    """`digests` and `cursors` are this rank's. The rest is equal on all ranks of all replicas."""

    index: int = 0
    """Commits so far."""

    step: int = 0
    data_end_step: int | None = None
    """Set once a shard has run out: the job ends at this step."""

    digest: str | None = None
    digests: dict[str, str] = field(default_factory=dict)
    """By part. Empty after an ordinary per-step commit."""

    norms: dict[int, float] = field(default_factory=dict)
    """The largest norm accepted at each fragment's last sync."""

    participants: tuple[Member, ...] = ()
    total_tokens: int = 0
    cursors: dict[int, bytes] = field(default_factory=dict)
    """Where each slot's committed data ends. Rolling back the state rolls these back with it."""

    def to_json(self) -> dict[str, Any]:
        cursors = {slot: base64.b64encode(cursor).decode() for slot, cursor in self.cursors.items()}
        return {**vars(self), "cursors": cursors}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Ledger":
        values = {
            **data,
            "norms": {int(fragment): norm for fragment, norm in data["norms"].items()},
            "participants": tuple(Member(*member) for member in data["participants"]),
            "cursors": {int(slot): base64.b64decode(text) for slot, text in data["cursors"].items()},
        }
        return cls(**values)
