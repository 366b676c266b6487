"""This module builds the built-in recipe and its models. Import it as `installed.builtin`."""

from torch import nn
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import DebugConfig, ParallelismConfig, TrainingConfig
from torchtitan.models.common import ComplexRoPE, Embedding, Linear, RMSNorm, config_utils
from torchtitan.models.common import decoder_sharding as sharding
from torchtitan.models.common.activation import Sigmoid
from torchtitan.models.common.decoder import Decoder, TransformerBlock
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

from torchtitan_monarch.adapters.titan.switches import SwitchedCheckpointer, SwitchedValidator
from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.recipes.models import FLAVORS, HEAD_DIM, SEQ_LEN, VOCAB_SIZE, ModelSize, normal
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer


def build_recipe() -> Trainer.Config:
    """Return the config of `quickstart`."""
    return Trainer.Config(
        model=build_model("small"),
        tokenizer=ByteTokenizer.Config(),
        # Nothing is read from it, but TorchTitan warns about a path that does not exist.
        hf_assets_path=".",
        dataloader=LocalTextLoader.Config(),
        loss=CrossEntropyLoss.Config(global_vocab_size=VOCAB_SIZE),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=3e-3)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=10, decay_ratio=0.5, min_lr_factor=0.1),
        ),
        training=TrainingConfig(
            steps=300, num_tokens_per_microbatch_per_dp_rank=6 * SEQ_LEN, max_context_length=SEQ_LEN
        ),
        activation_remat=None,
        checkpointer=SwitchedCheckpointer.Config(
            interval=100, keep_latest_k=2, last_save_model_only=False, initial_load_model_only=False
        ),
        validator=SwitchedValidator.Config(freq=100, steps=8, dataloader=LocalTextLoader.Config()),
        metrics=MetricsProcessor.Config(log_freq=5),
        debug=DebugConfig(seed=0, enable_structured_logging=False),
    )


def _norm(size: ModelSize, sharding_config: object) -> RMSNorm.Config:
    return RMSNorm.Config(
        normalized_shape=size.dim, param_init={"weight": nn.init.ones_}, sharding_config=sharding_config
    )


def _block(size: ModelSize, parallelism: ParallelismConfig, seq_len: int) -> TransformerBlock.Config:
    enable_sp = parallelism.enable_sequence_parallel
    inward = normal(size.dim**-0.5)
    outward = normal(0.02)
    attention = config_utils.make_gqa_config(
        dim=size.dim,
        n_heads=size.dim // HEAD_DIM,
        n_kv_heads=size.dim // HEAD_DIM,
        head_dim=HEAD_DIM,
        rope=ComplexRoPE.Config(dim=HEAD_DIM, max_context_length=seq_len, theta=10_000),
        inner_attention=config_utils.get_attention_config("flex"),
        wqkv_param_init=inward,
        wo_param_init=outward,
        enable_sp=enable_sp,
    )
    norm = sharding.norm_sharding_config(enable_sp=enable_sp)
    common = {"attention": attention, "attention_norm": _norm(size, norm), "ffn_norm": _norm(size, norm)}
    sizes = {"dim": size.dim, "hidden_dim": size.hidden_dim}
    if not size.num_experts:
        dense = config_utils.make_ffn_config(
            w13_param_init=inward, w2_param_init=outward, enable_sp=enable_sp, **sizes
        )
        # The gate starts like a weight that reads the residual stream, and the up projection smaller.
        dense.w13.param_init = config_utils.fused_gate_up_param_init(inward, outward)
        return Llama3TransformerBlock.Config(feed_forward=dense, **common)

    routing = {"num_experts": size.num_experts, "top_k": 2}
    experts = config_utils.make_routed_experts_config(
        param_init=dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), inward["weight"]),
        enable_ep=parallelism.expert_parallel_degree > 1,
        **sizes,
        **routing,
    )
    router = config_utils.make_router_config(
        dim=size.dim, gate_param_init=inward, score_func=Sigmoid.Config(), **routing
    )
    moe = config_utils.make_moe_config(
        num_experts=size.num_experts,
        router=router,
        routed_experts=experts,
        load_balance_coeff=1e-3,
        enable_sp=enable_sp,
    )
    return Qwen3TransformerBlock.Config(feed_forward=moe, **common)


def build_model(
    flavor: str, *, parallelism: ParallelismConfig | None = None, seq_len: int = SEQ_LEN
) -> Decoder.Config:
    """Return the config of one of `FLAVORS`."""
    size = FLAVORS[flavor]
    parallelism = parallelism or ParallelismConfig()
    enable_sp = parallelism.enable_sequence_parallel
    model_class = Qwen3Model if size.num_experts else Llama3Model
    return model_class.Config(
        max_context_length=seq_len,
        vocab_size=VOCAB_SIZE,
        dim=size.dim,
        layers=[_block(size, parallelism, seq_len) for _ in range(size.num_layers)],
        norm=_norm(size, sharding.pre_lm_head_norm_sharding_config(enable_sp=enable_sp)),
        tok_embeddings=Embedding.Config(
            num_embeddings=VOCAB_SIZE,
            embedding_dim=size.dim,
            # A tied embedding is initialised through the output layer.
            param_init={"weight": skip_param_init} if size.tied else normal(0.1),
            sharding_config=sharding.token_embedding_sharding_config(enable_sp=enable_sp),
        ),
        lm_head=Linear.Config(
            in_features=size.dim,
            out_features=VOCAB_SIZE,
            param_init=normal(0.02),
            sharding_config=sharding.lm_head_sharding_config(),
        ),
        enable_weight_tying=size.tied,
        local_compile_regions=[],
    )
