"""TorchTitan's debug recipe, on which the benchmarks' configs build."""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from torchtitan_monarch.adapters.titan.patches import cpu
from torchtitan_monarch.adapters.titan.upstream import Trainer


def recipe() -> Trainer.Config:
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    if not cpu.is_selected():
        _compile_attention_quickly()
    return llama3_debugmodel()


def _compile_attention_quickly() -> None:
    """Leave out flex attention's tuning and its mask's fused sort. Each takes a minute for each shape."""
    from torchtitan.models.common.attention import attention

    flex = attention.FlexInnerAttention
    untuned = flex.inductor_configs | {"max_autotune": False, "coordinate_descent_tuning": False}
    flex._compiled_flex_attn = torch.compile(flex_attention, fullgraph=True, options=untuned)
    attention._compiled_create_block_mask = torch.compile(
        create_block_mask, options={"triton.persistent_reductions": False}
    )
