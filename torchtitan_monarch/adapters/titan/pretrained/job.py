"""`[base] hf_model` in a job's config, and what is done for it once before the job starts."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchtitan.components.tokenizer import HuggingFaceTokenizer

from torchtitan_monarch.adapters.titan.layout import checkpoint_of, model_of, seq_len_of, set_model
from torchtitan_monarch.adapters.titan.pretrained import models
from torchtitan_monarch.adapters.titan.pretrained.titan_model import TitanModel
from torchtitan_monarch.adapters.titan.settings import checkpointing_of
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.config.overlay import Table
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.hf_models import files
from torchtitan_monarch.store.folders import folders_of
from torchtitan_monarch.store.lineage import Lineage

# Such a job gets the quickstart's recipe, whose learning rate would undo the pretraining.
WITH_NO_RECIPE = ("base.hf_model", {"optimizer": {"param_groups": {"0": {"optimizer_kwargs": {"lr": 2e-5}}}}})


def apply(recipe: Any, name: str, tables: list[Table]) -> None:
    """Before the tables are laid over the recipe, so that they can name another tokenizer."""
    run_dirs = [recipe.dump_folder, *(table["dump_folder"] for table in tables if "dump_folder" in table)]
    source = files.find(name, str(run_dirs[-1]))
    set_model(recipe, models.build(source, recipe))
    recipe.tokenizer, recipe.hf_assets_path = HuggingFaceTokenizer.Config(), source.folder
    if (checkpoint := recipe.checkpointer if is_0_4() else recipe.checkpoint) is not None:
        checkpoint.initial_load_path = None
        checkpoint.initial_load_in_hf = checkpoint.initial_load_in_hf_quantized = False


def check(config: Any) -> None:
    """Refuse settings that the model does not suit."""
    if (source := models.source_of(model_of(config))) is None:
        return
    shape, degrees, length = source.shape, config.parallelism, seq_len_of(config)
    with files.blaming(source.name):
        if length > shape.max_position_embeddings:
            raise ConfigError(
                f"it takes {shape.max_position_embeddings} tokens; lower training.seq_len from {length}."
            )
        if shape.num_key_value_heads % degrees.tensor_parallel_degree:
            raise ConfigError(
                f"parallelism.tensor_parallel_degree must divide its {shape.num_key_value_heads} key heads."
            )
        if shape.tie_word_embeddings and degrees.pipeline_parallel_degree > 1:
            raise ConfigError("its embeddings are tied, so parallelism.pipeline_parallel_degree must be 1.")
        if _uses_tokenizer_of(config, source) and not Path(source.folder, files.TOKENIZER).is_file():
            raise ConfigError(
                f"it has no {files.TOKENIZER}. Write one with AutoTokenizer's save_pretrained, and name its "
                "folder in hf_assets_path."
            )


def prepare(config: Any) -> Any:
    """The config for the ranks, who download nothing. Only a run with no checkpoint needs the weights."""
    if (source := models.source_of(model := model_of(config))) is None:
        return config
    config, is_resumed = copy.copy(config), _has_checkpoint(config)
    is_on_cluster = config.monarch.enable and config.monarch.scheduler != "local"
    with files.blaming(source.name):
        try:
            kept = files.keep(source, config.dump_folder, is_resumed=is_resumed)
        except OSError as error:
            raise ConfigError(f"cannot copy its tokenizer into dump_folder ({error}).") from None
        # Other hosts need not see this one's cache.
        weights = (
            None if is_resumed else files.fetch_weights(source, kept / "weights" if is_on_cluster else None)
        )
    if _uses_tokenizer_of(config, source):
        config.hf_assets_path = str(kept)
    source = replace(source, folder=str(kept), weights_folder=str(weights) if weights else None)
    model = models.with_source(model, source)
    set_model(config, model if is_0_4() else replace(config.model_spec, model=model))
    return config


def start_alone(trainer: Any) -> Any:
    """With no fault tolerance. A run with a checkpoint has fetched no weights, and TorchTitan loads it."""
    source = models.source_of(model_of(trainer.config))
    if source is not None and source.weights_folder is not None:
        TitanModel((trainer.engine if is_0_4() else trainer).model_parts).load_pretrained()
    return trainer


def _uses_tokenizer_of(config: Any, source: files.PretrainedSource) -> bool:
    return (
        isinstance(config.tokenizer, HuggingFaceTokenizer.Config) and config.hf_assets_path == source.folder
    )


def _has_checkpoint(config: Any) -> bool:
    checkpoint = checkpoint_of(config)
    if checkpoint.enable and checkpoint.initial_load_path:
        return True
    checkpointing = checkpointing_of(config, config.fault_tolerance)
    found = Lineage(folders_of(checkpointing), checkpointing)
    if config.monarch.enable or config.fault_tolerance.enable:
        return bool(found.steps)
    # TorchTitan by itself reads only the ordinary form, in its own folder.
    return checkpoint.enable and any(Path(config.dump_folder, checkpoint.folder).glob("step-*/.metadata"))
