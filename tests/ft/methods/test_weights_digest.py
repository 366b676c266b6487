"""In exact mode a commit's digest shows whether the weights are finite."""

import math

import pytest
import torch

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.shared_state import SharedState, with_digests
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.verdict import find_majority
from torchtitan_monarch.ft.state.ledger import Ledger


class TwoRanks:
    """This fake gathers a value beside that of a sound rank."""

    def gather(self, value):
        return [[("weights", "0123456789abcdef")], value]


def digest_with(value):
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64)
    settings = FaultToleranceConfig(enable=True, semi_sync_method="none")
    state = SharedState([model], [torch.optim.AdamW(model.parameters())], torch.device("cpu"), settings)
    model.weight.data[7, 9] = value
    return with_digests(Ledger(Commit()), state.parts, TwoRanks()).commit.digest


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_weights_that_are_not_finite_have_no_vote(value):
    sound, spoilt = digest_with(1.0), digest_with(value)
    assert find_majority([(spoilt, True), (spoilt, True), (sound, True)]) == sound
    assert find_majority([(digest_with(2.0), True), (sound, True)]) is None
