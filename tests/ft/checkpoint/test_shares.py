"""Several replicas write one checkpoint, and it is whole whichever of them fail."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from torchtitan_monarch.ft.checkpoint import shares
from torchtitan_monarch.ft.checkpoint.dcp_form import DcpCopy, HostValue
from torchtitan_monarch.store.folders import CheckpointFolder, Draft

NAMES = [f"layers.{number}.weight" for number in range(6)]


class OneRank:
    rank = 0

    def gather(self, value):
        return [value]


def contents(slot):
    """The weights are every replica's, and the moments its own."""
    moments = {f"state.{name}.{kind}": torch.full((8,), slot) for name in NAMES for kind in ("avg", "avg_sq")}
    weights = {name: torch.arange(8.0) + number for number, name in enumerate(NAMES)}
    return {**weights, "optimizer": moments, "train_state": {"slot": torch.tensor(slot)}}


def write(folder, slot, place, num_writers, commit_id="c"):
    copy = DcpCopy(contents(slot), lambda key, shard: HostValue([shard], shard.dtype))
    draft = Draft.name(folder, 10, 1, slot)
    copy.share_out(OneRank())
    written = shares.write_share(copy, draft, 0, shares.WriterShare(place, num_writers, commit_id, NAMES))
    return copy, draft, written


@pytest.mark.parametrize(
    ("helpers", "sources"),
    [
        ([(1, 1, 3), (2, 2, 3)], {0, 1, 2}),
        ([(2, 2, 3)], {0, 2}),
        ([], {0}),
        ([(1, 1, 3, "another commit")], {0}),
        ([(1, 1, 2), (2, 2, 3)], None),
    ],
    ids=["all", "one-dies", "none-come", "stale-share", "other-writers"],
)
def test_the_writer_makes_up_what_is_missing(tmp_path, monkeypatch, helpers, sources):
    monkeypatch.setattr(shares, "STALL_SECONDS", 0.3)
    folder = CheckpointFolder(tmp_path / "checkpoint", tmp_path / "epochs")
    for helper in helpers:
        write(folder, *helper)
    copy, draft, written = write(folder, 0, 0, 3)
    copy.finish(draft.contents, [written])
    assert set(written.checksums) == {file.name for file in draft.contents.glob("*.distcp")}

    loaded = contents(-1) | {name: torch.zeros(8) for name in NAMES}
    dcp.load(loaded, checkpoint_id=draft.contents, no_dist=True)
    assert all(torch.equal(loaded[name], contents(0)[name]) for name in NAMES)
    assert loaded["train_state"]["slot"] == 0
    origins = [
        [int(loaded["optimizer"][f"state.{n}.{kind}"][0]) for n in NAMES] for kind in ("avg", "avg_sq")
    ]
    assert origins[0] == origins[1] and -1 not in origins[0] and sources in (None, set(origins[0]))
