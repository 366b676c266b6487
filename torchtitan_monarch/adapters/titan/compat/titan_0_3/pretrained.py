"""TorchTitan 0.3 keeps a model in a `ModelSpec`, and fits it to the length and the sharding by itself."""

from dataclasses import replace

from torch import nn
from torchtitan.config import Configurable
from torchtitan.models import llama3, qwen3
from torchtitan.models.common import Embedding, Linear, config_utils
from torchtitan.models.common.decoder import TransformerBlock
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.models.common.rope import RoPE
from torchtitan.trainer import Trainer

from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.pretrained import models
from torchtitan_monarch.adapters.titan.pretrained.models import FAMILIES, RANDOM_INIT
from torchtitan_monarch.hf_models.architecture import Architecture
from torchtitan_monarch.hf_models.files import PretrainedSource

_PACKAGES = {"llama": llama3, "qwen3": qwen3}


def replace_model(recipe: Trainer.Config, source: PretrainedSource) -> None:
    architecture = source.architecture
    width = architecture.hidden_size
    vocab_size = architecture.vocab_size
    is_tied = architecture.tie_word_embeddings
    inner_attention = models.inner_attention_like(as_0_4(recipe).model)
    model = FAMILIES[architecture.model_type].model.Config(
        _source=source,
        dim=width,
        vocab_size=vocab_size,
        enable_weight_tying=is_tied,
        tok_embeddings=Embedding.Config(
            num_embeddings=vocab_size,
            embedding_dim=width,
            param_init={"weight": skip_param_init} if is_tied else RANDOM_INIT,
        ),
        layers=[_block(architecture, inner_attention) for _ in range(architecture.num_hidden_layers)],
        norm=models.norm_config(architecture, width),
        lm_head=Linear.Config(in_features=width, out_features=vocab_size, param_init=RANDOM_INIT),
    )
    spec = _PACKAGES[architecture.model_type].model_registry("debugmodel")
    recipe.model_spec = replace(spec, flavor=source.name, model=model)


def _block(architecture: Architecture, inner_attention: Configurable.Config) -> TransformerBlock.Config:
    width = architecture.hidden_size
    rope = models.rope_config(architecture, max_seq_len=architecture.max_position_embeddings)
    return FAMILIES[architecture.model_type].block.Config(
        attention=models.attention_config(architecture, rope, inner_attention, fuse_qkv=True),
        feed_forward=config_utils.make_ffn_config(
            dim=width,
            hidden_dim=architecture.intermediate_size,
            w1_param_init=RANDOM_INIT,
            w2w3_param_init=RANDOM_INIT,
        ),
        attention_norm=models.norm_config(architecture, width),
        ffn_norm=models.norm_config(architecture, width),
    )


def rope_length(rope: RoPE.Config) -> int:
    return rope.max_seq_len


def model_parts_of(trainer: Trainer) -> list[nn.Module]:
    return trainer.model_parts
