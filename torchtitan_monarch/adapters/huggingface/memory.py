"""What a Trainer and its callbacks remember. It is committed with the slot, so a replacement has it."""

import json
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from torchtitan_monarch.adapters.huggingface import shims

# The rest follows from the step, but for `log_history`, which would make every sync longer than the last.
_STATE_FIELDS = ("best_metric", "best_global_step", "num_input_tokens_seen", "total_flos")


class TrainerProgress:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loss_sum: torch.Tensor | float = 0.0
        self._num_steps = 0

    def add_loss(self, loss: torch.Tensor | float) -> None:
        """The sum stays on the device, so a step does not wait for it. As in the Trainer, NaN is left out."""
        self._loss_sum = self._loss_sum + torch.as_tensor(loss).double().nan_to_num(0.0, 0.0, 0.0)
        self._num_steps += 1

    @property
    def mean_loss(self) -> float:
        """Of the steps that this slot has trained."""
        return float(self._loss_sum) / max(self._num_steps, 1)

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        values = {
            "own": {"_loss_sum": self._loss_sum, "_num_steps": self._num_steps},
            "state": {name: getattr(trainer.state, name) for name in _STATE_FIELDS},
            "trainer": shims.counters_of(trainer),
            "callbacks": {key: each.state()["attributes"] for key, each in self._callbacks().items()},
        }
        # The Trainer stores these as JSON too. A metric may be one of NumPy's or torch's numbers.
        return {"trainer": json.dumps(values, default=float)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, values = self._trainer, json.loads(state["trainer"])
        targets = [(self, values["own"]), (trainer.state, values["state"]), (trainer, values["trainer"])]
        targets += [(each, values["callbacks"].get(key, {})) for key, each in self._callbacks().items()]
        for target, attributes in targets:
            for name, value in attributes.items():
                setattr(target, name, value)

    def _callbacks(self) -> dict[str, Any]:
        callbacks = [
            each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)
        ]
        return {f"{number} {type(each).__name__}": each for number, each in enumerate(callbacks)}
