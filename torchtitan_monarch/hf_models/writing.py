"""This module writes a checkpoint's weights and its model's description as the files of transformers."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.hf_models import files
from torchtitan_monarch.hf_models.architecture import from_config
from torchtitan_monarch.hf_models.weights import WeightMap
from torchtitan_monarch.store import descriptions
from torchtitan_monarch.store.descriptions import Naming
from torchtitan_monarch.store.exports import OpenCheckpoint
from torchtitan_monarch.store.tensors import BlockReader, DcpReader, is_weight

# No more than about this much is in memory at once.
SHARD_BYTES = 4 << 30


def write(checkpoint: OpenCheckpoint, description: Path, folder: Path) -> None:
    """Fill `folder` with all that `from_pretrained` loads. `description` is the run's record of its model."""
    shutil.copytree(
        description,
        folder,
        ignore=shutil.ignore_patterns(descriptions.NAMING),
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )
    config = files.read_json(folder / files.CONFIG)
    dtype = _save(_weights(checkpoint, descriptions.naming_in(description), config), folder)
    # `from_pretrained` converts the weights to this. Before transformers 5 the key had the longer name.
    config |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    (folder / files.CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in files.TOKENIZER_FILES)


def _weights(
    checkpoint: OpenCheckpoint, naming: Naming, config: dict[str, object]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each weight under transformers' name, reading one at a time."""
    assert checkpoint.manifest is not None
    stored = BlockReader(checkpoint) if checkpoint.manifest.form == "blocks" else DcpReader(checkpoint.read)
    names = {key for key in stored.tensors if is_weight(key) and key.startswith(naming.prefix)}
    if naming.scheme == "transformers":
        yield from ((key.removeprefix(naming.prefix), stored.read(key)) for key in sorted(names))
        return
    weights = WeightMap(from_config(config), is_interleaved=naming.is_interleaved)
    if unmatched := weights.unmatched(names):
        raise ConfigError(
            f"{checkpoint.path} cannot be exported: it and transformers' {config['model_type']} model differ "
            f"in {', '.join(unmatched[:3])}. TorchTitan may write it, with checkpoint.last_save_in_hf."
        )
    for name, size in weights.sizes.items():
        tensor = weights.to_transformers(name, stored.read, names)
        if tensor.shape != size:
            raise ConfigError(f"{checkpoint.path} is of another model than the run's: {name} differs.")
        yield name, tensor


def _save(weights: Iterator[tuple[str, torch.Tensor]], folder: Path) -> torch.dtype:
    """Write the weights in shards, and return the dtype of the largest weight.

    A shard's name has the number of shards in it, so each is written under its index and renamed at the end.
    """
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    sizes: list[tuple[int, torch.dtype]] = []

    def flush() -> None:
        try:
            save_file(held, folder / str(len(shards)), metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        # Safetensors makes a file that only its owner can read.
        shutil.copymode(folder / files.CONFIG, folder / str(len(shards)))
        shards.append(list(held))
        held.clear()

    for name, tensor in weights:
        if held and sum(each.nbytes for each in held.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        held[name] = tensor.contiguous()
        sizes.append((tensor.nbytes, tensor.dtype))
    flush()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        name = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else files.WEIGHTS
        (folder / str(number)).rename(folder / name)
        weight_map |= dict.fromkeys(names, name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(size for size, _ in sizes)}, "weight_map": weight_map}
        (folder / files.INDEX).write_text(json.dumps(index, indent=2))
    return max(sizes, key=lambda pair: pair[0])[1]
