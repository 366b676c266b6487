"""What the checkpoint code is told of a TorchTitan model."""

import json
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torchtitan.components.checkpointer.utils import canonical_fqn
from torchtitan.components.tokenizer import HuggingFaceTokenizer

from torchtitan_monarch.adapters.titan.compat import checkpoints_0_3 as migration
from torchtitan_monarch.adapters.titan.pretrained import byte_tokenizer, models
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint.interfaces import Fusion, KnownModel
from torchtitan_monarch.ft.state.tensors import ModelTensors
from torchtitan_monarch.hf_models import architecture, files
from torchtitan_monarch.hf_models.weights import WeightMap
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer
from torchtitan_monarch.store.descriptions import Naming
from torchtitan_monarch.store.schemas import Manifest
from torchtitan_monarch.store.tensors import copy_shard

_HF_MODEL = "base.hf_model"


class TitanModel(KnownModel):
    def __init__(self, model_parts: Sequence[torch.nn.Module], tokenizer: Any = None) -> None:
        self._parts, self._tokenizer = model_parts, tokenizer
        self._config: Any = getattr(model_parts[0], "config", model_parts[0])
        self._source = models.source_of(self._config)

    def settings(self) -> dict[str, str]:
        return migration.settings() | {_HF_MODEL: repr(self._source and self._source.name)}

    def fixed_keys(self) -> tuple[str, ...]:
        return (_HF_MODEL,)

    def pretrained_path(self) -> str | None:
        return self._source.weights_folder if self._source else None

    def load_pretrained(self) -> str | None:
        if (source := self._source) is None:
            return None
        with files.blaming(source.name):
            if source.weights_folder is None:
                raise ConfigError("the run's checkpoints have gone; run the command again to start anew.")
            stored = files.WeightFiles(Path(source.weights_folder), source.shape)
            weights = WeightMap(source.shape, is_interleaved=models.is_interleaved(self._config))
            live = ModelTensors(self._parts, canonical_fqn)
            for name, tensor in (live.trained | live.copied).items():
                copy_shard(tensor, weights.to_titan(name, stored.read))
        return source.weights_folder

    def describe(self, folder: Path) -> Naming:
        tokenizer, source = self._tokenizer, self._source
        try:
            config = (
                json.loads(source.config) if source else architecture.to_config(models.shape_of(self._config))
            )
        except ConfigError as error:
            return Naming(refusal=f"{error}. TorchTitan may write it, with checkpoint.last_save_in_hf")
        if isinstance(tokenizer, HuggingFaceTokenizer):
            _copy(Path(tokenizer.tokenizer_path), files.TOKENIZER_FILES, folder)
        elif type(tokenizer) is ByteTokenizer:
            byte_tokenizer.write(folder)
        if source and getattr(tokenizer, "tokenizer_path", None) == source.folder:
            _copy(Path(source.folder), [files.GENERATION_CONFIG], folder)
        else:
            config |= {f"{mark}_token_id": getattr(tokenizer, f"{mark}_id", None) for mark in ("bos", "eos")}
        (folder / files.CONFIG).write_text(json.dumps(config, indent=2))
        return Naming(scheme="torchtitan", is_interleaved=models.is_interleaved(self._config))

    def migration(
        self, path: Path, manifest: Manifest, keys: Collection[str], *, with_data: bool
    ) -> dict[str, Fusion] | None:
        return migration.plan(path, manifest, keys, self._config, with_data=with_data)


def _copy(origin: Path, names: Collection[str], folder: Path) -> None:
    for name in names:
        if (origin / name).is_file():
            shutil.copyfile(origin / name, folder / name)
