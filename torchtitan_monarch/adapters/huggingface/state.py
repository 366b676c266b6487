"""What a job keeps of a Trainer besides its tensors: its progress, and a description of its model."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer
from transformers.trainer_callback import ExportableState

from torchtitan_monarch.adapters.huggingface.patches import trainer as patches
from torchtitan_monarch.ft.checkpoint.interfaces import KnownModel
from torchtitan_monarch.store.descriptions import Naming

# The rest follows from the step, but for `log_history`, which would make every sync longer than the last.
_STATE_FIELDS = ("best_metric", "best_global_step", "num_input_tokens_seen", "total_flos")

ProgressValues = dict[str, dict[str, Any]]
"""For each owner, its attributes by name. A callback chooses the types of its own."""


class TrainerProgress:
    """Saves and loads what a Trainer and its callbacks remember, such as the best metric so far.

    Each commit keeps these values for the slot, so a replacement has them too. Stored runs have the keys
    of `state_dict`.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loss_sum: torch.Tensor | float = 0.0
        self._num_steps = 0

    def add_loss(self, loss: torch.Tensor | float) -> None:
        """Count a step's loss. The sum stays on the device, and as in the Trainer it leaves out NaN."""
        self._loss_sum = self._loss_sum + torch.as_tensor(loss).double().nan_to_num(0.0, 0.0, 0.0)
        self._num_steps += 1

    @property
    def mean_loss(self) -> float:
        """The mean over the steps that this slot has trained."""
        return float(self._loss_sum) / max(self._num_steps, 1)

    def values(self) -> ProgressValues:
        """Return the present values, with no wait for the device."""
        trainer = self._trainer
        return {
            "own": {"_loss_sum": self._loss_sum, "_num_steps": self._num_steps},
            "state": {name: getattr(trainer.state, name) for name in _STATE_FIELDS},
            "trainer": patches.counters_of(trainer),
            "callbacks": {key: each.state()["attributes"] for key, each in self._callbacks().items()},
        }

    def state_dict(self) -> dict[str, str]:
        # The Trainer stores these as JSON too. A metric may be one of NumPy's or torch's numbers.
        return {"trainer": json.dumps(self.values(), default=float)}

    def load_state_dict(self, state: dict[str, str]) -> None:
        self.restore(json.loads(state["trainer"]))

    def restore(self, values: ProgressValues) -> None:
        trainer = self._trainer
        targets = [(self, values["own"]), (trainer.state, values["state"]), (trainer, values["trainer"])]
        targets += [(each, values["callbacks"].get(key, {})) for key, each in self._callbacks().items()]
        for target, attributes in targets:
            for name, value in attributes.items():
                setattr(target, name, value)

    def _callbacks(self) -> dict[str, ExportableState]:
        callbacks = [
            each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)
        ]
        return {f"{number} {type(each).__name__}": each for number, each in enumerate(callbacks)}


class TrainerModel(KnownModel):
    """Writes the config and the tokenizer that `export` needs to make a model of a checkpoint."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def describe(self, folder: Path) -> Naming:
        trainer = self._trainer
        model = trainer.accelerator.unwrap_model(
            trainer.model, keep_fp32_wrapper=True, keep_torch_compile=False
        )
        if not isinstance(model, PreTrainedModel) or patches.has_adapters(model):
            return Naming(
                refusal="its model has adapters, or is not one of transformers. Have the script call "
                "trainer.save_model() after train(), and run the same command again"
            )
        config = copy.deepcopy(model.config)
        # FSDP gives the model a class of its own, which is named after the model's.
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.dtype = model.dtype
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        return Naming()
