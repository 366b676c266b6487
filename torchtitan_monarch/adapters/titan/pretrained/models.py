"""This module makes a TorchTitan model's config from a Hugging Face architecture, and the reverse."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from torch import nn
from torchtitan.config import Configurable
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm, config_utils
from torchtitan.models.common import decoder_sharding as sharding
from torchtitan.models.common.decoder import Decoder, TransformerBlock
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.models.common.rope import RoPE
from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock
from torchtitan.trainer import Trainer

from torchtitan_monarch.adapters.titan.compat import replaced_on_0_3
from torchtitan_monarch.adapters.titan.config.queries import class_name_of
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.hf_models.architecture import Architecture, LlamaRope, PlainRope, YarnRope
from torchtitan_monarch.hf_models.files import PretrainedSource

# The warm-up steps run on random weights, before the pretrained ones are loaded.
RANDOM_INIT = {"weight": partial(nn.init.normal_, std=0.02)}

# For each kind of RoPE scaling: TorchTitan's name for it, and its name for each of transformers' fields.
_SCALINGS: dict[type[PlainRope], tuple[str, dict[str, str]]] = {
    PlainRope: ("none", {}),
    LlamaRope: (
        "llama",
        {
            "factor": "scaling_factor",
            "low_freq_factor": "low_freq_factor",
            "high_freq_factor": "high_freq_factor",
            "original_max_position_embeddings": "original_max_position_embeddings",
        },
    ),
    YarnRope: (
        "yarn",
        {
            "factor": "rope_factor",
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
            "original_max_position_embeddings": "original_seq_len",
            "truncate": "truncate",
        },
    ),
}


class PretrainedLlama(Llama3Model):
    """Runs TorchTitan's Llama 3 unchanged, in a job that starts from `base.hf_model`."""

    @dataclass(kw_only=True, slots=True)
    class Config(Llama3Model.Config):
        """The config also says where the weights come from."""

        _source: PretrainedSource


class PretrainedQwen3(Qwen3Model):
    """Runs TorchTitan's Qwen3 unchanged, in a job that starts from `base.hf_model`."""

    @dataclass(kw_only=True, slots=True)
    class Config(Qwen3Model.Config):
        """The config also says where the weights come from."""

        _source: PretrainedSource


class ModelFamily(NamedTuple):
    """Names TorchTitan's classes for one `model_type` of transformers."""

    model: type[Decoder]
    block: type[TransformerBlock]
    rope: type[RoPE]
    """The kind that TorchTitan's own Hugging Face export expects of this model."""


FAMILIES = {
    "llama": ModelFamily(PretrainedLlama, Llama3TransformerBlock, ComplexRoPE),
    "qwen3": ModelFamily(PretrainedQwen3, Qwen3TransformerBlock, CosSinRoPE),
}


def source_of(model: Decoder.Config) -> PretrainedSource | None:
    """Return where the model's weights come from, or None if the job has no `base.hf_model`."""
    return getattr(model, "_source", None)


def with_source(model: Decoder.Config, source: PretrainedSource) -> Decoder.Config:
    return replace(model, _source=source)


def is_llama_or_qwen3(model: Decoder.Config) -> bool:
    """Whether the model is exactly one of these two. A user's subclass may compute anything."""
    return source_of(model) is not None or type(model) in (Llama3Model.Config, Qwen3Model.Config)


def is_interleaved(model: Decoder.Config) -> bool:
    """Whether RoPE turns neighbouring features, and not the two halves of a head."""
    return isinstance(model.layers[0].attention.rope, ComplexRoPE.Config)


def head_dim_of(layer: TransformerBlock.Config) -> int:
    attention = layer.attention
    return attention.head_dim or attention.dim // attention.n_heads


def _is_full(inner_attention: Configurable.Config | None) -> bool:
    """Whether each token attends to all before it."""
    return inner_attention is not None and getattr(inner_attention, "window_size", (-1, 0)) == (-1, 0)


# From Hugging Face to TorchTitan.


@replaced_on_0_3("pretrained")
def replace_model(recipe: Trainer.Config, source: PretrainedSource) -> None:
    """Give the recipe the pretrained model, set up to run as the recipe's own model would have."""
    architecture = source.architecture
    width = architecture.hidden_size
    vocab_size = architecture.vocab_size
    is_tied = architecture.tie_word_embeddings
    enable_sp = recipe.parallelism.enable_sequence_parallel
    length = recipe.training.max_context_length
    inner_attention = inner_attention_like(recipe.model)
    kept = {}
    if is_llama_or_qwen3(recipe.model):
        kept["local_compile_regions"] = recipe.model.local_compile_regions
    recipe.model = FAMILIES[architecture.model_type].model.Config(
        _source=source,
        max_context_length=length,
        dim=width,
        vocab_size=vocab_size,
        enable_weight_tying=is_tied,
        tok_embeddings=Embedding.Config(
            num_embeddings=vocab_size,
            embedding_dim=width,
            param_init={"weight": skip_param_init} if is_tied else RANDOM_INIT,
            sharding_config=sharding.token_embedding_sharding_config(enable_sp=enable_sp),
        ),
        layers=[
            _block(architecture, inner_attention, length, enable_sp)
            for _ in range(architecture.num_hidden_layers)
        ],
        norm=norm_config(
            architecture,
            width,
            sharding_config=sharding.pre_lm_head_norm_sharding_config(enable_sp=enable_sp),
        ),
        lm_head=Linear.Config(
            in_features=width,
            out_features=vocab_size,
            param_init=RANDOM_INIT,
            sharding_config=sharding.lm_head_sharding_config(),
        ),
        **kept,
    )


def _block(
    architecture: Architecture, inner_attention: Configurable.Config, length: int, enable_sp: bool
) -> TransformerBlock.Config:
    width = architecture.hidden_size
    rope = rope_config(architecture, max_context_length=length)
    norm_sharding = sharding.norm_sharding_config(enable_sp=enable_sp)
    return FAMILIES[architecture.model_type].block.Config(
        attention=attention_config(architecture, rope, inner_attention, enable_sp=enable_sp),
        feed_forward=config_utils.make_ffn_config(
            dim=width,
            hidden_dim=architecture.intermediate_size,
            w13_param_init=RANDOM_INIT,
            w2_param_init=RANDOM_INIT,
            enable_sp=enable_sp,
        ),
        attention_norm=norm_config(architecture, width, sharding_config=norm_sharding),
        ffn_norm=norm_config(architecture, width, sharding_config=norm_sharding),
    )


def inner_attention_like(model: Decoder.Config) -> Configurable.Config:
    """Return a recipe's attention kernel if that suits a pretrained model, or else flex attention."""
    kernel = model.layers[0].attention.inner_attention if is_llama_or_qwen3(model) else None
    return kernel if _is_full(kernel) else config_utils.get_attention_config("flex")


def attention_config(
    architecture: Architecture, rope: RoPE.Config, inner_attention: Configurable.Config, **options: object
) -> Configurable.Config:
    has_qk_norm = architecture.model_type == "qwen3"
    return config_utils.make_gqa_config(
        dim=architecture.hidden_size,
        n_heads=architecture.num_attention_heads,
        n_kv_heads=architecture.num_key_value_heads,
        head_dim=architecture.head_dim,
        rope=rope,
        qk_norm=norm_config(architecture, architecture.head_dim) if has_qk_norm else None,
        inner_attention=inner_attention,
        wqkv_param_init=RANDOM_INIT,
        wo_param_init=RANDOM_INIT,
        **options,
    )


def rope_config(architecture: Architecture, **options: object) -> RoPE.Config:
    rope = architecture.rope_parameters
    scaling, names = _SCALINGS[type(rope)]
    fields = {titan_name: getattr(rope, hf_name) for hf_name, titan_name in names.items()}
    return FAMILIES[architecture.model_type].rope.Config(
        dim=architecture.head_dim, theta=rope.rope_theta, scaling=scaling, **options, **fields
    )


def norm_config(architecture: Architecture, width: int, **options: object) -> RMSNorm.Config:
    init = {"weight": nn.init.ones_}
    return RMSNorm.Config(normalized_shape=width, eps=architecture.rms_norm_eps, param_init=init, **options)


# From TorchTitan to Hugging Face.


def architecture_of(model: Decoder.Config) -> Architecture:
    """Return the model in transformers' terms. Raise `ConfigError` if no model there computes the same."""
    name = class_name_of(model)
    if not is_llama_or_qwen3(model):
        raise ConfigError(f"its model is {name}, and only Llama 3 and Qwen3 are mapped")
    architectures = {_architecture_by_layer(model, layer) for layer in model.layers}
    if len(architectures) != 1:
        raise ConfigError(f"the layers of its {name} differ from each other")
    return architectures.pop()


def _architecture_by_layer(model: Decoder.Config, layer: TransformerBlock.Config) -> Architecture:
    """Return the architecture that the model would have if all its layers were like this one."""
    name = class_name_of(model)
    if not hasattr(layer.feed_forward, "w2"):
        raise ConfigError(f"its {name} is a mixture of experts, and only dense models are mapped")
    if feature := _unmapped_feature(model, layer):
        raise ConfigError(f"its {name} has {feature}, which transformers' model does not")
    attention = layer.attention
    rope = attention.rope
    rope_class = next(kind for kind, (scaling, _) in _SCALINGS.items() if scaling == rope.scaling)
    _, names = _SCALINGS[rope_class]
    fields = {hf_name: getattr(rope, titan_name) for hf_name, titan_name in names.items()}
    # The config keeps only the length of training, and a scaled RoPE is made for a longer one.
    scaled_length = int(fields.get("factor", 0) * fields.get("original_max_position_embeddings", 0))
    if rope_class is YarnRope:
        fields["attention_factor"] = 1.0
    return Architecture(
        model_type="qwen3" if attention.qk_norm else "llama",
        vocab_size=model.vocab_size,
        hidden_size=model.dim,
        intermediate_size=layer.feed_forward.w2.in_features,
        num_hidden_layers=len(model.layers),
        num_attention_heads=attention.n_heads,
        num_key_value_heads=attention.n_kv_heads or attention.n_heads,
        head_dim=head_dim_of(layer),
        max_position_embeddings=max(rope_length(rope), scaled_length),
        rope_parameters=rope_class(rope_theta=float(rope.theta), **fields),
        rms_norm_eps=model.norm.eps,
        tie_word_embeddings=model.enable_weight_tying,
    )


def _unmapped_feature(model: Decoder.Config, layer: TransformerBlock.Config) -> str | None:
    """Name the first thing in a dense layer that transformers' model lacks."""
    attention = layer.attention
    norms = [model.norm, layer.attention_norm, layer.ffn_norm]
    if attention.qk_norm:
        norms.append(attention.qk_norm)
    activation = getattr(layer.feed_forward, "activation_fn", None)
    if type(layer) not in (Llama3TransformerBlock.Config, Qwen3TransformerBlock.Config):
        return "blocks of its own"
    if not all(isinstance(norm, RMSNorm.Config) for norm in norms):
        return "norms other than RMSNorm"
    if len({norm.eps for norm in norms}) != 1:
        return "norms that differ in eps"
    if not isinstance(attention.rope, ComplexRoPE.Config | CosSinRoPE.Config):
        return "no ordinary RoPE"
    if not _is_full(attention.inner_attention):
        return "a sliding window"
    if activation is not None and class_name_of(activation) != "SwiGLU":
        return "an activation other than SwiGLU"
    return None


@replaced_on_0_3("pretrained")
def rope_length(rope: RoPE.Config) -> int:
    """Return the number of positions in RoPE's table."""
    return rope.max_context_length
