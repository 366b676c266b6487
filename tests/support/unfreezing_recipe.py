"""A TorchTitan recipe whose trainer freezes and unfreezes weights in mid-run."""

from dataclasses import dataclass

import paced_recipe

from torchtitan_monarch.adapters.titan.upstream import derive
from torchtitan_monarch.adapters.versions import is_0_4

UNFREEZE_AT, FREEZE_AT = 5, 6
NEVER, HELD, ADDED, RETIRED = "attention_norm", "tok_embeddings", "feed_forward.w2", "attention.wo"


class UnfreezingTrainer(paced_recipe.PacedTrainer):
    @dataclass(kw_only=True, slots=True)
    class Config(paced_recipe.PacedTrainer.Config):
        pass

    def __init__(self, config):
        super().__init__(config)
        self._weights = dict(self.model_parts[0].named_parameters())
        for part in (NEVER, HELD, ADDED):
            self._set_trained(part, False)
        # As if it had been frozen before TorchTitan built the optimizer.
        (group,) = self.optimizers.optimizers[0].param_groups
        kept = [
            pair for pair in zip(group["param_names"], group["params"], strict=True) if ADDED not in pair[0]
        ]
        group["param_names"], group["params"] = map(list, zip(*kept, strict=True))

    def _set_trained(self, part, is_trained):
        found = [
            (name, weight.requires_grad_(is_trained))
            for name, weight in self._weights.items()
            if part in name
        ]
        assert found
        return found

    def should_continue_training(self):
        goes_on = super().should_continue_training()
        step = 1 + (self.engine.num_completed_steps if is_0_4() else self.step)
        if step == UNFREEZE_AT:
            self._set_trained(HELD, True)
            (scheduler,) = self.lr_schedulers
            first = scheduler.optimizer.param_groups[0]
            scheduler.optimizer.add_param_group({**first, "params": self._set_trained(ADDED, True)})
            scheduler.base_lrs.append(scheduler.base_lrs[0])
            scheduler.lr_lambdas.append(scheduler.lr_lambdas[0])
        if step == FREEZE_AT:
            self._set_trained(RETIRED, False)
        return goes_on


def recipe():
    return derive(paced_recipe.sharded(), UnfreezingTrainer.Config)
