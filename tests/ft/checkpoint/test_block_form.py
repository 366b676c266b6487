"""Raw blocks can be read with no trainer."""

import copy

import pytest
import torch
from checkpoint_files import layout_with, manifest_with

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.checkpoint.block_form import BlockCopy
from torchtitan_monarch.ft.checkpoint.record import RankRecord
from torchtitan_monarch.ft.methods import fragment
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.store.exports import OpenCheckpoint
from torchtitan_monarch.store.folders import inspect
from torchtitan_monarch.store.tensors import BlockReader


@pytest.mark.parametrize("method", ["diloco", "none"])
def test_the_index_of_raw_blocks_gives_the_global_weights(tmp_path, method, monkeypatch):
    monkeypatch.setattr(fragment, "SPAN_ELEMENTS", 512)  # A weight then lies in several spans.
    model = torch.nn.Sequential(torch.nn.Linear(30, 40), torch.nn.BatchNorm1d(40)).bfloat16()
    model[0].bias.requires_grad_(False)
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    model(torch.randn(4, 30).bfloat16()).sum().backward()
    optimizer.step()
    settings = FaultToleranceConfig(semi_sync_method=method)
    state = SharedState([model], [optimizer], torch.device("cpu"), settings)
    expected = copy.deepcopy(model.state_dict())
    if method == "diloco":
        optimizer.step()  # The replica's own weights are now ahead of the global ones.

    checksums, _ = BlockCopy(
        state, RankRecord(Ledger(Commit(commit_index=CommitIndex(1, 1), step=1))), 0
    ).write(tmp_path)
    manifest = manifest_with(form="blocks", layout=layout_with(semi_sync_method=method), files=checksums)
    (tmp_path / "manifest.json").write_bytes(manifest.encode())
    with OpenCheckpoint(inspect(tmp_path, 1)) as pinned:
        stored = BlockReader(pinned)
        torch.testing.assert_close(
            {name: stored.read(name) for name in stored.tensors}, expected, rtol=0, atol=0
        )
