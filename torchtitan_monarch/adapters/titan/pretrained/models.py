"""TorchTitan's config for a shape, and the shape of a config."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn
from torchtitan.models import llama3, qwen3
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm, config_utils
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock

from torchtitan_monarch.adapters.titan.layout import model_of, seq_len_of
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.hf_models.architecture import Architecture, LlamaRope, PlainRope, YarnRope
from torchtitan_monarch.hf_models.files import PretrainedSource

_LENGTH = "max_context_length" if is_0_4() else "max_seq_len"
# TorchTitan's name for each kind of scaling, and for each of its fields.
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
# The warm-up steps run on these, before any weights are loaded.
_RANDOM = {"weight": partial(nn.init.normal_, std=0.02)}


class PretrainedLlama(Llama3Model):
    @dataclass(kw_only=True, slots=True)
    class Config(Llama3Model.Config):
        _source: PretrainedSource


class PretrainedQwen3(Qwen3Model):
    @dataclass(kw_only=True, slots=True)
    class Config(Qwen3Model.Config):
        _source: PretrainedSource


# Llama's RoPE is the kind that TorchTitan's own Hugging Face export expects of it, and so is Qwen3's.
_FAMILIES: dict[str, tuple[Any, ...]] = {
    "llama": (llama3, PretrainedLlama, Llama3TransformerBlock, ComplexRoPE),
    "qwen3": (qwen3, PretrainedQwen3, Qwen3TransformerBlock, CosSinRoPE),
}


def source_of(model: Any) -> PretrainedSource | None:
    return getattr(model, "_source", None)


def with_source(model: Any, source: PretrainedSource) -> Any:
    return replace(model, _source=source)


def is_llama_or_qwen3(model: Any) -> bool:
    """A subclass of someone else's may compute anything."""
    return source_of(model) is not None or type(model) in (Llama3Model.Config, Qwen3Model.Config)


def build(source: PretrainedSource, recipe: Any) -> Any:
    """A model config on 0.4, and a `ModelSpec` on 0.3. It runs as the recipe's own model would have."""
    shape, own, enable_sp = source.shape, model_of(recipe), recipe.parallelism.enable_sequence_parallel
    kernel = own.layers[0].attention.inner_attention if is_llama_or_qwen3(own) else None
    inner_attention = kernel if _is_full(kernel) else config_utils.get_attention_config("flex")
    # 0.3 shortens RoPE's table by itself, and 0.4 must be given the length of training.
    length = seq_len_of(recipe) if is_0_4() else shape.max_position_embeddings
    more = {_LENGTH: length} if is_0_4() else {}
    if is_0_4() and is_llama_or_qwen3(own):
        more["local_compile_regions"] = own.local_compile_regions
    family, model_class, _, _ = _FAMILIES[shape.model_type]
    width, vocab_size = shape.hidden_size, shape.vocab_size
    ends: dict[str, dict[str, Any]] = {"embedding": {}, "norm": {}, "head": {}}
    if is_0_4():
        from torchtitan.models.common import decoder_sharding as sharding

        ends["embedding"]["sharding_config"] = sharding.token_embedding_sharding_config(enable_sp=enable_sp)
        ends["norm"]["sharding_config"] = sharding.pre_lm_head_norm_sharding_config(enable_sp=enable_sp)
        ends["head"]["sharding_config"] = sharding.lm_head_sharding_config()
    model = model_class.Config(
        _source=source,
        dim=width,
        vocab_size=vocab_size,
        enable_weight_tying=shape.tie_word_embeddings,
        tok_embeddings=Embedding.Config(
            num_embeddings=vocab_size,
            embedding_dim=width,
            param_init={"weight": skip_param_init} if shape.tie_word_embeddings else _RANDOM,
            **ends["embedding"],
        ),
        layers=[_block(shape, inner_attention, length, enable_sp) for _ in range(shape.num_hidden_layers)],
        norm=_norm(shape, width, **ends["norm"]),
        lm_head=Linear.Config(in_features=width, out_features=vocab_size, param_init=_RANDOM, **ends["head"]),
        **more,
    )
    return (
        model if is_0_4() else replace(family.model_registry("debugmodel"), flavor=source.name, model=model)
    )


def _norm(shape: Architecture, width: int, **more: Any) -> Any:
    init = {"weight": nn.init.ones_}
    return RMSNorm.Config(normalized_shape=width, eps=shape.rms_norm_eps, param_init=init, **more)


def _block(shape: Architecture, inner_attention: Any, length: int, enable_sp: bool) -> Any:
    _, _, block_class, rope_class = _FAMILIES[shape.model_type]
    width, rope = shape.hidden_size, shape.rope_parameters
    scaling, fields = _SCALINGS[type(rope)]
    attention: dict[str, Any] = {"fuse_qkv": True}
    feed_forward: dict[str, Any] = {"w1_param_init": _RANDOM, "w2w3_param_init": _RANDOM}
    norm = {}
    if is_0_4():
        from torchtitan.models.common.decoder_sharding import norm_sharding_config

        attention = {"enable_sp": enable_sp}
        feed_forward = {"w13_param_init": _RANDOM, "w2_param_init": _RANDOM, "enable_sp": enable_sp}
        norm = {"sharding_config": norm_sharding_config(enable_sp=enable_sp)}
    return block_class.Config(
        attention=config_utils.make_gqa_config(
            dim=width,
            n_heads=shape.num_attention_heads,
            n_kv_heads=shape.num_key_value_heads,
            head_dim=shape.head_dim,
            rope=rope_class.Config(
                dim=shape.head_dim,
                theta=rope.rope_theta,
                scaling=scaling,
                **{_LENGTH: length},
                **{ours: getattr(rope, theirs) for theirs, ours in fields.items()},
            ),
            qk_norm=_norm(shape, shape.head_dim) if shape.model_type == "qwen3" else None,
            inner_attention=inner_attention,
            wqkv_param_init=_RANDOM,
            wo_param_init=_RANDOM,
            **attention,
        ),
        feed_forward=config_utils.make_ffn_config(
            dim=width, hidden_dim=shape.intermediate_size, **feed_forward
        ),
        attention_norm=_norm(shape, width, **norm),
        ffn_norm=_norm(shape, width, **norm),
    )


def _is_full(inner_attention: Any) -> bool:
    """Whether each token attends to all before it."""
    return inner_attention is not None and getattr(inner_attention, "window_size", (-1, 0)) == (-1, 0)


def is_interleaved(model: Any) -> bool:
    return isinstance(model.layers[0].attention.rope, ComplexRoPE.Config)


def head_dim_of(model: Any) -> int:
    attention = model.layers[0].attention
    return attention.head_dim or attention.dim // attention.n_heads


def name_of(model: Any) -> str:
    return type(model).__qualname__.removesuffix(".Config")


def shape_of(model: Any) -> Architecture:
    """Raises `ConfigError` if no model of transformers computes the same."""
    if not is_llama_or_qwen3(model):
        raise ConfigError(f"its model is {name_of(model)}, and only Llama 3 and Qwen3 are mapped")
    shapes = {_shape_by(model, layer) for layer in model.layers}
    if len(shapes) != 1:
        raise ConfigError(f"the layers of its {name_of(model)} differ from each other")
    return shapes.pop()


def _shape_by(model: Any, layer: Any) -> Architecture:
    attention, feed_forward, name = layer.attention, layer.feed_forward, name_of(model)
    if not hasattr(feed_forward, "w2"):
        raise ConfigError(f"its {name} is a mixture of experts, and only dense models are mapped")
    norms = [model.norm, layer.attention_norm, layer.ffn_norm, *filter(None, [attention.qk_norm])]
    rope, activation = attention.rope, getattr(feed_forward, "activation_fn", None)
    for is_plain, what in (
        (type(layer) in (Llama3TransformerBlock.Config, Qwen3TransformerBlock.Config), "blocks of its own"),
        (all(isinstance(norm, RMSNorm.Config) for norm in norms), "norms other than RMSNorm"),
        (len({getattr(norm, "eps", None) for norm in norms}) == 1, "norms that differ in eps"),
        (isinstance(rope, ComplexRoPE.Config | CosSinRoPE.Config), "no ordinary RoPE"),
        (_is_full(attention.inner_attention), "a sliding window"),
        (activation is None or name_of(activation) == "SwiGLU", "an activation other than SwiGLU"),
    ):
        if not is_plain:
            raise ConfigError(f"its {name} has {what}, which transformers' model does not")
    rope_class, fields = next((c, f) for c, (scaling, f) in _SCALINGS.items() if scaling == rope.scaling)
    values = {theirs: getattr(rope, ours) for theirs, ours in fields.items()}
    # The config keeps only the length of training, and a scaled RoPE is made for a longer one.
    scaled_length = int(values.get("factor", 0) * values.get("original_max_position_embeddings", 0))
    if rope_class is YarnRope:
        values["attention_factor"] = 1.0
    return Architecture(
        model_type="qwen3" if attention.qk_norm else "llama",
        vocab_size=model.vocab_size,
        hidden_size=model.dim,
        intermediate_size=feed_forward.w2.in_features,
        num_hidden_layers=len(model.layers),
        num_attention_heads=attention.n_heads,
        num_key_value_heads=attention.n_kv_heads or attention.n_heads,
        head_dim=attention.head_dim or attention.dim // attention.n_heads,
        max_position_embeddings=max(getattr(rope, _LENGTH), scaled_length),
        rope_parameters=rope_class(rope_theta=float(rope.theta), **values),
        rms_norm_eps=model.norm.eps,
        tie_word_embeddings=model.enable_weight_tying,
    )
