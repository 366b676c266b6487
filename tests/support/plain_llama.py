"""A Llama of TorchTitan 0.4 that is a plain module when it has one rank on the CPU."""

from dataclasses import dataclass

import torch
from torchtitan.models.llama3.model import Llama3Model


class PlainLlama(Llama3Model):
    @dataclass(kw_only=True, slots=True)
    class Config(Llama3Model.Config):
        pass

    def _apply_fsdp(self, *, parallelism_context, **settings):
        if parallelism_context.world_size > 1 or torch.cuda.is_available():
            super()._apply_fsdp(parallelism_context=parallelism_context, **settings)
