"""`MemoryState` holds what the roster remembers of the hosts' copy stores."""

import sys
from typing import NamedTuple

from msgspec import Struct

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex
from torchtitan_monarch.ft.protocol.memory import MemorySource, Spill, StoreOrders, StoreReport

WHOLE_EPOCH = sys.maxsize
"""Stands for the last commit of an epoch that the job has not left."""


class StoreEntry(Struct, frozen=True):
    """The roster has one entry for each copy store that has reported, until its host is gone."""

    report: StoreReport
    heard_at: float = 0.0
    orders: StoreOrders = StoreOrders()
    unanswered_since: float | None = None
    """Since when the store has had orders that no report shows it to have obeyed."""

    @property
    def has_parts(self) -> bool:
        return bool(self.report.own or self.report.for_partner)


class Trust(Struct, frozen=True, kw_only=True):
    """This says which memory copies the job may go on from. The others are void."""

    last_epoch: int = 0
    """The highest epoch that the roster has used or found claimed. Later epochs' copies are not judged."""

    ancestors: dict[int, int] = {}
    """For each epoch that the present history passes through, the last of its commits that it has."""

    outvoted: dict[int, CommitIndex] = {}
    """For each slot, the last commit at which it was found corrupt. Nobody knows since when it had been."""


class Survey(Struct, frozen=True, kw_only=True):
    """Before the roster counts on the stores, it has each of them report again."""

    asked_for: int = -1
    """The `Outbox.settled_serial` when the roster last asked. Each death, excusal and start changes that."""

    asked_at: float = 0.0
    serial: int = 0
    """A report counts if its store had obeyed orders of this serial or a later one."""

    is_complete: bool = False
    whole: tuple[MemorySource, ...] = ()
    """The memory copies that are whole in the stores that have answered, newest first."""

    based_on: tuple[object, ...] = ()
    """All that `whole` follows from, so that it is worked out only after a change."""


class Need(NamedTuple):
    """No replica and no checkpoint has a commit as new as this one, which only the stores hold."""

    commit_index: CommitIndex
    since: float


class KeptHosts(NamedTuple):
    """These hosts are needed, for as long as `Outbox.settled_serial` has this value."""

    settled_serial: int = -1
    hosts: frozenset[str] = frozenset()
    based_on: tuple[object, ...] = ()


class Spilling(Struct, frozen=True, kw_only=True):
    """The stores are writing a memory copy to disk. Each try has an epoch of its own."""

    source: MemorySource
    epoch: int
    orders: dict[str, Spill]
    """By the name of each store that writes."""

    began_at: float
    """When the first try was ordered."""

    has_failed: bool = False
    """Some try has failed, and the run's events have the cause."""

    retry_at: float | None = None
    """Set once this try has failed."""


class Partners(Struct, frozen=True, kw_only=True):
    """The roster chooses for each store of a lone replica another store, which holds its copies too."""

    by_sender: dict[str, str] = {}
    chosen_at: float = 0.0
    chosen_for: tuple[object, ...] = ()
    """The facts whose change calls for a new choice at once."""


class MemoryState(Struct, frozen=True, kw_only=True):
    """This is the part of `RosterState` that is about memory copies."""

    stores: dict[str, StoreEntry] = {}
    gone: tuple[str, ...] = ()
    """The names of the last stores that have gone, whose reports may still be on their way."""

    num_changes: int = 0
    """Rises whenever the parts that the stores hold change."""

    newest_part: CommitIndex = NO_COMMIT
    copied_at: float = 0.0
    """When a store first reported `newest_part`, which shows that some replica was training."""

    heard_at: float = 0.0
    """When any store last reported."""

    deaf_at: float = 0.0
    """The last time that the roster heard no store and no replica, so that its own link may have failed."""

    trust: Trust = Trust()
    survey: Survey = Survey()
    partners: Partners = Partners()

    unloadable: frozenset[CommitIndex] = frozenset()
    """The memory copies that a replica has failed to load, since one last had a seat."""

    abandoned: frozenset[CommitIndex] = frozenset()
    """Those among them that could not be written to disk either."""

    need: Need | None = None
    kept: KeptHosts = KeptHosts()
    restored_from: frozenset[str] = frozenset()
    """The hosts whose copy the job has gone on from, until it has a newer one."""

    restored_at: float = 0.0
    spilling: Spilling | None = None

    serial: int = 0
    """Rises with each change to a store's orders."""

    ordered_for: tuple[object, ...] = ()
    """All that the orders of every store last followed from."""
