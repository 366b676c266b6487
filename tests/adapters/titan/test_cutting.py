"""Which recipes' microbatches are cut, and that the pieces of one hold each document once."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from torchtitan_monarch.adapters.titan import cutting, installed
from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.upstream import derive
from torchtitan_monarch.config_registry import load
from torchtitan_monarch.ft.protocol.assignments import DataSpec, Piece

pytestmark = pytest.mark.main

ROWS, LENGTH = 8, 128
ONE_RANK = SimpleNamespace(all=bool)


def batch_of(lengths, num_mtp_layers=0):
    """Each token's id is its place, from 1, and one label in three is ignored."""
    inputs = torch.arange(1, ROWS * LENGTH + 1).view(ROWS, LENGTH)
    positions = torch.cat([torch.arange(length) for length in lengths])[: ROWS * LENGTH].view(ROWS, LENGTH)
    labels = inputs.masked_fill(inputs % 3 == 0, -100)
    config = SimpleNamespace(num_mtp_layers=num_mtp_layers)
    return installed.batches.to_pair(installed.batches.of_rows(config, inputs, positions, labels))


def cutter_for(batch, num_replicas=8, config=None, *, is_any_shape_free=False):
    rules = SimpleNamespace(num_replicas=num_replicas, data_spec=DataSpec(global_passes=num_replicas))
    config = config or load("quickstart", [])
    return cutting.cutter_for(config, batch, rules, ONE_RANK, is_any_shape_free=is_any_shape_free)


def shares_of(cutter, batch, num_workers):
    bounds = [cutter.num_parts * place // num_workers for place in range(num_workers + 1)]
    return [cutter.cut(batch, Piece(None, *bounds[n : n + 2], cutter.num_parts)) for n in range(num_workers)]


@pytest.mark.parametrize(("is_any_shape_free", "rows"), [(True, [1] * 6 + [2]), (False, [2] * 4)])
def test_seven_survivors_get_at_most_two_of_eight_rows(is_any_shape_free, rows):
    batch = batch_of([LENGTH] * ROWS)
    cutter = cutter_for(batch, is_any_shape_free=is_any_shape_free)
    labels = [labels.flatten() for passes in shares_of(cutter, batch, 7) for _, labels in passes]
    assert [len(each) // LENGTH for each in labels] == rows
    assert torch.equal(torch.cat(labels), batch[1].flatten())
    assert (cutter.filler()[1] == -100).all()


@pytest.mark.titan04
@pytest.mark.parametrize("seed", range(20))
def test_packed_documents_stay_whole_and_their_padding_counts_nowhere(seed):
    r = random.Random(seed)
    batch = batch_of([r.choice([LENGTH, r.randint(1, LENGTH)]) for _ in range(200)], r.choice([0, 2]))
    is_any_shape_free = r.random() < 0.5
    cutter = cutter_for(batch, is_any_shape_free=is_any_shape_free)
    shares = shares_of(cutter, batch, r.randint(2, 9))
    passes = [installed.batches.from_pair(each) for share in [*shares, [cutter.filler()]] for each in share]

    whole = installed.batches.from_pair(batch)
    for name in ("input", "labels", "positions"):
        found = torch.cat([getattr(each, name)[~each.padding_mask] for each in passes])
        assert torch.equal(found, getattr(whole, name))
    for name in ("loss_token_counts", "routing_token_counts"):
        assert torch.equal(sum(getattr(each, name) for each in passes), getattr(whole, name))
    assert all(each.positions[0] == 0 and each.positions.max() < LENGTH for each in passes)
    rows = {len(each.labels) / LENGTH for each in passes}
    assert rows <= (set(range(1, ROWS + 1)) if is_any_shape_free else {2, ROWS})


def with_pipeline(config):
    as_0_4(config).parallelism.pipeline_parallel_degree = 2


def with_own_loss(config):
    @dataclass(kw_only=True, slots=True)
    class OwnLoss(type(config.loss)):
        pass

    config.loss = derive(config.loss, OwnLoss)


def with_balance_loss(config):
    from torchtitan.models.common.moe.moe import MicrobatchWiseLoadBalanceLoss

    from torchtitan_monarch.recipes.models import model_registry

    config.model = model_registry("tiny_moe")
    assert cutter_for(batch_of([LENGTH] * ROWS), config=config)
    config.model.layers[1].feed_forward.router.aux_loss = MicrobatchWiseLoadBalanceLoss.Config(coeff=0.01)


@pytest.mark.parametrize(
    "change", [with_pipeline, with_own_loss, pytest.param(with_balance_loss, marks=pytest.mark.titan04)]
)
def test_microbatches_stay_whole_where_a_cut_could_change_the_model(change):
    config = load("quickstart", [])
    change(config)
    assert cutter_for(batch_of([LENGTH] * ROWS), config=config) is None


def test_a_lone_replica_compiles_no_second_shape():
    assert cutter_for(batch_of([LENGTH] * ROWS), num_replicas=1) is None
