"""This module converts weights between transformers' layout and TorchTitan's.

TorchTitan 0.4 fuses the query, key and value projections, and the gate and up projections. 0.3 stores them
apart.
"""

from collections.abc import Callable, Collection, Sequence

import torch

from torchtitan_monarch.hf_models.architecture import Architecture

Read = Callable[[str], torch.Tensor]
"""A function that reads a weight by its name."""

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
QKV = ("qkv_linear.wq", "qkv_linear.wk", "qkv_linear.wv")
GATE_AND_UP = ("feed_forward.w1", "feed_forward.w3")
# Each fused module, with those that it is made of.
FUSED = {"qkv_linear.wqkv": QKV, "feed_forward.w13": GATE_AND_UP}


def fuse_qkv(parts: Sequence[torch.Tensor], head_dim: int) -> torch.Tensor:
    """Fuse the three projections. Each key head comes after its query heads, and before its value head."""
    num_groups = len(parts[1]) // head_dim
    return torch.cat([part.unflatten(0, (num_groups, -1)) for part in parts], dim=1).flatten(0, 1)


def sources_of(name: str) -> tuple[str, ...]:
    """Return the names of the weights that a fused weight is made of. Any other weight has none."""
    for fused, parts in FUSED.items():
        if f".{fused}." in name:
            return tuple(name.replace(fused, part) for part in parts)
    return ()


class WeightMap:
    """Converts the weights of one architecture between transformers' names and layout and TorchTitan's.

    `is_interleaved` says that TorchTitan's RoPE turns neighbouring features, while transformers' turns the
    two halves of a head. The features of each query and key head are then reordered.
    """

    def __init__(self, architecture: Architecture, *, is_interleaved: bool) -> None:
        self._architecture = architecture
        self._is_interleaved = is_interleaved
        weights = _weights_of(architecture)
        self._titan_names = {hf_name: titan_name for hf_name, (titan_name, _) in weights.items()}
        self._hf_names = {titan_name: hf_name for hf_name, titan_name in self._titan_names.items()}
        self.sizes = {hf_name: size for hf_name, (_, size) in weights.items()}
        """The shape of each weight that transformers stores."""

        if architecture.tie_word_embeddings:
            del self.sizes[HEAD]
            self._hf_names[HEAD] = EMBEDDING

    def unmatched(self, names: Collection[str]) -> list[str]:
        """Return TorchTitan's weights that are among `names` and not in the architecture, or the reverse."""
        unfused = {each for name in names for each in sources_of(name) or [name]}
        differing = unfused ^ self._hf_names.keys()
        if self._architecture.tie_word_embeddings:
            differing.discard(HEAD)
        return sorted(differing)

    def to_titan(self, name: str, read: Read) -> torch.Tensor:
        """Return TorchTitan's weight `name`. `read` takes transformers' names."""
        head_dim = self._architecture.head_dim
        if sources := sources_of(name):
            parts = [self.to_titan(source, read) for source in sources]
            return fuse_qkv(parts, head_dim) if len(parts) == len(QKV) else torch.stack(parts)
        return self._reorder(name, read(self._hf_names[name]), (2, head_dim // 2))

    def to_transformers(self, name: str, read: Read, stored: Collection[str]) -> torch.Tensor:
        """Return transformers' weight `name`.

        `read` takes TorchTitan's names, and `stored` lists those that the checkpoint has.
        """
        titan_name = self._titan_names[name]
        tensor = read(titan_name) if titan_name in stored else self._unfuse(titan_name, read)
        return self._reorder(titan_name, tensor, (self._architecture.head_dim // 2, 2))

    def _unfuse(self, name: str, read: Read) -> torch.Tensor:
        """Cut the weight `name` out of the fused weight that holds it."""
        fused, part = next((fused, part) for fused, parts in FUSED.items() for part in parts if part in name)
        whole = read(name.replace(part, fused))
        if part in GATE_AND_UP:
            return whole[GATE_AND_UP.index(part)].clone()
        head_dim = self._architecture.head_dim
        groups = whole.unflatten(0, (self._architecture.num_key_value_heads, -1))
        projections = groups.split([groups.shape[1] - 2 * head_dim, head_dim, head_dim], dim=1)
        return projections[QKV.index(part)].flatten(0, 1).clone()

    def _reorder(self, name: str, tensor: torch.Tensor, head_shape: tuple[int, int]) -> torch.Tensor:
        """Transpose each head's features, between its two halves and its pairs."""
        is_rotated = name.split(".")[-2] in ("wq", "wk", "q_norm", "k_norm")
        if not (is_rotated and self._is_interleaved):
            return tensor
        return tensor.unflatten(0, (-1, *head_shape)).transpose(1, 2).flatten(0, 2)


def _weights_of(architecture: Architecture) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Return TorchTitan's unfused name and the shape of each weight, by transformers' name."""
    width = architecture.hidden_size
    inner = architecture.intermediate_size
    queries = architecture.num_attention_heads * architecture.head_dim
    keys = architecture.num_key_value_heads * architecture.head_dim
    layer: dict[str, tuple[str, tuple[int, ...]]] = {
        "self_attn.q_proj": ("attention.qkv_linear.wq", (queries, width)),
        "self_attn.k_proj": ("attention.qkv_linear.wk", (keys, width)),
        "self_attn.v_proj": ("attention.qkv_linear.wv", (keys, width)),
        "self_attn.o_proj": ("attention.wo", (width, queries)),
        "mlp.gate_proj": ("feed_forward.w1", (inner, width)),
        "mlp.up_proj": ("feed_forward.w3", (inner, width)),
        "mlp.down_proj": ("feed_forward.w2", (width, inner)),
        "input_layernorm": ("attention_norm", (width,)),
        "post_attention_layernorm": ("ffn_norm", (width,)),
    }
    if architecture.model_type == "qwen3":
        for name in ("q_norm", "k_norm"):
            layer[f"self_attn.{name}"] = (f"attention.{name}", (architecture.head_dim,))
    weights: dict[str, tuple[str, tuple[int, ...]]] = {}
    weights[EMBEDDING] = ("tok_embeddings.weight", (architecture.vocab_size, width))
    for index in range(architecture.num_hidden_layers):
        for hf_name, (titan_name, size) in layer.items():
            weights[f"model.layers.{index}.{hf_name}.weight"] = (f"layers.{index}.{titan_name}.weight", size)
    weights["model.norm.weight"] = ("norm.weight", (width,))
    weights[HEAD] = (HEAD, (architecture.vocab_size, width))
    return weights
