"""Lets several replicas write a job's last checkpoint at once, so that it fits in a scheduler's grace.

Each helper leaves its share in a draft of its own, and the first writer moves the files into the checkpoint.
The first writer holds everything, so it writes whatever no helper has delivered.
"""

import pickle
import time
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from torch.distributed.checkpoint.planner import WriteItem

from torchtitan_monarch.ft.checkpoint.dcp_form import DcpCopy, WrittenFiles
from torchtitan_monarch.ft.protocol.schedule import balance
from torchtitan_monarch.store import files
from torchtitan_monarch.store.files import STALL_SECONDS, note_progress
from torchtitan_monarch.store.folders import Draft

MIN_BYTES = 2 << 30
"""Smaller weights than this are saved quickly by one replica, which can then keep its own work too."""

_MOMENTS = "optimizer.state."
_FIRST_WRITERS_OWN = ("outer.rank", "dataloader.", "train_state.", "lr_scheduler.")
_POLL_SECONDS = 0.2


class WriterShare(NamedTuple):
    """One replica's place among the writers of a checkpoint."""

    place: int
    """The first writer has 0, and publishes the checkpoint. The others are helpers."""

    num_writers: int
    commit_id: str
    weight_names: Collection[str]


def write_share(copy: DcpCopy, draft: Draft, rank: int, share: WriterShare) -> WrittenFiles:
    """Write this replica's share. The first writer returns once all of this rank's files are in its draft."""
    items = _split_among_writers(copy.items, share)[share.place]
    written = copy.write(draft.create(), items, f"slot{draft.slot}_{share.place}_")
    if share.place > 0:
        unfinished = draft.contents / f"{rank}.list"
        files.write(unfinished, pickle.dumps(tuple(written)))
        unfinished.rename(_listing(draft, rank, share))
        return written
    written = _collect_from_helpers(written, draft, rank, share)
    done = {result.index for result in written.results}
    rest = [item for item in copy.items if item.index not in done]
    if rest:
        written = written.plus(copy.write(draft.contents, rest, "rest_"))
    return written


def _listing(draft: Draft, rank: int, share: WriterShare) -> Path:
    """Return the file in which a helper's rank lists what it has written, once that is complete."""
    return draft.contents / f"{rank}.{share.commit_id}"


def _collect_from_helpers(written: WrittenFiles, draft: Draft, rank: int, share: WriterShare) -> WrittenFiles:
    """Move each helper's files into the draft. Give up on the rest once no draft grows any more."""
    num_awaited = share.num_writers - 1
    last_sizes: list[int] = []
    grew_at = time.monotonic()
    while num_awaited and time.monotonic() - grew_at < STALL_SECONDS:
        note_progress()
        others = [other for other in draft.folder.drafts() if other.order == draft.order]
        for other in others:
            listing = _listing(other, rank, share)
            if not listing.exists():
                continue
            theirs = WrittenFiles(*pickle.loads(listing.read_bytes()))
            listing.unlink()
            num_awaited -= 1
            # After a change of writers, an earlier share may overlap ours.
            if {each.index for each in theirs.results}.isdisjoint(each.index for each in written.results):
                for name in theirs.checksums:
                    (other.contents / name).rename(draft.contents / name)
                written = written.plus(theirs)
        sizes = [other.size() for other in others]
        if sizes != last_sizes:
            last_sizes = sizes
            grew_at = time.monotonic()
        if num_awaited:
            time.sleep(_POLL_SECONDS)
    return written


def _split_among_writers(items: list[WriteItem], share: WriterShare) -> list[list[WriteItem]]:
    """Return each writer's items, in shares of about equal size.

    Replicas have different inner optimizers, so all the moments of a weight come from one replica.
    """
    first_writers_own: list[WriteItem] = []
    groups: defaultdict[tuple[bool, str], list[WriteItem]] = defaultdict(list)
    for item in items:
        key = item.index.fqn
        is_moment = key.startswith(_MOMENTS)
        name = _weight_of_moment(key, share.weight_names) if is_moment else key
        if not name or item.tensor_data is None or key.startswith(_FIRST_WRITERS_OWN):
            first_writers_own.append(item)
        else:
            groups[is_moment, name].append(item)
    ordered = [groups[key] for key in sorted(groups)]
    sizes = [sum(item.tensor_storage_size() or 0 for item in group) for group in ordered]
    by_writer = [
        [item for number in numbers for item in ordered[number]]
        for numbers in balance(sizes, share.num_writers)
    ]
    return [first_writers_own + by_writer[0], *by_writer[1:]]


def _weight_of_moment(key: str, weight_names: Collection[str]) -> str:
    """Return an empty string if the key belongs to no trained weight."""
    name = key.removeprefix(_MOMENTS)
    while name and name not in weight_names:
        name = name.rpartition(".")[0]
    return name
