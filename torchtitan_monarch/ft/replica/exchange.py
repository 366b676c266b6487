"""This rank's part in one sync: the update that goes out, and the average that comes back."""

from dataclasses import dataclass, field
from typing import Any

from torchtitan_monarch.ft.methods.unfrozen import Agreement
from torchtitan_monarch.ft.protocol.schedule import Sync
from torchtitan_monarch.ft.replica.feed import Reading
from torchtitan_monarch.ft.state.cursor import Position
from torchtitan_monarch.ft.threads import Stopwatch


@dataclass
class Average:
    commit_id: str
    reduced: dict[str, Any]
    """By part, in the form that the part gave it."""

    parcels: dict[int, bytes]
    agreement: Agreement | None = None
    """None if no sender has changed which weights it trains."""


@dataclass
class Exchange:
    task: int
    """Of the `Train` that led to it."""

    sync: Sync
    start: Position
    end: Position
    updates: dict[str, Any] = field(default_factory=dict)
    """By part. Empty for a joiner."""

    reading: Reading = field(default_factory=Reading)
    parcel: bytes = b""
    effort: float = 0.0
    new_tokens: int = 0
    num_steps: int = 0
    lr: float | None = None
    """The rate after the sync's last step, if the replica trains on from there."""

    average: Average | None = None
    blocked: Stopwatch = field(default_factory=Stopwatch)
    outer: Stopwatch = field(default_factory=Stopwatch)
    regroup: Stopwatch = field(default_factory=Stopwatch)
    reduce: Stopwatch = field(default_factory=Stopwatch)
