"""Tiny models with experts, which are put together from the parts of TorchTitan 0.4's own."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from parity_recipe import SEQ_LEN, common
from torch import nn
from torchtitan.components.optim import AdamW, DistMuon
from torchtitan.distributed.flex_shard import BucketConfig, ComputeLayout, Owned
from torchtitan.models.common import ComplexRoPE, Sigmoid
from torchtitan.models.common.moe import moe
from torchtitan.models.deepseek_v3 import flavors as deepseek_flavors
from torchtitan.models.kimi_k2_7 import KimiK25Model
from torchtitan.models.kimi_k2_7.qk_clip import QKClipFlexInnerAttention, register_qk_clip_hook
from torchtitan.models.kimi_k3 import flavors as kimi_k3_flavors

from torchtitan_monarch.recipes import models

torch.Tensor.bfloat16 = lambda tensor: tensor  # The experts' rounding would hide a small error.

DIM = 64
NUM_EXPERTS = 4
MTP_DEPTH = 2
QUERY_STD = 1.5


def _layers(build=deepseek_flavors._build_dsv3_layers, **changes):
    return build(
        n_layers=1,
        n_dense_layers=0,
        dim=DIM,
        n_heads=4,
        q_lora_rank=0,
        kv_lora_rank=16,
        qk_nope_head_dim=8,
        qk_rope_head_dim=8,
        v_head_dim=8,
        mscale=1.0,
        dense_hidden_dim=32,
        moe_hidden_dim=32,
        num_experts=NUM_EXPERTS,
        num_shared_experts=1,
        router_top_k=2,
        router_score_func=Sigmoid.Config(),
        attn_backend="flex",
        rope=ComplexRoPE.Config(dim=8, max_context_length=SEQ_LEN, theta=10_000),
        enable_sp=True,
        enable_ep=False,
        **changes,
    )


def _model(model_class, **fields):
    shared = ("max_context_length", "vocab_size", "dim", "norm", "tok_embeddings", "lm_head")
    tiny = models.model_registry("tiny", seq_len=SEQ_LEN)
    return model_class.Config(**{name: getattr(tiny, name) for name in shared}, **fields)


def deepseek():
    """Two depths of MTP, a balance loss for each microbatch, and a bias that follows the experts' loads."""
    config = common(num_mtp_layers=MTP_DEPTH, unlabelled_batches=(1,))
    layers = _layers(aux_loss_coeff=0.1)
    layers[0].feed_forward.load_balance_coeff = 0.01
    mtp = deepseek_flavors._build_mtp_layers(layers[0], dim=DIM, num_mtp_layers=MTP_DEPTH, enable_sp=True)
    config.model = _model(deepseek_flavors.DeepSeekV3Model, layers=layers, mtp_layers=mtp)
    config.loss = deepseek_flavors.MTPLoss.Config(global_vocab_size=models.VOCAB_SIZE)
    return config


class ClippedAndQuantileBalanced(KimiK25Model):
    """Has the optimizer's hooks of both Kimi K2 and Kimi K3."""

    @dataclass(kw_only=True, slots=True)
    class Config(KimiK25Model.Config):
        pass

    @classmethod
    def _register_optimizer_hooks(cls, *arguments):
        moe.register_moe_quantile_balancing_hook(*arguments)
        register_qk_clip_hook(*arguments)


def kimi():
    """Muon, quantile balancing, and attention whose logits begin far above QK-clip's threshold."""
    config = common(unlabelled_batches=(1,))
    (layer,) = _layers(attention_config_factory=lambda backend: QKClipFlexInnerAttention.Config())
    layer.attention.wq.param_init = {"weight": partial(nn.init.normal_, std=QUERY_STD)}
    layer.attention.inner_attention.wkv_b.param_init = {"weight": partial(nn.init.normal_, std=QUERY_STD)}
    sizes = {"dim": DIM, "latent_dim": 32, "expert_hidden_dim": 32, "num_experts": NUM_EXPERTS, "top_k": 2}
    layer.feed_forward = kimi_k3_flavors._latent_moe_config(
        **sizes, num_shared_experts=1, enable_sp=True, enable_ep=False
    )
    config.model = _model(ClippedAndQuantileBalanced, layers=[layer])

    names = [f"layers.0.{name}.weight" for name in ("attention.wq", "attention.wo", "feed_forward.routed_up")]
    layout = ComputeLayout(shardings_by_mesh_axis={"dp_shard": Owned()}, compute_dtype=torch.bfloat16)
    muon = DistMuon.Config(
        pattern="|".join(names),
        compute_sharding_by_fqn=dict.fromkeys(names, layout),
        bucket_configs=(BucketConfig(name="all", patterns=tuple(names)),),
        lr=0.01,
    )
    config.optim.optimizer.optimizers = [muon, AdamW.Config(pattern=".*", lr=3e-3, foreach=True, fused=False)]
    return config


def qwen():
    """Two passes a step, and a balance loss on the counts of the whole batch so far."""
    config = common()
    config.model = models.model_registry("tiny_moe", seq_len=SEQ_LEN)
    for layer in config.model.layers:
        loss = moe.BatchWiseLoadBalanceLoss.Config(coeff=0.1, num_experts=NUM_EXPERTS)
        layer.feed_forward.router = replace(layer.feed_forward.router, aux_loss=loss)
        layer.feed_forward.load_balance_coeff = None
    return config
