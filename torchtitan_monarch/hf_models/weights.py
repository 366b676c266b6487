"""The same weights in three layouts: transformers', TorchTitan 0.3's, and 0.4's fused ones."""

from collections.abc import Callable, Collection, Sequence

import torch

from torchtitan_monarch.hf_models.architecture import Architecture

Read = Callable[[str], torch.Tensor]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QKV = ("qkv_linear.wq", "qkv_linear.wk", "qkv_linear.wv")
GATE_AND_UP = ("feed_forward.w1", "feed_forward.w3")
# Each fused module, with those that it is made of.
FUSED = {"qkv_linear.wqkv": QKV, "feed_forward.w13": GATE_AND_UP}


def fuse_qkv(parts: Sequence[torch.Tensor], head_dim: int) -> torch.Tensor:
    """Each key head comes after its query heads, and before its value head."""
    num_groups = len(parts[1]) // head_dim
    return torch.cat([part.unflatten(0, (num_groups, -1)) for part in parts], dim=1).flatten(0, 1)


def sources_of(name: str) -> tuple[str, ...]:
    """The unfused weights that a fused one is made of. Any other has no sources."""
    for fused, parts in FUSED.items():
        if f".{fused}." in name:
            return tuple(name.replace(fused, part) for part in parts)
    return ()


class WeightMap:
    def __init__(self, shape: Architecture, *, is_interleaved: bool) -> None:
        self._shape, self._is_interleaved = shape, is_interleaved
        width, head, inner = shape.hidden_size, shape.head_dim, shape.intermediate_size
        queries, keys = shape.num_attention_heads * head, shape.num_key_value_heads * head
        layer = {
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
        if shape.model_type == "qwen3":
            layer |= {f"self_attn.{name}": (f"attention.{name}", (head,)) for name in ("q_norm", "k_norm")}
        table = {EMBEDDING: ("tok_embeddings.weight", (shape.vocab_size, width))} | {
            f"model.layers.{n}.{theirs}.weight": (f"layers.{n}.{ours}.weight", size)
            for n in range(shape.num_hidden_layers)
            for theirs, (ours, size) in layer.items()
        }
        table |= {"model.norm.weight": ("norm.weight", (width,)), HEAD: (HEAD, (shape.vocab_size, width))}
        self._ours = {theirs: ours for theirs, (ours, _) in table.items()}
        self._theirs = {ours: theirs for theirs, ours in self._ours.items()}
        self.sizes: dict[str, tuple[int, ...]] = {theirs: size for theirs, (_, size) in table.items()}
        """Of what transformers stores."""

        if shape.tie_word_embeddings:
            del self.sizes[HEAD]
            self._theirs[HEAD] = EMBEDDING

    def unmatched(self, names: Collection[str]) -> list[str]:
        """TorchTitan's weights that are among these and not in the shape, or the reverse."""
        unfused = {each for name in names for each in sources_of(name) or [name]}
        return sorted((unfused ^ self._theirs.keys()) - ({HEAD} - self.sizes.keys()))

    def to_titan(self, name: str, read: Read) -> torch.Tensor:
        """`read` takes transformers' names."""
        if sources := sources_of(name):
            parts = [self.to_titan(source, read) for source in sources]
            return fuse_qkv(parts, self._shape.head_dim) if len(parts) == len(QKV) else torch.stack(parts)
        return self._reorder(name, read(self._theirs[name]), (2, self._shape.head_dim // 2))

    def to_transformers(self, name: str, read: Read, stored: Collection[str]) -> torch.Tensor:
        """`read` takes TorchTitan's names, of which `stored` are there."""
        ours = self._ours[name]
        tensor = read(ours) if ours in stored else self._split(ours, read)
        return self._reorder(ours, tensor, (self._shape.head_dim // 2, 2))

    def _split(self, name: str, read: Read) -> torch.Tensor:
        fused, parts, part = next((f, parts, p) for f, parts in FUSED.items() for p in parts if p in name)
        whole, index = read(name.replace(part, fused)), parts.index(part)
        if parts is GATE_AND_UP:
            return whole[index].clone()
        groups, head = whole.unflatten(0, (self._shape.num_key_value_heads, -1)), self._shape.head_dim
        return groups.split([groups.shape[1] - 2 * head, head, head], dim=1)[index].flatten(0, 1).clone()

    def _reorder(self, name: str, tensor: torch.Tensor, head: tuple[int, int]) -> torch.Tensor:
        """Transpose each head's features, between its two halves and its pairs."""
        is_rotated = name.split(".")[-2] in ("wq", "wk", "q_norm", "k_norm")
        if not (is_rotated and self._is_interleaved):
            return tensor
        return tensor.unflatten(0, (-1, *head)).transpose(1, 2).flatten(0, 2)
