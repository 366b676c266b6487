"""These functions carry `[base] hf_model` through a job's start, in the order in which they are called."""

from __future__ import annotations

import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn
from torchtitan.components.tokenizer import HuggingFaceTokenizer

from torchtitan_monarch.adapters.titan.compat import as_0_4, replaced_on_0_3
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.adapters.titan.pretrained import models
from torchtitan_monarch.adapters.titan.pretrained.titan_model import TitanModel
from torchtitan_monarch.adapters.titan.settings import checkpointing_of
from torchtitan_monarch.config.overlay import Table
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.hf_models import files
from torchtitan_monarch.store.folders import folders_of
from torchtitan_monarch.store.lineage import Lineage

if TYPE_CHECKING:
    from torchtitan.trainer import Trainer

    from torchtitan_monarch.adapters.titan.config import JobConfig

# A job that names no recipe gets the quickstart's, whose learning rate would undo the pretraining. This layer
# goes under the job's own, and lowers the rate.
WITH_NO_RECIPE = ("base.hf_model", {"optimizer": {"param_groups": {"0": {"optimizer_kwargs": {"lr": 2e-5}}}}})


def apply(recipe: Trainer.Config, name: str, tables: list[Table]) -> None:
    """Give the recipe the model and its tokenizer, before the tables, which may name another tokenizer."""
    run_dir = recipe.dump_folder
    for table in tables:
        run_dir = table.get("dump_folder", run_dir)
    source = files.find(name, str(run_dir))
    models.replace_model(recipe, source)
    recipe.tokenizer = HuggingFaceTokenizer.Config()
    recipe.hf_assets_path = source.folder
    checkpointer = as_0_4(recipe).checkpointer
    if checkpointer is not None:
        checkpointer.initial_load_path = None
        checkpointer.initial_load_in_hf = False
        checkpointer.initial_load_in_hf_quantized = False


def check(config: JobConfig) -> None:
    """Refuse settings that the model does not suit."""
    config = as_0_4(config)
    source = models.source_of(config.model)
    if source is None:
        return
    architecture = source.architecture
    length = config.training.max_context_length
    with files.blaming(source.name):
        if length > architecture.max_position_embeddings:
            raise ConfigError(
                f"it takes {architecture.max_position_embeddings} tokens; "
                f"lower training.seq_len from {length}."
            )
        if architecture.num_key_value_heads % config.parallelism.tensor_parallel_degree:
            raise ConfigError(
                "parallelism.tensor_parallel_degree must divide its "
                f"{architecture.num_key_value_heads} key heads."
            )
        if architecture.tie_word_embeddings and config.parallelism.pipeline_parallel_degree > 1:
            raise ConfigError("its embeddings are tied, so parallelism.pipeline_parallel_degree must be 1.")
        if _uses_tokenizer_of(config, source) and not Path(source.folder, files.TOKENIZER).is_file():
            raise ConfigError(
                f"it has no {files.TOKENIZER}. Write one with AutoTokenizer's save_pretrained, and name its "
                "folder in hf_assets_path."
            )


def prepare(config: JobConfig) -> JobConfig:
    """Return the config for the ranks, which download nothing.

    Only a run with no checkpoint needs the weights.
    """
    model = as_0_4(config).model
    source = models.source_of(model)
    if source is None:
        return config
    is_resumed = _has_checkpoint(config)
    is_on_cluster = config.monarch.enable and config.monarch.scheduler != "local"
    weights_folder = None
    with files.blaming(source.name):
        try:
            kept = files.keep(source, config.dump_folder, is_resumed=is_resumed)
        except OSError as error:
            raise ConfigError(f"cannot copy its tokenizer into dump_folder ({error}).") from None
        if not is_resumed:
            # A cluster's other hosts need not see this one's cache.
            weights_folder = str(files.fetch_weights(source, kept / "weights" if is_on_cluster else None))
    config = copy.copy(config)
    if _uses_tokenizer_of(config, source):
        config.hf_assets_path = str(kept)
    source = replace(source, folder=str(kept), weights_folder=weights_folder)
    as_0_4(config).model = models.with_source(model, source)
    return config


def start_alone(trainer: Trainer) -> Trainer:
    """Load the weights into a trainer that has no fault tolerance, and return that trainer.

    A run with a checkpoint has fetched no weights, and TorchTitan loads the checkpoint.
    """
    source = models.source_of(as_0_4(trainer.config).model)
    if source is not None and source.weights_folder is not None:
        TitanModel(model_parts_of(trainer)).load_pretrained()
    return trainer


@replaced_on_0_3("pretrained")
def model_parts_of(trainer: Trainer) -> list[nn.Module]:
    return trainer.engine.model_parts


def _uses_tokenizer_of(config: JobConfig, source: files.PretrainedSource) -> bool:
    return (
        isinstance(config.tokenizer, HuggingFaceTokenizer.Config) and config.hf_assets_path == source.folder
    )


def _has_checkpoint(config: JobConfig) -> bool:
    checkpointer = queries.checkpointer_of(config)
    is_enabled = queries.is_checkpointing(config)
    if is_enabled and checkpointer.initial_load_path:
        return True
    checkpointing = checkpointing_of(config, config.fault_tolerance)
    lineage = Lineage(folders_of(checkpointing), checkpointing)
    if config.monarch.enable or config.fault_tolerance.enable:
        return bool(lineage.steps)
    # TorchTitan by itself reads only the ordinary form, in its own folder.
    return is_enabled and any(Path(config.dump_folder, checkpointer.folder).glob("step-*/.metadata"))
