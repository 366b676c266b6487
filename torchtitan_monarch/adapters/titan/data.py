"""The recipe's dataloader, built for whichever shards the ledger deals to this replica."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torchtitan_monarch.adapters.titan import patches
from torchtitan_monarch.adapters.titan.patches import private
from torchtitan_monarch.adapters.titan.upstream import BaseDataLoader, DataloaderExhaustedError
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.replica.feed import Feed
from torchtitan_monarch.ft.replica.readers import Batch
from torchtitan_monarch.ft.state.cursor import Position, bookmark_of, loader_state_in

batches = patches.of_this_release("batches")


class AssignedDataLoader(BaseDataLoader):
    """What the trainer gets in place of the recipe's loader. The ledger holds the place in the data."""

    feed: Feed

    def __init__(self, config: Any, arguments: dict[str, Any]) -> None:
        self._config = config
        self._arguments = arguments
        self.is_indexed: bool = getattr(config, "is_indexed", False)
        self.is_endless: bool = self.is_indexed or getattr(
            config, "infinite", getattr(config, "repeat", False)
        )
        """Or its end is known beforehand."""

        self.dp_degree: int = arguments["dp_world_size"]
        self.dp_rank: int = arguments["dp_rank"]
        self.num_rows: int = batches.shape_of(arguments)[0]
        self.on_skip: Callable[[str], None] = lambda detail: None
        """Told of each line that our own loader leaves out."""

    @property
    def position(self) -> Position:
        return self.feed.position

    def build(self, shard: int, num_shards: int) -> Any:
        place = {
            "dp_world_size": self.dp_degree * num_shards,
            "dp_rank": self.dp_degree * shard + self.dp_rank,
        }
        told = {"on_skip": self.on_skip} if hasattr(self._config, "max_skipped_lines") else {}
        loader = batches.build_loader(self._config, {**self._arguments, **place, **told})
        return _Pairs(loader, self.num_rows if self.is_indexed else None)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return batches.from_pair(next(self.feed))

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class _Pairs:
    """A recipe's loader, as the runtime reads it. Its threads end when the runtime lets go of it."""

    def __init__(self, loader: Any, num_rows: int | None) -> None:
        self._loader, self._num_rows = loader, num_rows
        if close := getattr(loader, "close", None):
            weakref.finalize(self, close).atexit = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Batch]:
        try:
            for batch in self._loader:
                yield batches.to_pair(batch, self._num_rows)
        except DataloaderExhaustedError:  # A loader may also end its data in this way.
            return


def dealt(config: Any, snapshot_batches: Callable[[], int]) -> Any:
    """A copy of a dataloader's config that builds a `AssignedDataLoader`."""

    def build(self: Any, **arguments: Any) -> AssignedDataLoader:
        if "snapshot_every_n_steps" in arguments:
            # Between a loader's snapshots, a jump replays batches.
            arguments["snapshot_every_n_steps"] = snapshot_batches()
        return AssignedDataLoader(config, arguments)

    return private.building_with(config, build)


def first_batch(loader: Any) -> Batch:
    batch = next(iter(loader), None)
    if batch is None:
        raise ConfigError("A replica's shard of the data is less than one batch; use more data.")
    loader_state_in(bookmark_of(loader.state_dict(), 1))  # So that a state that cannot travel is refused now.
    return batch


def repeat(batch: Batch) -> Iterator[Any]:
    """Feeds steps whose result is thrown away."""
    while True:
        yield batches.from_pair(batch)
