"""A script for `launch` that freezes and unfreezes layers in mid-run, in each way that scripts do."""

import argparse
import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchtitan_monarch import loop
from torchtitan_monarch.adapters.pytorch import launched
from torchtitan_monarch.observe.events import read_events

BATCH_SIZE, WIDTH = 4, 6
# The step at which each layer changes. `base` stays frozen, and `head` is always trained.
STEPS = {"held": 6, "added": 7, "retired": 9, "added_later": 10, "appended": 11, "last": 19}


class Training:
    def __init__(self, shard=lambda model: None):
        torch.manual_seed(3)
        self.layers = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in ("base", *STEPS, "head")})
        self.model = nn.Sequential()
        for name, layer in self.layers.items():
            self.model.add_module(name, layer.requires_grad_(name in ("retired", "head")))
            self.model.add_module(f"after_{name}", nn.Tanh())
        shard(self.model)
        held = [weight for name in ("held", "retired", "last", "head") for weight in self.weights(name)]
        self.optimizer = torch.optim.AdamW(held, lr=0.02, eps=1e-4, weight_decay=0.1)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.97**step)
        self._done = set()

    def weights(self, name):
        return list(self.layers[name].parameters())

    def change(self, step):
        """Some changes wait for one step, which a replacement never sees. Others it makes a second time."""
        for name in ("held", "last"):
            if step == STEPS[name]:
                self.layers[name].requires_grad_(True)
        if step == STEPS["retired"]:
            self.layers["retired"].requires_grad_(False)
        if step == STEPS["added"]:
            self._add_group("added", 0.01)
        if self._is_due("added_later", step):
            self._add_group("added_later", 0.03)
        if self._is_due("appended", step):
            self.layers["appended"].requires_grad_(True)
            self.optimizer.param_groups[0]["params"].extend(self.weights("appended"))

    def _is_due(self, name, step):
        if step < STEPS[name] or name in self._done:
            return False
        self._done.add(name)
        return True

    def _add_group(self, name, rate):
        self.layers[name].requires_grad_(True)
        curve = self.scheduler.lr_lambdas[0]
        rate_now = rate * curve(self.scheduler.last_epoch)
        self.optimizer.add_param_group({"params": self.weights(name), "lr": rate_now, "betas": (0.8, 0.9)})
        self.scheduler.base_lrs.append(rate)
        self.scheduler.lr_lambdas.append(curve)

    def loss(self, inputs, targets):
        return nn.functional.mse_loss(self.model(inputs), targets)


def make_dataset():
    inputs = torch.randn(1024, WIDTH, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs.flip(1).tanh())


def shard(model):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    fully_shard(model.added)
    fully_shard(model)


def wait_until_all_have_failed():
    """Otherwise a quick replacement could heal from a replica that has yet to meet its own fault."""
    job = launched.current()
    while True:
        events = [event["event"] for event in read_events(job.checkpointing.run_dir)]
        if not 0 < events.count("fault_injected") < job.settings.num_replicas:
            return
        time.sleep(0.1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("steps", type=int)
    parser.add_argument("--only-in-slot", type=int, help="the other replicas make no change themselves")
    parser.add_argument("--lag", type=int, default=0, help="steps by which each slot is later than the last")
    parser.add_argument("--all-fail", action="store_true")
    args = parser.parse_args()
    if args.all_fail:
        wait_until_all_have_failed()

    training = Training(shard) if int(os.environ["WORLD_SIZE"]) > 1 else Training()
    loader = DataLoader(make_dataset(), BATCH_SIZE)
    run = loop.Run(training.model, training.optimizer, loader, steps=args.steps, scheduler=training.scheduler)
    for batch in run:
        slot = launched.current().context.link.member.slot if run.step else None
        if run.step and args.only_in_slot in (None, slot):
            training.change(run.step - slot * args.lag)
        if run.backward(training.loss(*batch)):
            nn.utils.clip_grad_norm_(training.model.parameters(), 0.2)
            training.optimizer.step()
            training.scheduler.step()


if __name__ == "__main__":
    main()
