"""The recipe's data in a job: its dataloader, built for whichever shards are assigned, and its batch size."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, cast

from torchtitan_monarch.adapters.titan import compat, installed
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.adapters.titan.patches import private
from torchtitan_monarch.adapters.titan.upstream import BaseDataLoader, DataloaderExhaustedError, Trainer
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.replica.readers import Batch, Cutter
from torchtitan_monarch.ft.state.cursor import Position, bookmark_of, loader_state_in

if TYPE_CHECKING:
    from torchtitan.components.data import TrainingMicrobatch

    from torchtitan_monarch.adapters.session import Session
    from torchtitan_monarch.ft.replica.feed import Feed

batches = installed.batches


class AssignedDataLoader(BaseDataLoader):
    """Stands in for the recipe's dataloader, and yields the microbatches that the session has read.

    A recipe's loader reads one fixed shard, but a replica takes over others' shards as they come and go. So
    this class keeps the loader's config, and the session builds a loader for each shard that it is assigned.
    It has no state of its own, since the ledger holds the place in the data.
    """

    def __init__(self, config: BaseDataLoader.Config, arguments: dict[str, object]) -> None:
        """`arguments` are those with which the trainer would have built the recipe's loader."""
        self._config = config
        self._arguments = arguments
        self._on_skip: Callable[[str], None] = lambda detail: None
        self.is_indexed: bool = getattr(config, "is_indexed", False)
        self.dp_degree = cast(int, arguments["dp_world_size"])
        self.dp_rank = cast(int, arguments["dp_rank"])
        self.num_rows = batches.shape_of(arguments)[0]

    def read_from(
        self, session: Session, sample: Batch, on_skip: Callable[[str], None], cutter: Cutter | None
    ) -> Feed:
        """Open the session's feed. `on_skip` is told of each line that our own loader leaves out."""
        repeats = getattr(self._config, "infinite", getattr(self._config, "repeat", False))
        self._session = session
        self._on_skip = on_skip
        # The end of indexed data is known beforehand, so no rank has to watch for it.
        is_endless = self.is_indexed or repeats
        return session.open_feed(
            self.build, sample, first_row=self.dp_rank * self.num_rows, is_endless=is_endless, cutter=cutter
        )

    @property
    def position(self) -> Position:
        return self._session.position

    def build(self, shard: int, num_shards: int) -> ShardLoader:
        """Build the recipe's loader for this rank's part of a shard."""
        arguments = for_shard(self._arguments, shard, num_shards)
        if hasattr(self._config, "max_skipped_lines"):
            arguments["on_skip"] = self._on_skip
        loader = batches.build_loader(self._config, arguments)
        return ShardLoader(loader, self.num_rows if self.is_indexed else None)

    def __iter__(self) -> Iterator[TrainingMicrobatch]:
        return self

    def __next__(self) -> TrainingMicrobatch:
        return batches.from_pair(self._session.next_batch())

    def state_dict(self) -> dict[str, object]:
        return {}

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        pass


class ShardLoader:
    """Gives the replica's feed a recipe's loader, with each microbatch as a pair of inputs and labels.

    The loader's threads end when the feed lets go of this object.
    """

    def __init__(self, loader: BaseDataLoader, num_rows: int | None) -> None:
        self.inner = loader
        self._num_rows = num_rows
        if close := getattr(loader, "close", None):
            weakref.finalize(self, close).atexit = False

    def __getattr__(self, name: str) -> object:
        """Pass on the further methods that an indexed loader has."""
        return getattr(self.inner, name)

    def __iter__(self) -> Iterator[Batch]:
        try:
            for microbatch in self.inner:
                yield batches.to_pair(microbatch, self._num_rows)
        except DataloaderExhaustedError:  # A loader may also end its data in this way.
            return

    def state_dict(self) -> dict[str, object]:
        return self.inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        self.inner.load_state_dict(state_dict)


def for_shard(arguments: Mapping[str, object], shard: int, num_shards: int) -> dict[str, object]:
    """Return a loader's arguments as they would be in plain TorchTitan, with every replica's ranks."""
    dp_degree = cast(int, arguments["dp_world_size"])
    dp_rank = cast(int, arguments["dp_rank"])
    return {**arguments, "dp_world_size": dp_degree * num_shards, "dp_rank": dp_degree * shard + dp_rank}


def assigned(config: BaseDataLoader.Config, snapshot_batches: Callable[[], int]) -> BaseDataLoader.Config:
    """Return a copy of a dataloader's config that builds an `AssignedDataLoader`."""

    def build(**arguments: object) -> AssignedDataLoader:
        if "snapshot_every_n_steps" in arguments:
            # Between a loader's snapshots, a jump replays batches.
            arguments["snapshot_every_n_steps"] = snapshot_batches()
        return AssignedDataLoader(config, arguments)

    return private.building_with(config, build)


def first_batch(loader: ShardLoader) -> Batch:
    """Read one batch, and refuse now a loader that has none or whose state cannot travel with a commit."""
    batch = next(iter(loader), None)
    if batch is None:
        raise ConfigError("A replica's shard of the data is less than one batch; use more data.")
    loader_state_in(bookmark_of(loader.state_dict(), 1))
    return batch


def repeat(batch: Batch) -> Iterator[TrainingMicrobatch]:
    """Yield the batch for ever, for steps whose result is thrown away."""
    while True:
        yield batches.from_pair(batch)


def check_batch_and_bounds(config: Trainer.Config, settings: FaultToleranceConfig, dp_degree: int) -> None:
    """Refuse a global batch that the replicas cannot share, and a bound that the loader cannot keep."""
    step_tokens = compat.as_0_4(config).training.num_tokens_per_train_step
    unit = queries.pass_tokens(config) * dp_degree
    other_fix = ""
    if not settings.keeps_global_batch:
        unit *= settings.num_replicas
        other_fix = ", or set fault_tolerance.enable_constant_global_batch for uneven shares"
    if step_tokens > 0 and step_tokens % unit:
        key = compat.installed_key("training.num_tokens_per_train_step")
        raise ConfigError(
            f"{key} ({compat.shown_batch_size(config, step_tokens)}) is shared by all "
            f"{settings.num_replicas} replicas; make it a multiple of "
            f"{compat.shown_batch_size(config, unit)}{other_fix}."
        )
    if settings.max_epochs is not None and not getattr(config.dataloader, "is_indexed", False):
        raise ConfigError(
            "fault_tolerance.max_epochs needs an indexed dataloader, and this one is a stream of unknown "
            "length. Set fault_tolerance.max_tokens, or dataloader.infinite = false for one pass."
        )


def take_share(config: Trainer.Config, settings: FaultToleranceConfig, dp_degree: int) -> int | None:
    """Replace the config's global batch, which is for all replicas, with the largest replica's share.

    Return the passes that all replicas together take in a step, or None if the config sets no global batch.
    """
    training = compat.as_0_4(config).training
    job_tokens = training.num_tokens_per_train_step
    if job_tokens <= 0:
        return None
    pass_tokens = queries.pass_tokens(config) * dp_degree
    num_passes = math.ceil(job_tokens / (pass_tokens * settings.num_replicas))
    training.num_tokens_per_train_step = num_passes * pass_tokens
    return job_tokens // pass_tokens


def data_spec_of(
    trainer: Trainer, settings: FaultToleranceConfig, loader: ShardLoader, job_passes: int | None
) -> DataSpec:
    """Describe the trainer's data and batch for the job's rules. `loader` is that of any shard."""
    data: AssignedDataLoader = trainer.dataloader
    passes = trainer.gradient_accumulation_steps
    pass_tokens = queries.pass_tokens(trainer.config) * data.dp_degree
    return DataSpec(
        num_shards=1 if data.is_indexed else settings.num_replicas,
        is_indexed=data.is_indexed,
        samples_per_epoch=loader.inner.samples_per_epoch if data.is_indexed else 0,
        epochs=_epochs(loader, settings.max_epochs) if data.is_indexed else None,
        batch_size=data.num_rows * data.dp_degree if data.is_indexed else 1,
        batches_per_pass=queries.batches_per_pass(trainer.config),
        pass_tokens=pass_tokens,
        passes=passes,
        global_passes=settings.num_replicas * passes if job_passes is None else job_passes,
        is_global_batch_set=job_passes is not None,
        turn_steps=settings.shard_turn_steps,
        max_tokens=settings.max_tokens,
        is_bounded=settings.is_bounded_by_data,
    )


def _epochs(loader: ShardLoader, max_epochs: float | None) -> float | None:
    if loader.inner.num_samples is None:
        return max_epochs
    if max_epochs is not None and max_epochs > 1:
        raise ConfigError(
            f"fault_tolerance.max_epochs is {max_epochs:g}, but the data ends after one pass; "
            "set dataloader.infinite = true."
        )
    return max_epochs or 1
