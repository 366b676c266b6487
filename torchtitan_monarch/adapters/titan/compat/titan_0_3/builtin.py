"""The built-in models and recipe in TorchTitan 0.3's terms."""

from dataclasses import replace
from typing import Any

from torch import nn
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optimizer import default_adamw
from torchtitan.components.validate import Validator
from torchtitan.config import TrainingConfig
from torchtitan.models import llama3, qwen3
from torchtitan.models.common import ComplexRoPE, Embedding, Linear, RMSNorm, config_utils
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock
from torchtitan.protocols.model_spec import ModelSpec

from torchtitan_monarch.recipes.shapes import FLAVORS, HEAD_DIM, SEQ_LEN, VOCAB_SIZE, Shape, normal

MAX_SEQ_LEN = 8192
Checkpointer, OptionalValidator = CheckpointManager, Validator


def settings(*, lr: float, schedule: Any, steps: int, num_rows: int, checkpoint: Any) -> dict[str, Any]:
    return {
        "model_spec": build_model("small"),
        "optimizer": default_adamw(lr=lr),
        "lr_scheduler": schedule,
        "training": TrainingConfig(steps=steps, local_batch_size=num_rows, seq_len=SEQ_LEN),
        "activation_checkpoint": None,
        "checkpoint": checkpoint,
    }


def _norm(shape: Shape) -> RMSNorm.Config:
    return RMSNorm.Config(normalized_shape=shape.dim, param_init={"weight": nn.init.ones_})


def _block(shape: Shape) -> Any:
    inward = normal(shape.dim**-0.5)
    outward = normal(0.02)
    attention = config_utils.make_gqa_config(
        dim=shape.dim,
        n_heads=shape.dim // HEAD_DIM,
        n_kv_heads=shape.dim // HEAD_DIM,
        head_dim=HEAD_DIM,
        rope=ComplexRoPE.Config(dim=HEAD_DIM, max_seq_len=MAX_SEQ_LEN, theta=10_000),
        inner_attention=config_utils.get_attention_config("flex"),
        fuse_qkv=True,
        wqkv_param_init=inward,
        wo_param_init=outward,
    )
    common = {"attention": attention, "attention_norm": _norm(shape), "ffn_norm": _norm(shape)}
    if not shape.num_experts:
        feed_forward = config_utils.make_ffn_config(
            dim=shape.dim, hidden_dim=shape.hidden_dim, w1_param_init=inward, w2w3_param_init=outward
        )
        return Llama3TransformerBlock.Config(feed_forward=feed_forward, **common)

    routing = {"dim": shape.dim, "num_experts": shape.num_experts, "top_k": 2}
    experts = config_utils.make_routed_experts_config(
        hidden_dim=shape.hidden_dim,
        param_init=dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), inward["weight"]),
        comm_backend="standard",
        **routing,
    )
    router = config_utils.make_router_config(gate_param_init=inward, **routing)
    moe = config_utils.make_moe_config(num_experts=shape.num_experts, router=router, routed_experts=experts)
    return Qwen3TransformerBlock.Config(moe=moe, **common)


def build_model(flavor: str) -> ModelSpec:
    shape = FLAVORS[flavor]
    family, model_class = (qwen3, Qwen3Model) if shape.num_experts else (llama3, Llama3Model)
    # A tied embedding is initialised through the output layer.
    embedding_init = {"weight": skip_param_init} if shape.tied else normal(0.1)
    model = model_class.Config(
        vocab_size=VOCAB_SIZE,
        dim=shape.dim,
        layers=[_block(shape) for _ in range(shape.num_layers)],
        norm=_norm(shape),
        tok_embeddings=Embedding.Config(
            num_embeddings=VOCAB_SIZE, embedding_dim=shape.dim, param_init=embedding_init
        ),
        lm_head=Linear.Config(in_features=shape.dim, out_features=VOCAB_SIZE, param_init=normal(0.02)),
        enable_weight_tying=shape.tied,
    )
    return replace(family.model_registry("debugmodel"), flavor=flavor, model=model)
