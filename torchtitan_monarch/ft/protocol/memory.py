"""Memory copies: what a host's copy store and the roster tell each other, and what an epoch opens from.

Now and then each rank copies its state at a commit into memory that its host's **store** owns, so the copy
outlives the rank. A store may also hold the copies of one other host, its **partner**.
"""

from typing import Literal, NamedTuple

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex

CopyReadiness = Literal["unable", "later", "due"]
"""Whether a replica wants a memory copy of its next commit. One that is `unable` holds nobody back."""


class CopyName(NamedTuple):
    """This names one memory copy of one replica. A later copy compares greater."""

    commit_index: CommitIndex
    step: int
    slot: int
    """The replica that took it. In rounds the copy has that replica's own work in it too."""


class RankCopy(NamedTuple):
    """This is one rank's part of a memory copy, which a store holds whole."""

    name: CopyName
    rank: int
    num_ranks: int
    digest: str
    """Taken from the rank's live tensors, before they were copied. It covers the description too."""

    shared_digest: str = ""
    """Covers only the commit's shared state, so it is equal on every sound replica for this rank."""


class CopyPlace(NamedTuple):
    """This says where one rank's part can be read."""

    part: RankCopy
    store: str
    address: str


class MemorySource(NamedTuple):
    """This is a commit of which some store holds every rank's part."""

    commit_index: CommitIndex
    step: int
    places: tuple[tuple[CopyPlace, ...], ...]
    """For each rank, places that have its part. A reader prefers its own host's store."""


class Spill(NamedTuple):
    """With this order the stores write a memory copy to disk together, as a checkpoint of raw blocks."""

    epoch: int
    """The checkpoint is published in this epoch, which no replica opens. The writers claim it first."""

    source: MemorySource
    """It has one place for each rank whose files this store writes, and none for the other ranks."""


class SpillResult(NamedTuple):
    """This says how far a store has come with the `Spill` of that epoch."""

    epoch: int
    is_published: bool = False
    problem: str = ""
    path: str = ""
    """The published checkpoint. It is empty if an ordinary checkpoint, or a newer one, made it needless."""


class StoreReport(NamedTuple):
    """A store repeats all that it holds to the roster: at once on new orders, and else at a bounded rate."""

    host: str
    """As `status` and `drain --host` name it."""

    address: str
    rack: str = ""
    own: tuple[RankCopy, ...] = ()
    """The parts that this host's ranks took."""

    for_partner: tuple[RankCopy, ...] = ()
    room_bytes: int = 0
    """The memory that the store could use for a partner's parts, with what those take already."""

    part_bytes: int = 0
    """The size of one copy of this host's ranks. 0 until they have reserved their buffers."""

    shortage: str = ""
    """While the host has no room for its own ranks' copies, this is what the user was told."""

    roster: str = ""
    serial: int = -1
    """With `roster`, this names the last orders that the store has acted on."""

    sent_at: float = 0.0
    spill: SpillResult | None = None


class StoreOrders(NamedTuple):
    """These are all that the roster has to say to one store."""

    roster: str = ""
    serial: int = -1
    partner: str | None = None
    """The address of the store that is to hold this host's copies too."""

    void: tuple[CopyName, ...] = ()
    """Copies in the store's last report that the job will never go on from. The store drops them."""

    epoch: int = 0
    """The last epoch that the roster has used, which descends from every copy that is not void."""

    needed: CommitIndex = NO_COMMIT
    """No replica and no checkpoint has a commit as new as this one, which only the stores hold.

    If the roster dies meanwhile, the store writes its parts to disk before it frees them.
    """

    spill: Spill | None = None
