"""TorchTitan's debug recipe, on which the benchmarks' configs build."""

import torch
from torch.nn.attention.flex_attention import flex_attention

from torchtitan_monarch.adapters.titan.upstream import Trainer


def recipe() -> Trainer.Config:
    """Flex attention takes its default kernels, since tuning them takes a minute for each shape of batch."""
    from torchtitan.models.common.attention import FlexInnerAttention
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    options = FlexInnerAttention.inductor_configs | {
        "max_autotune": False,
        "coordinate_descent_tuning": False,
    }
    FlexInnerAttention._compiled_flex_attn = torch.compile(flex_attention, fullgraph=True, options=options)
    return llama3_debugmodel()
