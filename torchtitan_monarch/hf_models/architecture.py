"""This module reads a model's architecture from transformers' `config.json`, and writes it.

It needs no torch.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from torchtitan_monarch.errors import ConfigError

Count = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
# What transformers takes where the file is silent.
_DEFAULTS = {
    "llama": {"max_position_embeddings": 2048},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128, "num_key_value_heads": 32},
}
# Settings that change what the model computes, with the only value that TorchTitan's models have.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
    "auto_map": None,
}


class PlainRope(Struct, frozen=True, kw_only=True, tag_field="rope_type", tag="default"):
    """Holds transformers' parameters of RoPE with no scaling."""

    rope_theta: Positive


class LlamaRope(PlainRope, frozen=True, kw_only=True, tag="llama3"):
    """Adds the parameters of Llama 3.1's scaling."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count


class YarnRope(PlainRope, frozen=True, kw_only=True, tag="yarn"):
    """Adds the parameters of YaRN's scaling."""

    factor: Annotated[float, Meta(ge=1)]
    original_max_position_embeddings: Count
    attention_factor: Annotated[float, Meta(ge=1, le=1)]
    """TorchTitan's YaRN does not scale the attention, and transformers' does unless this is 1."""

    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True


class Architecture(Struct, frozen=True, kw_only=True):
    """An architecture is all that decides what a dense Llama or Qwen3 computes, under transformers' names."""

    model_type: Literal["llama", "qwen3"]
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Annotated[int, Meta(gt=0, multiple_of=2)]
    max_position_embeddings: Count
    rope_parameters: PlainRope | LlamaRope | YarnRope
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False


def from_config(config: dict[str, object]) -> Architecture:
    """Read a `config.json`, and raise `ConfigError` for whatever TorchTitan would compute in another way."""
    family = config.get("model_type")
    named = config.get("architectures")
    wanted = ARCHITECTURES.get(str(family))
    if wanted is None or named not in (None, [wanted]):
        name = ", ".join(map(str, named)) if isinstance(named, list) and named else "of no known architecture"
        raise ConfigError(
            f"it is {name} (model_type {family}), and only {' and '.join(ARCHITECTURES.values())} are mapped "
            "to TorchTitan. Train it with Hugging Face's Trainer under `torchtitan-monarch launch`."
        )
    for key, value in _FIXED.items():
        if config.get(key) not in (None, value):
            raise _unmapped(f"{key} = {msgspec.json.encode(config[key]).decode()[:80]}")
    layer_types = config.get("layer_types")
    if isinstance(layer_types, list) and any(kind != "full_attention" for kind in layer_types):
        raise _unmapped("layer_types other than full_attention")

    given = {**_DEFAULTS[str(family)], **config}
    width = given.get("hidden_size")
    num_heads = given.get("num_attention_heads")
    if given.get("num_key_value_heads") is None:
        given["num_key_value_heads"] = num_heads
    if given.get("head_dim") is None and isinstance(width, int) and isinstance(num_heads, int) and num_heads:
        given["head_dim"] = width // num_heads
    try:
        architecture = msgspec.convert(given | {"rope_parameters": _rope_of(given)}, Architecture)
    except msgspec.ValidationError as error:
        raise ConfigError(f"its config.json is not valid: {error}.") from None
    if architecture.num_attention_heads % architecture.num_key_value_heads:
        raise ConfigError("num_key_value_heads does not divide num_attention_heads in its config.json.")
    return architecture


def _rope_of(config: dict[str, object]) -> dict[str, object]:
    """Before transformers 5, `rope_theta` stood beside a `rope_scaling` table, which may still be given."""
    table = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(table, dict):
        raise ConfigError("its config.json is not valid: rope_scaling is not a table.")
    rope = {
        "rope_theta": config.get("rope_theta", 10_000.0),
        "rope_type": table.get("type", "default"),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **{key: value for key, value in table.items() if value is not None},
    }
    kind = rope["rope_type"]
    is_llama_scaling = kind == "llama3" and config["model_type"] == "llama"
    if kind not in ("default", "yarn") and not is_llama_scaling:
        raise _unmapped(f'RoPE scaling of type "{kind}"')
    if kind == "yarn" and rope.get("attention_factor") != 1:
        raise _unmapped('RoPE scaling of type "yarn" with an attention_factor other than 1')
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _unmapped(f"partial_rotary_factor = {rope['partial_rotary_factor']}")
    return rope


def to_config(architecture: Architecture) -> dict[str, object]:
    """Return the contents of a `config.json`.

    RoPE is written as before transformers 5, which later versions read too.
    """
    config = msgspec.to_builtins(architecture)
    rope = config.pop("rope_parameters")
    return {
        "architectures": [ARCHITECTURES[architecture.model_type]],
        **config,
        "hidden_act": "silu",
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
    }


def _unmapped(setting: str) -> ConfigError:
    return ConfigError(
        f"its config.json has {setting}, which TorchTitan's model does not. Use a model without that, or "
        "train it with Hugging Face's Trainer under `torchtitan-monarch launch`."
    )
