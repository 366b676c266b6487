"""In exact mode a replica holds its last commit whole, buffers too, until its optimizer begins the next."""

import pytest
import torch

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.base import Reduction
from torchtitan_monarch.ft.methods.part import MemberShare
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.schedule import Sync
from torchtitan_monarch.ft.state.ledger import Ledger


@pytest.mark.parametrize("num_members", [1, 2])
def test_an_error_between_the_sum_and_the_optimizer_leaves_a_commit_to_rescue(num_members):
    model = torch.nn.BatchNorm1d(2, momentum=0.5)
    optimizer = torch.optim.SGD(model.parameters())
    state = SharedState([model], [optimizer], torch.device("cpu"), FaultToleranceConfig())
    parent = Ledger(Commit(), {part.name: part.digest() for part in state.parts})
    state.adopt_ledger(parent)

    model(torch.tensor([[1.0, 2.0], [3.0, 6.0]])).sum().backward()
    taken = state.method.take_update(0)
    share = MemberShare(1 / num_members, num_members, lambda tensor: None, lambda buckets: None)
    average = state.method.reduce(Reduction(Sync(1, 1, (0,), False), {0: share}, taken.part_names, 0))
    state.commit(Ledger(Commit(step=1)), average, keep_progress=False)
    assert state.ledger is parent and state.await_applied() and state.is_intact(state.parts)
    with state.global_weights():
        assert model.running_mean.tolist() == [0, 0]

    optimizer.step()
    state.restore_committed_weights()
    assert state.ledger.commit.step == 1
    assert model.running_mean.tolist() == [1 / num_members, 2 / num_members]
