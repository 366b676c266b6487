"""Llama 3 at sizes that train on a CPU core, with a vocabulary for `ByteTokenizer`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn
from torchtitan.models import llama3
from torchtitan.models.common import ComplexRoPE, Embedding, Linear, RMSNorm
from torchtitan.models.common.config_utils import get_attention_config, make_ffn_config, make_gqa_config
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock
from torchtitan.protocols.model_spec import ModelSpec

# The tokenizer's 258, rounded up so that tensor parallelism divides it.
VOCAB_SIZE = 272
# The least that flex attention's GPU kernels accept.
HEAD_DIM = 16
MAX_SEQ_LEN = 8192


@dataclass(frozen=True)
class Shape:
    dim: int
    hidden_dim: int
    num_layers: int
    tied: bool = False


FLAVORS = {
    "small": Shape(dim=128, hidden_dim=384, num_layers=4),
    "tiny": Shape(dim=64, hidden_dim=96, num_layers=2),
    "tiny_tied": Shape(dim=64, hidden_dim=96, num_layers=2, tied=True),
}


def _normal(std: float) -> dict[str, Any]:
    return {"weight": partial(nn.init.normal_, std=std)}


def _norm(shape: Shape) -> RMSNorm.Config:
    return RMSNorm.Config(normalized_shape=shape.dim, param_init={"weight": nn.init.ones_})


def _block(shape: Shape) -> Llama3TransformerBlock.Config:
    inward = _normal(shape.dim**-0.5)
    outward = _normal(0.02)
    attention = make_gqa_config(
        dim=shape.dim,
        n_heads=shape.dim // HEAD_DIM,
        rope=ComplexRoPE.Config(dim=HEAD_DIM, max_seq_len=MAX_SEQ_LEN, theta=10_000),
        inner_attention=get_attention_config("flex"),
        fuse_qkv=True,
        wqkv_param_init=inward,
        wo_param_init=outward,
    )
    feed_forward = make_ffn_config(
        dim=shape.dim, hidden_dim=shape.hidden_dim, w1_param_init=inward, w2w3_param_init=outward
    )
    return Llama3TransformerBlock.Config(
        attention=attention, feed_forward=feed_forward, attention_norm=_norm(shape), ffn_norm=_norm(shape)
    )


def model_registry(flavor: str) -> ModelSpec:
    """One of `FLAVORS`, parallelized and exported as any other Llama 3."""
    shape = FLAVORS[flavor]
    # A tied embedding is initialised through the output layer.
    embedding_init = {"weight": skip_param_init} if shape.tied else _normal(0.1)
    model = Llama3Model.Config(
        vocab_size=VOCAB_SIZE,
        dim=shape.dim,
        layers=[_block(shape) for _ in range(shape.num_layers)],
        norm=_norm(shape),
        tok_embeddings=Embedding.Config(
            num_embeddings=VOCAB_SIZE, embedding_dim=shape.dim, param_init=embedding_init
        ),
        lm_head=Linear.Config(in_features=shape.dim, out_features=VOCAB_SIZE, param_init=_normal(0.02)),
        enable_weight_tying=shape.tied,
    )
    return replace(llama3.model_registry("debugmodel"), flavor=flavor, model=model)
