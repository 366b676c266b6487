"""What is done for our loaders once for a job, before it starts."""

import contextlib
import copy
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException
from torchtitan.components.tokenizer import BaseTokenizer

from torchtitan_monarch.adapters.titan import layout
from torchtitan_monarch.adapters.titan.patches.loader_states import read_loader_states
from torchtitan_monarch.adapters.titan.settings import checkpointing_of
from torchtitan_monarch.data import chat_date
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.recipes.indexed import IndexedLoader
from torchtitan_monarch.recipes.mixture import Mixture, has_dated_chats
from torchtitan_monarch.store.folders import folders_of
from torchtitan_monarch.store.lineage import Lineage, initial_checkpoint

_OURS = (LocalTextLoader.Config, IndexedLoader.Config)


def with_job_defaults(config: Any) -> Any:
    """A copy of a job's config in which the loaders' unset settings have the job's values."""
    config = copy.copy(config)
    config.dataloader = _with_defaults(config.dataloader, config)
    if isinstance(getattr(config.validator, "dataloader", None), _OURS):
        config.validator = copy.copy(config.validator)
        config.validator.dataloader = _with_defaults(config.validator.dataloader, config)
    return config


def _with_defaults(loader: Any, config: Any) -> Any:
    if isinstance(loader, _OURS) and (tokens := layout.batch_tokens(config)) % layout.seq_len_of(config):
        raise ConfigError(
            f"training.num_tokens_per_microbatch_per_dp_rank is {tokens}, and this dataloader reads whole "
            f"rows; make it a multiple of training.max_context_length ({layout.seq_len_of(config)})."
        )
    if isinstance(loader, _OURS) and loader.max_skipped_lines is None:
        loader = replace(loader, max_skipped_lines=config.fault_tolerance.max_skipped_batches)
    if isinstance(loader, IndexedLoader.Config) and loader.cache_folder is None:
        loader = replace(loader, cache_folder=os.path.join(config.dump_folder, "prepared"))
    if isinstance(loader, IndexedLoader.Config):
        loader = replace(loader, _run_dir=config.dump_folder)
    return loader


def prepare_data(config: Any) -> None:
    """Say what is read and left out, and tokenize here, where no timeout runs, what needs it."""
    lines = [f"data: {line}" for line in _prepare(config.dataloader, config, _num_shards(config))]
    if layout.validator_of(config):
        loader = getattr(config.validator, "dataloader", None)
        own = [f"validation data: {line}" for line in _prepare(loader, config, 1)]
        is_held_out = isinstance(loader, _OURS) and replace(loader, split="train") == config.dataloader
        lines += [] if is_held_out else own
    # Under torchrun every rank of every replica comes here.
    is_later_replica = config.fault_tolerance.enable and config.fault_tolerance.replica_id
    if config.monarch.enable or not (int(os.environ.get("RANK", "0")) or is_later_replica):
        for line in lines:
            print(line, file=sys.stderr, flush=True)


def _report_progress(line: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"data: {line}", file=sys.stderr, flush=True)


def _num_shards(config: Any) -> int:
    monarch, degrees = config.monarch, config.parallelism
    num_ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if monarch.enable:
        num_ranks = monarch.hosts_per_replica * monarch.procs_per_host
    if monarch.enable or config.fault_tolerance.enable:
        num_ranks *= config.fault_tolerance.num_replicas
    sharing = (
        degrees.tensor_parallel_degree * degrees.pipeline_parallel_degree * degrees.context_parallel_degree
    )
    return num_ranks // sharing


def _prepare(loader: Any, config: Any, num_shards: int) -> list[str]:
    if isinstance(loader, LocalTextLoader.Config):
        return loader.describe(num_shards)
    if not isinstance(loader, IndexedLoader.Config):
        return []
    model_size = getattr(layout.model_of(config), "vocab_size", None)
    if model_size is not None and (loader.vocab_size or 0) > model_size:
        raise ConfigError(
            f"dataloader.vocab_size is {loader.vocab_size:,} and the model has only {model_size:,} tokens; "
            "use a model that fits the data."
        )
    try:
        tokenizer = config.tokenizer.build(tokenizer_path=config.hf_assets_path)
    except FileNotFoundError:  # A controller on another host need not have the tokenizer.
        return [*loader.describe(), "the replicas check and prepare these, since this host has no tokenizer"]
    if loader is config.dataloader and has_dated_chats(loader, tokenizer):
        # A checkpoint that does not fit is left for the replicas to report.
        with contextlib.suppress(ConfigError, OSError):
            _take_date_of_checkpoint(config, tokenizer)
    return loader.prepare(tokenizer, layout.seq_len_of(config), _report_progress)


def _take_date_of_checkpoint(config: Any, tokenizer: BaseTokenizer) -> None:
    """Give the run the chat template's date of the checkpoint that it goes on from.

    The two differ if the checkpoint is another run's, or release 2's from another time zone. The replicas
    would find that out too, but they would then tokenize while a timeout runs.
    """
    checkpointing = checkpointing_of(config, config.fault_tolerance)
    checkpoint = next(iter(Lineage(folders_of(checkpointing), checkpointing).candidates()), None)
    saved_by = None
    if checkpoint is None and not checkpointing.is_initial_model_only:
        checkpoint = initial_checkpoint(checkpointing)
        saved_by = checkpoint.path.parent.parent if checkpoint else None
    if checkpoint is None or checkpoint.manifest is None or checkpoint.manifest.form != "dcp":
        return
    try:
        fingerprint = read_loader_states(str(checkpoint.path)).get("fingerprint")
    except (Exception, CheckpointException):  # Damage can raise anything, and the replicas pass it over.
        return
    if fingerprint is not None:
        mixture = Mixture(config.dataloader, tokenizer, layout.seq_len_of(config), _report_progress)
        day = mixture.as_saved(fingerprint, saved_by).day
        assert day is not None
        chat_date.replace(Path(config.dump_folder), day)
