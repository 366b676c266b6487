"""TorchTitan 0.4 fuses some weights and renames others. This module plans how it loads 0.3's checkpoints."""

import functools
import operator
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from torchtitan.models.common.decoder import Decoder

from torchtitan_monarch.adapters.titan.config.queries import class_name_of
from torchtitan_monarch.adapters.titan.pretrained import models
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint.compatibility import VERSION_KEY
from torchtitan_monarch.ft.checkpoint.interfaces import Fusion
from torchtitan_monarch.hf_models.weights import GATE_AND_UP, QKV, fuse_qkv
from torchtitan_monarch.store.schemas import Manifest
from torchtitan_monarch.store.tensors import is_weight

_EXPERTS = "moe.routed_experts.inner_experts"
_BACK = "pip install 'torchtitan<0.4'"


def settings() -> dict[str, str]:
    """Return what a checkpoint records of TorchTitan's release. A checkpoint with no version is from 0.3."""
    return {VERSION_KEY: "0.4"} if is_0_4() else {}


def plan(
    path: Path, manifest: Manifest, keys: Collection[str], model: Decoder.Config, *, with_data: bool
) -> dict[str, Fusion] | None:
    """Return how each new weight is made from the stored `keys`, or None if the installed release wrote them.

    Raise `ConfigError` for a checkpoint that cannot be migrated.
    """
    version = manifest.settings.get(VERSION_KEY)
    if version == settings().get(VERSION_KEY):
        return None
    if version is not None:
        raise ConfigError(
            f"{path} was written on TorchTitan {version}, whose fused weights 0.3 cannot read. Run "
            f"pip install 'torchtitan>={version}', or export the run and name that in a new job's "
            "base.hf_model."
        )
    stay = f"It is unchanged: go on with it after {_BACK}"
    if not models.is_llama_or_qwen3(model):
        raise ConfigError(
            f"{path} was written on TorchTitan 0.3, and only Llama 3 and Qwen3 migrate to 0.4, not "
            f"{class_name_of(model)}. {stay}, or choose another dump_folder."
        )
    if manifest.form == "blocks":
        raise ConfigError(
            f"{path} was rescued as raw blocks on TorchTitan 0.3, which do not migrate to 0.4. {stay}, and "
            "stop the job; the checkpoint that it writes does."
        )
    # TorchTitan 0.3's loaders store one pickle for each rank.
    if with_data and any(re.fullmatch(r"dataloader\.dp_rank_\d+", key) for key in keys):
        raise ConfigError(
            f"{path} has the place of TorchTitan 0.3's own dataloader, and 0.4's reads the data in another "
            f'order. {stay}, or set checkpoint.exclude_from_loading = ["dataloader"] to read from the start.'
        )
    head_dim = models.head_dim_of(model.layers[0])
    return dict(pair for key in filter(is_weight, keys) for pair in _fusions_from(key, head_dim))


def _fusions_from(name: str, head_dim: int) -> Iterator[tuple[str, Fusion]]:
    """Yield the weight of 0.4 whose first source is the weight `name`, if 0.4 has changed that weight."""

    def siblings(first: str, *others: str) -> tuple[str, ...]:
        return tuple(name.replace(first, each) for each in (first, *others))

    experts_gate = f"{_EXPERTS}.w1_EFD"
    if f".{QKV[0]}." in name:
        fuse = functools.partial(fuse_qkv, head_dim=head_dim)
        yield name.replace(QKV[0], "qkv_linear.wqkv"), Fusion(siblings(*QKV), fuse)
    elif f".{GATE_AND_UP[0]}." in name:
        yield name.replace(GATE_AND_UP[0], "feed_forward.w13"), Fusion(siblings(*GATE_AND_UP), _stack(0))
    elif name.endswith(experts_gate):
        sources = siblings(experts_gate, f"{_EXPERTS}.w3_EFD")
        yield name.replace(experts_gate, "feed_forward.routed_experts.w13.weight"), Fusion(sources, _stack(1))
    elif ".moe." in name and not name.endswith("w3_EFD"):
        renamed = name.replace(f"{_EXPERTS}.w2_EDF", "moe.routed_experts.w2.weight")
        yield renamed.replace(".moe.", ".feed_forward."), Fusion((name,), operator.itemgetter(0))


def _stack(dim: int) -> functools.partial[torch.Tensor]:
    return functools.partial(torch.stack, dim=dim)
