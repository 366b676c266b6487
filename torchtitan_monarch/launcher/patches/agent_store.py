"""Keeps the ranks that torchrun starts again from reading what their predecessors left in its store."""

import secrets
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store

_POLL_SECONDS = 0.01


def use_fresh_keys() -> None:
    """Have `init_process_group` put its keys under a prefix that only this start of the ranks uses.

    Why: torchrun's agent keeps one store through its restarts, and each start writes its addresses under the
    same keys. A rank that reads before its peer has written calls a dead process, and fails. The count of
    restarts will not do for a prefix, since each node has its own, and a new node adds nothing to it.

    Remove when torchrun gives each start of the ranks an empty store.
    """
    from torch.distributed.rendezvous import _env_rendezvous_handler, _rendezvous_handlers

    def meet(url: str, **keywords: timedelta) -> "Iterator[tuple[Store, int, int]]":
        store, rank, num_ranks = next(_env_rendezvous_handler(url, **keywords))
        yield fresh_part_of(store, rank, num_ranks), rank, num_ranks

    _rendezvous_handlers["env"] = meet


def fresh_part_of(store: "Store", rank: int, num_ranks: int) -> "Store":
    """Every rank calls this. Each asks under a new number, which no earlier rank 0 can have answered."""
    from torch.distributed import PrefixStore

    meeting = PrefixStore("torchtitan-monarch", store)
    if rank > 0:
        number = meeting.add(f"asked/{rank}", 1)
        prefix = meeting.get(f"answer/{rank}/{number}").decode()
        meeting.set(f"joined/{rank}/{prefix}", "")
        return PrefixStore(prefix, store)

    prefix = secrets.token_hex(8)
    timeout: timedelta = store.timeout  # type: ignore[attr-defined]
    deadline = time.monotonic() + timeout.total_seconds()
    absent = list(range(1, num_ranks))
    while absent:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Ranks {absent} have not started within {timeout}.")
        for other in absent:
            number = meeting.add(f"asked/{other}", 0)
            meeting.set(f"answer/{other}/{number}", prefix)
        time.sleep(_POLL_SECONDS)
        absent = [other for other in absent if not meeting.check([f"joined/{other}/{prefix}"])]
    return PrefixStore(prefix, store)
