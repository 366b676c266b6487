"""These are the built-in recipe and models of `recipes/builtin.py`, in TorchTitan 0.3's classes."""

from dataclasses import replace

from torch import nn
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.metrics import MetricsProcessor
from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw
from torchtitan.components.validate import Validator
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.models import llama3, qwen3
from torchtitan.models.common import ComplexRoPE, Embedding, Linear, RMSNorm, config_utils
from torchtitan.models.common.decoder import TransformerBlock
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock
from torchtitan.protocols.model_spec import ModelSpec
from torchtitan.trainer import Trainer

from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.recipes.models import FLAVORS, HEAD_DIM, SEQ_LEN, VOCAB_SIZE, ModelSize, normal
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer

MAX_SEQ_LEN = 8192


def build_recipe() -> Trainer.Config:
    return Trainer.Config(
        model_spec=build_model("small"),
        tokenizer=ByteTokenizer.Config(),
        hf_assets_path=".",
        dataloader=LocalTextLoader.Config(),
        loss=CrossEntropyLoss.Config(global_vocab_size=VOCAB_SIZE),
        optimizer=default_adamw(lr=3e-3),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=10, decay_ratio=0.5, min_lr_factor=0.1),
        training=TrainingConfig(steps=300, local_batch_size=6, seq_len=SEQ_LEN),
        activation_checkpoint=None,
        checkpoint=CheckpointManager.Config(
            interval=100, keep_latest_k=2, last_save_model_only=False, initial_load_model_only=False
        ),
        validator=Validator.Config(freq=100, steps=8, dataloader=LocalTextLoader.Config()),
        metrics=MetricsProcessor.Config(log_freq=5),
        debug=DebugConfig(seed=0, enable_structured_logging=False),
    )


def _norm(size: ModelSize) -> RMSNorm.Config:
    return RMSNorm.Config(normalized_shape=size.dim, param_init={"weight": nn.init.ones_})


def _block(size: ModelSize) -> TransformerBlock.Config:
    inward = normal(size.dim**-0.5)
    outward = normal(0.02)
    attention = config_utils.make_gqa_config(
        dim=size.dim,
        n_heads=size.dim // HEAD_DIM,
        n_kv_heads=size.dim // HEAD_DIM,
        head_dim=HEAD_DIM,
        rope=ComplexRoPE.Config(dim=HEAD_DIM, max_seq_len=MAX_SEQ_LEN, theta=10_000),
        inner_attention=config_utils.get_attention_config("flex"),
        fuse_qkv=True,
        wqkv_param_init=inward,
        wo_param_init=outward,
    )
    common = {"attention": attention, "attention_norm": _norm(size), "ffn_norm": _norm(size)}
    if not size.num_experts:
        feed_forward = config_utils.make_ffn_config(
            dim=size.dim, hidden_dim=size.hidden_dim, w1_param_init=inward, w2w3_param_init=outward
        )
        return Llama3TransformerBlock.Config(feed_forward=feed_forward, **common)

    routing = {"dim": size.dim, "num_experts": size.num_experts, "top_k": 2}
    experts = config_utils.make_routed_experts_config(
        hidden_dim=size.hidden_dim,
        param_init=dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), inward["weight"]),
        comm_backend="standard",
        **routing,
    )
    router = config_utils.make_router_config(gate_param_init=inward, **routing)
    moe = config_utils.make_moe_config(num_experts=size.num_experts, router=router, routed_experts=experts)
    return Qwen3TransformerBlock.Config(moe=moe, **common)


def build_model(flavor: str) -> ModelSpec:
    size = FLAVORS[flavor]
    family, model_class = (qwen3, Qwen3Model) if size.num_experts else (llama3, Llama3Model)
    # A tied embedding is initialised through the output layer.
    embedding_init = {"weight": skip_param_init} if size.tied else normal(0.1)
    model = model_class.Config(
        vocab_size=VOCAB_SIZE,
        dim=size.dim,
        layers=[_block(size) for _ in range(size.num_layers)],
        norm=_norm(size),
        tok_embeddings=Embedding.Config(
            num_embeddings=VOCAB_SIZE, embedding_dim=size.dim, param_init=embedding_init
        ),
        lm_head=Linear.Config(in_features=size.dim, out_features=VOCAB_SIZE, param_init=normal(0.02)),
        enable_weight_tying=size.tied,
    )
    return replace(family.model_registry("debugmodel"), flavor=flavor, model=model)
