"""A user's trainer whose own `train` goes wrong outside any step."""

import contextlib
from dataclasses import dataclass

import paced_recipe
from either_release import Trainer

from torchtitan_monarch.adapters.titan.upstream import derive


class Enough(Exception):
    pass


class QuittingTrainer(Trainer):
    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        quits_by: str = ""

    def train(self):
        if self.config.quits_by == "raising":
            raise ZeroDivisionError("the recipe's own bug")
        if self.config.quits_by == "breaking":
            with contextlib.suppress(Enough):
                super().train()

    def train_step(self, data_iterator):
        if self.step == 10:
            raise Enough
        super().train_step(data_iterator)


def tiny():
    return derive(paced_recipe.tiny(), QuittingTrainer.Config)
