"""What `export` needs to know of a Trainer's model."""

import copy
from pathlib import Path

from transformers import PreTrainedModel, Trainer

from torchtitan_monarch.adapters.huggingface import shims
from torchtitan_monarch.ft.checkpoint.known_model import KnownModel
from torchtitan_monarch.store.descriptions import Naming


class TrainerModel(KnownModel):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def describe(self, folder: Path) -> Naming:
        trainer = self._trainer
        model = trainer.accelerator.unwrap_model(
            trainer.model, keep_fp32_wrapper=True, keep_torch_compile=False
        )
        if not isinstance(model, PreTrainedModel) or shims.has_adapters(model):
            return Naming(
                refusal="its model has adapters, or is not one of transformers. Have the script call "
                "trainer.save_model() after train(), and run the same command again"
            )
        config = copy.deepcopy(model.config)
        # FSDP gives the model a class of its own, which is named after the model's.
        config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], model.dtype
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        if (
            tokenizer := trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        ) is not None:
            tokenizer.save_pretrained(folder)
        return Naming()
