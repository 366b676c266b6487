"""What a replica notices of a script's changes, and what another replica makes of them. No job runs here."""

import msgspec
import pytest
import torch
from torch.optim import lr_scheduler

from torchtitan_monarch.adapters.pytorch.optimizers import SeekableSchedule
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.state.trainable import TrainingChanges

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")

SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 80),
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1, total_iters=50),
}


class Script:
    def __init__(self, method="diloco", new_scheduler=SCHEDULERS["lambda"]):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(
            torch.nn.Linear(64, 64).requires_grad_(False), torch.nn.Linear(64, 1)
        )
        self.optimizer = torch.optim.AdamW(self.model[1].parameters(), lr=0.1)
        self.scheduler = new_scheduler(self.optimizer)
        self.rates = SeekableSchedule([self.optimizer], [self.scheduler])
        self.take_step()
        settings = FaultToleranceConfig(semi_sync_method=method)
        self.state = SharedState(
            [self.model], [self.optimizer], torch.device("cpu"), settings, schedulers=[self.scheduler]
        )

    def take_step(self):
        self.model(torch.ones(64)).sum().backward()
        self.optimizer.step()
        self.model.zero_grad()

    def unfreeze(self, curve=None):
        self.optimizer.add_param_group(
            {"params": self.model[0].requires_grad_(True).parameters(), "lr": 0.02}
        )
        if not isinstance(self.scheduler, lr_scheduler.StepLR | lr_scheduler.LinearLR):
            self.scheduler.base_lrs.append(0.02)
        if isinstance(self.scheduler, lr_scheduler.LambdaLR):
            self.scheduler.lr_lambdas.append(curve or self.scheduler.lr_lambdas[0])

    def sent_changes(self):
        self.state.notice_changes()
        return msgspec.json.decode(msgspec.json.encode(self.state.trainable.changes), type=TrainingChanges)

    def rates_now(self):
        return [group["lr"] for group in self.optimizer.param_groups]


def num_summed(state):
    return sum(weight.numel() for bucket in state.method.buckets for weight in bucket)


def num_anchored(state):
    return sum(piece.count for fragment in state.anchored for piece, _, _ in fragment.views())


@pytest.mark.parametrize("method", ["diloco", "local_sgd", "none"])
def test_a_weight_costs_nothing_until_it_is_unfrozen(method):
    script = Script(method)
    script.take_step()
    is_exact = method == "none"
    assert not script.sent_changes() and len(script.optimizer.state) == 2
    assert num_summed(script.state) == 65 if is_exact else num_anchored(script.state) == 65

    script.unfreeze()
    script.take_step()
    assert num_anchored(script.state) == (0 if is_exact else 65 + 64 * 65)
    assert script.state.trainable.relative_size() == 65


def test_work_on_an_unfrozen_weight_is_dropped_with_the_rest_of_a_round():
    script = Script()
    before = script.model[0].weight.clone()
    script.unfreeze()
    script.take_step()
    assert not torch.equal(script.model[0].weight, before)
    with script.state.global_weights():
        assert torch.equal(script.model[0].weight, before)
    script.state.restore_committed_weights()
    assert torch.equal(script.model[0].weight, before)


@pytest.mark.parametrize("new_scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_an_added_group_has_plain_trainings_rates_in_the_replica_that_added_it_and_in_another(new_scheduler):
    plain, ours, joiner = (Script(new_scheduler=new_scheduler) for _ in range(3))
    for _ in range(7):
        plain.scheduler.step()
    ours.rates.move_to(7)
    plain.unfreeze(), ours.unfreeze()
    joiner.state.adopt_changes(ours.sent_changes())

    for step in range(8, 70):
        plain.scheduler.step()
        for each in (ours, joiner) if step > 40 else (ours,):
            each.scheduler.step()
            each.rates.move_to(step)
        assert ours.rates_now() == pytest.approx(plain.rates_now(), rel=1e-9)
        if step == 50:  # A script that waits for "this step or a later one" does it all again.
            joiner.unfreeze()
        assert step <= 40 or joiner.rates_now() == ours.rates_now()


def test_what_a_replacement_could_not_repeat_is_refused():
    script = Script()
    script.unfreeze(curve=lambda step: 0.25)
    with pytest.raises(ConfigError, match="lr_lambda of its own"):
        script.take_step()

    script = Script(new_scheduler=SCHEDULERS["step"])
    script.optimizer.add_param_group({"params": torch.nn.Linear(2, 2).parameters()})
    with pytest.raises(ConfigError, match="did not have at the start"):
        script.take_step()
