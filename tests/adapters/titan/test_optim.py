"""TorchTitan's own EMA and optimizers, as a replica's state."""

from types import SimpleNamespace

import pytest
import torch

from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.ft.state.inner import InnerState

pytestmark = pytest.mark.titan04
patches.install()


class Replica:
    def __init__(self, **ema):
        from torchtitan.components.optim import EMA

        from torchtitan_monarch.adapters.titan.optim import TitanAverages

        self.model = torch.nn.Linear(3, 2)
        self.model.register_buffer("scale", torch.ones(5))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.ema = EMA.Config(**{"decays": [0.5], "buffer_patterns": ["scale"], **ema}).build(
            model_parts=[self.model]
        )
        self.backward()
        self.optimizer.step()
        self.inner = InnerState([self.optimizer], [], torch.device("cpu"))
        self.averages = self.inner.averages = TitanAverages(self.ema)

    def backward(self):
        self.model(torch.ones(3)).sum().backward()

    def step(self):
        self.backward()
        with self.inner.framework_step(is_replayed=False):
            self.optimizer.step()
            self.model.scale += 1
            self.ema.step(1)

    def values(self):
        return torch.cat(self.averages.flats())


@pytest.mark.parametrize("is_paired", [False, True])
def test_a_heal_carries_the_ema_and_clearing_the_optimizer_leaves_it(is_paired):
    donor, joiner = Replica(), Replica()
    donor.step()

    def tensors_of(replica):
        weights = list(replica.model.parameters())
        groups = replica.inner.groups_with(weights) if is_paired else replica.inner.block().groups
        return [tensor for group in groups for tensor in group]

    for target, source in zip(tensors_of(joiner), tensors_of(donor), strict=True):
        target.copy_(source)
    joiner.inner.clear()
    assert torch.equal(joiner.values(), donor.values()) and len(donor.values()) == 13


def test_a_step_ends_only_after_the_ema_has_moved():
    replica = Replica()
    seen = []
    replica.inner.watch_steps(before=lambda: None, after=lambda: seen.append(replica.values()))
    replica.step()
    assert len(seen) == 1 and torch.equal(seen[0], replica.values())
    assert replica.inner.block().write_count == 2


def test_an_ema_that_a_dropped_round_made_nan_starts_again():
    replica = Replica()
    replica.averages.flats()[0].fill_(torch.nan)
    replica.inner.clear()
    replica.step()
    assert replica.values().isfinite().all()


def test_a_copy_that_a_checkpoint_lacks_is_left_out_of_the_load():
    old, new = Replica(), Replica(decays=[0.5, 0.9])
    old.step()
    stored = {f"ema.{key}": value for key, value in old.ema.state_dict().items()}

    def fill(contents):
        for key, value in contents["ema"].items():
            value.copy_(stored[f"ema.{key}"])

    new.averages.restart()
    assert not new.averages.load(stored, fill)
    loaded, added = new.averages.by_weight()[new.model.weight]
    assert torch.equal(loaded, old.averages.by_weight()[old.model.weight][0])
    assert torch.equal(added, new.model.weight)


def test_what_a_graph_has_captured_stays_in_use():
    from torchtitan.components.optim import AdamW, OptimizersContainer

    from torchtitan_monarch.adapters.titan.optim import OptimizerGraph

    model = torch.nn.Linear(3, 2, bias=False)
    config = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", moment_dtype="bfloat16")])
    optimizers = config.build(model_parts=[model], enable_cuda_graph=True)
    (optimizer,) = optimizers
    weight = model.weight
    moments = {name: torch.zeros(2, 3, dtype=torch.bfloat16) for name in ("exp_avg", "exp_avg_sq")}
    optimizer.state[weight] = {"step": torch.zeros(()), **moments}
    rate = optimizer.param_groups[0]["lr"]
    gradient = weight.grad = torch.zeros_like(weight)
    graph = OptimizerGraph(SimpleNamespace(optimizers=optimizers, parameters=[weight]))
    for _ in range(3):  # The warm-up.
        graph.prepare_step()

    optimizers.load_state_dict(optimizers.state_dict() | {"state.weight.exp_avg": torch.full((2, 3), 3.0)})
    optimizer.param_groups[0]["lr"] = 0.25
    weight.grad = torch.ones_like(weight)
    graph.prepare_step()
    assert optimizer.state[weight]["exp_avg"] is moments["exp_avg"] and (moments["exp_avg"] == 3).all()
    assert optimizer.param_groups[0]["lr"] is rate and rate == 0.25
    assert weight.grad is gradient and (gradient == 1).all()
