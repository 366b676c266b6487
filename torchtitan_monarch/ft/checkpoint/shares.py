"""A job's last checkpoint, written by several replicas at once so that it fits in a scheduler's grace.

Each helper leaves its share in a draft of its own, and the writer moves the files into the checkpoint.
The writer holds everything, so it writes whatever no helper has.
"""

import pickle
import time
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from torchtitan_monarch.ft.checkpoint.dcp_form import DcpCopy
from torchtitan_monarch.ft.protocol.schedule import balance
from torchtitan_monarch.store import files
from torchtitan_monarch.store.files import STALL_SECONDS, note_progress
from torchtitan_monarch.store.folders import Draft

MIN_BYTES = 2 << 30
"""Of the model's weights. One replica saves a smaller model quickly, and can then keep its own work."""

_MOMENTS = "optimizer.state."
_WRITERS_OWN = ("outer.rank", "dataloader.", "train_state.", "lr_scheduler.")
_POLL_SECONDS = 0.2


class Share(NamedTuple):
    place: int
    """0 is the writer's."""

    num_writers: int
    commit_id: str
    weight_names: Collection[str]


def write_share(
    copy: DcpCopy, draft: Draft, rank: int, share: Share
) -> tuple[dict[str, str], list[WriteResult]]:
    """As the writer, it returns once all of this rank's files are in its draft."""
    items = _deal(copy.items, share)[share.place]
    checksums, results = copy.write(draft.create(), items, f"slot{draft.slot}_{share.place}_")
    if share.place:
        files.write(unfinished := draft.contents / f"{rank}.list", pickle.dumps((checksums, results)))
        unfinished.rename(draft.contents / f"{rank}.{share.commit_id}")
        return checksums, results

    seen: list[int] = []
    seen_at, num_left = time.monotonic(), share.num_writers - 1
    while num_left and time.monotonic() - seen_at < STALL_SECONDS:
        note_progress()
        others = [d for d in draft.folder.drafts() if (d.epoch, d.step) == (draft.epoch, draft.step)]
        for listing in (other.contents / f"{rank}.{share.commit_id}" for other in others):
            if listing.exists():
                more_checksums, more = pickle.loads(listing.read_bytes())
                listing.unlink()
                num_left -= 1
                # After a change of writers, an earlier share may overlap ours.
                if {each.index for each in more}.isdisjoint(each.index for each in results):
                    for name in more_checksums:
                        (listing.parent / name).rename(draft.contents / name)
                    checksums, results = checksums | more_checksums, results + more
        if seen != (sizes := [other.size() for other in others]):
            seen, seen_at = sizes, time.monotonic()
        time.sleep(_POLL_SECONDS * bool(num_left))
    written = {result.index for result in results}
    if rest := [item for item in copy.items if item.index not in written]:
        more_checksums, more = copy.write(draft.contents, rest, "rest_")
        checksums, results = checksums | more_checksums, results + more
    return checksums, results


def _deal(items: list[WriteItem], share: Share) -> list[list[WriteItem]]:
    """Replicas have different inner optimizers, so all the moments of a weight come from one."""
    own: list[WriteItem] = []
    groups: defaultdict[tuple[bool, str], list[WriteItem]] = defaultdict(list)
    for item in items:
        key = name = item.index.fqn
        if key.startswith(_MOMENTS):
            name = key.removeprefix(_MOMENTS)
            while name and name not in share.weight_names:
                name = name.rpartition(".")[0]
        is_own = not name or item.tensor_data is None or key.startswith(_WRITERS_OWN)
        (own if is_own else groups[key.startswith(_MOMENTS), name]).append(item)
    ordered = [groups[key] for key in sorted(groups)]
    sizes = [sum(item.tensor_storage_size() or 0 for item in group) for group in ordered]
    by_slot = [[item for n in hand for item in ordered[n]] for hand in balance(sizes, share.num_writers)]
    return [own + by_slot[0], *by_slot[1:]]
