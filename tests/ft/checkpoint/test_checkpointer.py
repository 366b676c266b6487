"""Snapshots meet their decisions, and ranks fail together."""

import random
from types import SimpleNamespace

import pytest

from torchtitan_monarch.ft.checkpoint.checkpointer import DecisionQueue
from torchtitan_monarch.ft.checkpoint.context import SaveError, UnfitError, on_each
from torchtitan_monarch.store.folders import SupersededError


@pytest.mark.parametrize("seed", range(5))
def test_each_snapshot_gets_its_own_decision_whichever_comes_first(seed):
    choice, queue, expected = random.Random(seed), DecisionQueue(), []
    decisions = [choice.random() < 0.5 for _ in range(20)]
    unsent = iter(decisions)
    for is_snapshot in choice.sample([True, False] * 20, 40):
        if is_snapshot:
            expected.append(queue.expect())
        else:
            queue.give(next(unsent))
    assert [decision.wait() for decision in expected] == decisions


@pytest.mark.parametrize(("error", "kind"), [(SupersededError, UnfitError), (OSError, SaveError)])
def test_only_a_save_of_an_epoch_that_is_over_is_not_tried_again(error, kind):
    def publish():
        raise error("refused")

    with pytest.raises(SaveError, match="refused") as raised:
        on_each(SimpleNamespace(gather=lambda value: [value]), publish)
    assert type(raised.value) is kind
