"""Prepares a job's data, once, before the job starts.

The functions fill in the loaders' unset settings, take from a checkpoint what a stored run has fixed about
its data, check the data, tokenize it, and say what is read.
"""

import contextlib
import copy
import os
import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from torch.distributed.checkpoint.api import CheckpointException
from torchtitan.components.tokenizer import BaseTokenizer

from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.adapters.titan.patches.loader_states import read_loader_states
from torchtitan_monarch.adapters.titan.settings import checkpointing_of
from torchtitan_monarch.data import chat_date, files
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint import compatibility
from torchtitan_monarch.recipes.dataloader import LocalTextLoader, is_text_state
from torchtitan_monarch.recipes.indexed import IndexedLoader
from torchtitan_monarch.recipes.mixture import Mixture, has_dated_chats
from torchtitan_monarch.store import cursors, schemas, upgrade
from torchtitan_monarch.store.cursors import StateDict
from torchtitan_monarch.store.folders import Checkpoint, folders_of, inspect
from torchtitan_monarch.store.lineage import Lineage
from torchtitan_monarch.store.tensors import DcpReader

if TYPE_CHECKING:
    from torchtitan_monarch.adapters.titan.config import JobConfig

_OURS = (LocalTextLoader.Config, IndexedLoader.Config)


def with_job_defaults(config: "JobConfig") -> "JobConfig":
    """Return a copy of a job's config in which the loaders' unset settings have the job's values."""
    config = copy.copy(config)
    config.dataloader = _with_defaults(config.dataloader, config)
    if isinstance(getattr(config.validator, "dataloader", None), _OURS):
        config.validator = copy.copy(config.validator)
        config.validator.dataloader = _with_defaults(config.validator.dataloader, config)
    if isinstance(config.dataloader, LocalTextLoader.Config) and config.dataloader.dataset_path is not None:
        _take_files_of_checkpoint(config)
    return config


def _with_defaults(loader: object, config: "JobConfig") -> object:
    if not isinstance(loader, _OURS):
        return loader
    tokens = as_0_4(config).training.num_tokens_per_microbatch_per_dp_rank
    if tokens % _seq_len(config):
        raise ConfigError(
            f"training.num_tokens_per_microbatch_per_dp_rank is {tokens}, and this dataloader reads whole "
            f"rows; make it a multiple of training.max_context_length ({_seq_len(config)})."
        )
    if loader.max_skipped_lines is None:
        loader = replace(loader, max_skipped_lines=config.fault_tolerance.max_skipped_batches)
    if isinstance(loader, IndexedLoader.Config):
        cache_folder = loader.cache_folder
        if cache_folder is None:
            cache_folder = os.path.join(config.dump_folder, "prepared")
        loader = replace(loader, cache_folder=cache_folder, _run_dir=config.dump_folder)
    return loader


def check_training_data(config: "JobConfig", num_shards: int = 1) -> None:
    """Refuse training data that is missing or malformed, or that has its held-out files among it."""
    config = with_job_defaults(config)
    if isinstance(config.dataloader, LocalTextLoader.Config):
        _refuse_held_out_files(config)
    if check := getattr(config.dataloader, "check", None):
        check(num_shards)


def _refuse_held_out_files(config: "JobConfig") -> None:
    """The loader cannot judge this: a validator may read such a folder, and a stored run must go on."""
    selection = config.dataloader.files().selection
    if selection is None or not selection.is_folder:
        return
    held_out = files.held_out_splits(selection)
    if held_out and not _resumes_data(config):
        raise ConfigError(
            f"{config.dataloader.dataset_path} has what looks like held-out data beside the training data "
            f"({selection.names(held_out)}); name the files to train on with a glob."
        )


def prepare_data(config: "JobConfig") -> None:
    """Say what is read and left out. Documents are tokenized here, because no timeout runs yet."""
    lines = [f"data: {line}" for line in _prepare(config.dataloader, config, _num_shards(config))]
    if queries.validator_of(config):
        loader = getattr(config.validator, "dataloader", None)
        own = [f"validation data: {line}" for line in _prepare(loader, config, 1)]
        if not _is_held_out_part(loader, config):
            lines += own
    # Under torchrun every rank of every replica comes here.
    is_later_replica = config.fault_tolerance.enable and config.fault_tolerance.replica_id
    is_first_process = int(os.environ.get("RANK", "0")) == 0 and not is_later_replica
    if config.monarch.enable or is_first_process:
        for line in lines:
            print(line, file=sys.stderr, flush=True)


def _is_held_out_part(loader: object, config: "JobConfig") -> bool:
    return isinstance(loader, _OURS) and replace(loader, split="train") == config.dataloader


def _seq_len(config: "JobConfig") -> int:
    return as_0_4(config).training.max_context_length


def _report_progress(line: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"data: {line}", file=sys.stderr, flush=True)


def _num_shards(config: "JobConfig") -> int:
    monarch = config.monarch
    degrees = config.parallelism
    num_ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if monarch.enable:
        num_ranks = monarch.hosts_per_replica * monarch.procs_per_host
    if monarch.enable or config.fault_tolerance.enable:
        num_ranks *= config.fault_tolerance.num_replicas
    sharing = (
        degrees.tensor_parallel_degree * degrees.pipeline_parallel_degree * degrees.context_parallel_degree
    )
    return num_ranks // sharing


def _prepare(loader: object, config: "JobConfig", num_shards: int) -> list[str]:
    if isinstance(loader, LocalTextLoader.Config):
        return loader.describe(num_shards)
    if not isinstance(loader, IndexedLoader.Config):
        return []
    model_size = queries.vocab_size_of(config)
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
    return loader.prepare(tokenizer, _seq_len(config), _report_progress)


# What a stored run has fixed about its data


def _take_files_of_checkpoint(config: "JobConfig") -> None:
    """Give the text loader the list of files in the checkpoint that the job goes on from, if that has a list.

    A loader that loads the state finds the list there too. But the checks before the start, the validator's
    loader and the loader of a shard that nobody has begun load no state, and must see the same files.
    """
    training = config.dataloader
    # A checkpoint that does not fit is left for the replicas to report.
    with contextlib.suppress(ConfigError, OSError):
        saved = _find_saved_state(config)
        if saved is None or saved.is_excluded or not is_text_state(saved.state):
            return
        own_list = upgrade.own_list_of_files(saved.state["fingerprint"], training.files())
        validation = getattr(config.validator, "dataloader", None)
        if (
            isinstance(validation, LocalTextLoader.Config)
            and validation.dataset_path == training.dataset_path
        ):
            config.validator.dataloader = replace(validation, _own_list=own_list)
        config.dataloader = replace(training, _own_list=own_list)


def _resumes_data(config: "JobConfig") -> bool:
    try:
        saved = _find_saved_state(config)
    except (ConfigError, OSError):  # There are checkpoints, and the replicas report why they do not fit.
        return True
    return saved is not None and not saved.is_excluded


def _take_date_of_checkpoint(config: "JobConfig", tokenizer: BaseTokenizer) -> None:
    """Give the run the chat template's date of the checkpoint that it goes on from.

    The two differ if the checkpoint is another run's, or if its date was not recorded. The replicas would
    find that out too, but they would then tokenize while a timeout runs.
    """
    saved = _find_saved_state(config)
    if saved is None or "next_sample" not in saved.state:
        return
    mixture = Mixture(config.dataloader, tokenizer, _seq_len(config), _report_progress)
    day = mixture.as_saved(saved.state["fingerprint"], saved.other_run_dir).day
    assert day is not None
    chat_date.replace(Path(config.dump_folder), day)


class _SavedState(NamedTuple):
    """A loader's `state_dict()` in the checkpoint that a job goes on from."""

    state: StateDict
    other_run_dir: Path | None
    """The folder of the run that saved the checkpoint, if the job starts from another run's."""

    is_excluded: bool
    """`checkpoint.exclude_from_loading` will have the data start again."""


def _find_saved_state(config: "JobConfig") -> _SavedState | None:
    settings = checkpointing_of(config, config.fault_tolerance)
    candidates = Lineage(folders_of(settings), settings).candidates()
    other_run_dir = None
    if not candidates and settings.initial_path and not settings.is_initial_model_only:
        candidates = [inspect(Path(settings.initial_path))]
        other_run_dir = Path(settings.initial_path).parent.parent
    for checkpoint in candidates:
        try:
            state = _read_loader_state(checkpoint)
        except (Exception, CheckpointException):  # Damage can raise anything, and the replicas pass it over.
            continue
        excluded: Collection[str] = settings.excluded
        if checkpoint.manifest is not None:
            excluded = compatibility.exclusions(
                checkpoint.manifest, settings, is_initial=other_run_dir is not None
            )
        return _SavedState(state, other_run_dir, "dataloader" in excluded)
    return None


def _read_loader_state(checkpoint: Checkpoint) -> StateDict:
    """Return the state of any one shard's loader. All shards' loaders read the same data."""
    manifest = checkpoint.manifest
    if manifest is None:
        return read_loader_states(str(checkpoint.path))
    if manifest.form == "blocks":
        text = (checkpoint.path / schemas.record_file(0)).read_text()
    else:
        text = DcpReader.at(checkpoint.path).read_text(schemas.rank_key(0, "record"))
    for by_place in cursors.decode_record(checkpoint.path, manifest, text).ledger.bookmarks.values():
        for bookmark in filter(None, by_place.values()):  # An empty bookmark marks a shard's end.
            return cursors.decode_cursor(bookmark).loader
    return {}
