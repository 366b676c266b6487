"""This module tells the checkpoint code what a TorchTitan model is, beyond its tensors."""

import json
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE
from torchtitan.components.checkpointer.utils import canonical_fqn
from torchtitan.components.tokenizer import BaseTokenizer, HuggingFaceTokenizer
from torchtitan.models.common.decoder import Decoder

from torchtitan_monarch.adapters.titan.compat import checkpoints_0_3
from torchtitan_monarch.adapters.titan.pretrained import models
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint.interfaces import Fusion, KnownModel
from torchtitan_monarch.ft.state.tensors import ModelTensors
from torchtitan_monarch.hf_models import architecture, files
from torchtitan_monarch.hf_models.weights import WeightMap
from torchtitan_monarch.recipes.tokenizer import BOS_ID, ByteTokenizer
from torchtitan_monarch.store.descriptions import Naming
from torchtitan_monarch.store.schemas import Manifest
from torchtitan_monarch.store.tensors import copy_shard

_HF_MODEL = "base.hf_model"
_BOS = "<|bos|>"
_EOS = "<|eos|>"
_CHAT_TEMPLATE = (
    "{% for each in messages %}<{{ each['role'] }}>{{ each['content'] }}</{{ each['role'] }}>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


class TitanModel(KnownModel):
    """Loads a model's pretrained weights, describes it for `export`, and migrates its checkpoints."""

    def __init__(
        self, model_parts: Sequence[torch.nn.Module], tokenizer: BaseTokenizer | None = None
    ) -> None:
        self._parts = model_parts
        self._tokenizer = tokenizer
        self._config: Decoder.Config = getattr(model_parts[0], "config", model_parts[0])
        self._source = models.source_of(self._config)

    def settings(self) -> dict[str, str]:
        return checkpoints_0_3.settings() | {_HF_MODEL: repr(self._source and self._source.name)}

    def fixed_keys(self) -> tuple[str, ...]:
        return (_HF_MODEL,)

    def pretrained_path(self) -> str | None:
        return self._source.weights_folder if self._source else None

    def load_pretrained(self) -> str | None:
        source = self._source
        if source is None:
            return None
        with files.blaming(source.name):
            if source.weights_folder is None:
                raise ConfigError("the run's checkpoints have gone; run the command again to start anew.")
            stored = files.WeightFiles(Path(source.weights_folder), source.architecture)
            weights = WeightMap(source.architecture, is_interleaved=models.is_interleaved(self._config))
            live = ModelTensors(self._parts, canonical_fqn)
            for name, tensor in (live.trained | live.copied).items():
                copy_shard(tensor, weights.to_titan(name, stored.read))
        return source.weights_folder

    def describe(self, folder: Path) -> Naming:
        tokenizer = self._tokenizer
        source = self._source
        try:
            config = (
                json.loads(source.config)
                if source
                else architecture.to_config(models.architecture_of(self._config))
            )
        except ConfigError as error:
            return Naming(refusal=f"{error}. TorchTitan may write it, with checkpoint.last_save_in_hf")
        if isinstance(tokenizer, HuggingFaceTokenizer):
            _copy(Path(tokenizer.tokenizer_path), files.TOKENIZER_FILES, folder)
        elif type(tokenizer) is ByteTokenizer:
            _write_byte_tokenizer(folder)
        if source and getattr(tokenizer, "tokenizer_path", None) == source.folder:
            _copy(Path(source.folder), [files.GENERATION_CONFIG], folder)
        else:
            config |= {f"{name}_token_id": getattr(tokenizer, f"{name}_id", None) for name in ("bos", "eos")}
        (folder / files.CONFIG).write_text(json.dumps(config, indent=2))
        return Naming(scheme="torchtitan", is_interleaved=models.is_interleaved(self._config))

    def migration(
        self, path: Path, manifest: Manifest, keys: Collection[str], *, with_data: bool
    ) -> dict[str, Fusion] | None:
        return checkpoints_0_3.plan(path, manifest, keys, self._config, with_data=with_data)


def _copy(origin: Path, names: Collection[str], folder: Path) -> None:
    for name in names:
        if (origin / name).is_file():
            shutil.copyfile(origin / name, folder / name)


def _write_byte_tokenizer(folder: Path) -> None:
    """Write the built-in recipe's tokenizer as files that transformers loads."""
    # The byte-level alphabet has each printable byte as itself, and the others in order from U+0100.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(symbol for symbol in alphabet if ord(symbol) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(BPE(vocab=vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_BOS, _EOS])
    tokenizer.post_processor = processors.TemplateProcessing(f"{_BOS} $A", special_tokens=[(_BOS, BOS_ID)])
    tokenizer.save(str(folder / files.TOKENIZER))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": _BOS,
        "eos_token": _EOS,
        "model_input_names": ["input_ids", "attention_mask"],
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / files.TOKENIZER_CONFIG).write_text(json.dumps(config, indent=2))
