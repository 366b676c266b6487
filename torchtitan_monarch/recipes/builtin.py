"""The built-in models and recipe in TorchTitan 0.4's terms."""

from typing import Any

from torch import nn
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import ParallelismConfig, TrainingConfig
from torchtitan.models.common import ComplexRoPE, Embedding, Linear, RMSNorm, config_utils
from torchtitan.models.common import decoder_sharding as sharding
from torchtitan.models.common.activation import Sigmoid
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock

from torchtitan_monarch.adapters.titan.switches import SwitchedCheckpointer, SwitchedValidator
from torchtitan_monarch.recipes.shapes import FLAVORS, HEAD_DIM, SEQ_LEN, VOCAB_SIZE, Shape, normal

Checkpointer, OptionalValidator = SwitchedCheckpointer, SwitchedValidator


def settings(*, lr: float, schedule: Any, steps: int, num_rows: int, checkpoint: Any) -> dict[str, Any]:
    optimizer = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=lr)])
    return {
        "model": build_model("small"),
        "optim": Optim.Config(optimizer=optimizer, lr_scheduler=schedule),
        "training": TrainingConfig(
            steps=steps, num_tokens_per_microbatch_per_dp_rank=num_rows * SEQ_LEN, max_context_length=SEQ_LEN
        ),
        "activation_remat": None,
        "checkpointer": checkpoint,
    }


def _norm(shape: Shape, sharding_config: Any) -> RMSNorm.Config:
    return RMSNorm.Config(
        normalized_shape=shape.dim, param_init={"weight": nn.init.ones_}, sharding_config=sharding_config
    )


def _block(shape: Shape, parallelism: ParallelismConfig, seq_len: int) -> Any:
    enable_sp = parallelism.enable_sequence_parallel
    inward = normal(shape.dim**-0.5)
    outward = normal(0.02)
    attention = config_utils.make_gqa_config(
        dim=shape.dim,
        n_heads=shape.dim // HEAD_DIM,
        n_kv_heads=shape.dim // HEAD_DIM,
        head_dim=HEAD_DIM,
        rope=ComplexRoPE.Config(dim=HEAD_DIM, max_context_length=seq_len, theta=10_000),
        inner_attention=config_utils.get_attention_config("flex"),
        wqkv_param_init=inward,
        wo_param_init=outward,
        enable_sp=enable_sp,
    )
    norm = sharding.norm_sharding_config(enable_sp=enable_sp)
    common = {"attention": attention, "attention_norm": _norm(shape, norm), "ffn_norm": _norm(shape, norm)}
    sizes = {"dim": shape.dim, "hidden_dim": shape.hidden_dim}
    if not shape.num_experts:
        dense = config_utils.make_ffn_config(
            w13_param_init=inward, w2_param_init=outward, enable_sp=enable_sp, **sizes
        )
        dense.w13.param_init = config_utils.fused_gate_up_param_init(inward, outward)  # As on TorchTitan 0.3.
        return Llama3TransformerBlock.Config(feed_forward=dense, **common)

    routing = {"num_experts": shape.num_experts, "top_k": 2}
    experts = config_utils.make_routed_experts_config(
        param_init=dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), inward["weight"]),
        enable_ep=parallelism.expert_parallel_degree > 1,
        **sizes,
        **routing,
    )
    router = config_utils.make_router_config(
        dim=shape.dim, gate_param_init=inward, score_func=Sigmoid.Config(), **routing
    )
    moe = config_utils.make_moe_config(
        num_experts=shape.num_experts,
        router=router,
        routed_experts=experts,
        load_balance_coeff=1e-3,
        enable_sp=enable_sp,
    )
    return Qwen3TransformerBlock.Config(feed_forward=moe, **common)


def build_model(flavor: str, *, parallelism: ParallelismConfig | None = None, seq_len: int = SEQ_LEN) -> Any:
    shape, parallelism = FLAVORS[flavor], parallelism or ParallelismConfig()
    enable_sp = parallelism.enable_sequence_parallel
    return (Qwen3Model if shape.num_experts else Llama3Model).Config(
        max_context_length=seq_len,
        vocab_size=VOCAB_SIZE,
        dim=shape.dim,
        layers=[_block(shape, parallelism, seq_len) for _ in range(shape.num_layers)],
        norm=_norm(shape, sharding.pre_lm_head_norm_sharding_config(enable_sp=enable_sp)),
        tok_embeddings=Embedding.Config(
            num_embeddings=VOCAB_SIZE,
            embedding_dim=shape.dim,
            # A tied embedding is initialised through the output layer.
            param_init={"weight": skip_param_init} if shape.tied else normal(0.1),
            sharding_config=sharding.token_embedding_sharding_config(enable_sp=enable_sp),
        ),
        lm_head=Linear.Config(
            in_features=shape.dim,
            out_features=VOCAB_SIZE,
            param_init=normal(0.02),
            sharding_config=sharding.lm_head_sharding_config(),
        ),
        enable_weight_tying=shape.tied,
        local_compile_regions=[],
    )
