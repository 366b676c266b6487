"""One slot's shard of the recipe's data, with a cursor that can be committed and returned to."""

import copy
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.loss import IGNORE_INDEX

from torchtitan_monarch.ft.state.cursor import Cursor, Position

Batch = tuple[dict[str, Any], torch.Tensor]


class SlotDataLoader(BaseDataLoader):
    """Builds the recipe's loader once the slot is known, and again for each jump."""

    def __init__(self, build: Callable[..., Any], num_replicas: int, arguments: dict[str, Any]) -> None:
        self._build = build
        self._num_replicas = num_replicas
        self._arguments = arguments
        self.dp_degree: int = arguments["dp_world_size"]
        self.dp_rank: int = arguments["dp_rank"]
        self.position = Position()
        self._loader: Any = None
        self._iterator: Iterator[Batch] = iter(())
        self._ahead: deque[Batch] = deque()
        self._untouched_at: tuple[int, bytes | None] | None = None
        self._state_at_seek: dict[str, Any] = {}

    def seek(self, slot: int, cursor: bytes | None) -> None:
        """Go to a cursor, or to the start of the slot's shard."""
        if self._untouched_at == (slot, cursor):
            return
        shard = {
            "dp_world_size": self.dp_degree * self._num_replicas,
            "dp_rank": self.dp_degree * slot + self._arguments["dp_rank"],
        }
        self._loader = self._build(**{**self._arguments, **shard})
        self.position = Position()
        if cursor is not None:
            decoded = Cursor.decode(cursor)
            self._loader.load_state_dict(decoded.loader)
            self.position = decoded.position
        self._iterator = iter(self._loader)
        self._ahead.clear()
        self._untouched_at = (slot, cursor)
        self._state_at_seek = self._loader.state_dict()

    def has(self, num_batches: int) -> bool:
        """Read ahead. Except straight after `seek`, `state_dict` counts those batches as taken."""
        self._ahead += itertools.islice(self._iterator, max(0, num_batches - len(self._ahead)))
        return len(self._ahead) >= num_batches

    def skip(self, num_batches: int) -> None:
        tokens = self.position.tokens
        for _ in itertools.islice(self, num_batches):
            self.position = dataclasses.replace(self.position, tokens=tokens)

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        self._untouched_at = None
        batch = self._ahead.popleft() if self._ahead else next(self._iterator)
        self.position = self.position.after(batch[1], int((batch[1] != IGNORE_INDEX).sum()))
        return batch

    def state_dict(self) -> dict[str, Any]:
        return self._state_at_seek if self._untouched_at else self._loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loader.load_state_dict(state_dict)
        self._iterator = iter(self._loader)
        self._ahead.clear()
        self._untouched_at = None


def sharded_by_slot(config: Any, num_replicas: int, snapshot_batches: Callable[[], int]) -> Any:
    """A copy of a dataloader's config that builds a `SlotDataLoader`."""

    def build(self: Any, **arguments: Any) -> SlotDataLoader:
        if "snapshot_every_n_steps" in arguments:
            # Between a loader's snapshots, a jump replays batches.
            arguments["snapshot_every_n_steps"] = snapshot_batches()
        return SlotDataLoader(config.build, num_replicas, arguments)

    proxy = copy.copy(config)
    proxy.__class__ = type(type(config).__name__, (type(config),), {"__slots__": (), "build": build})
    return proxy


def repeat(batch: Batch) -> Iterator[Batch]:
    """Feeds steps whose result is thrown away. The trainer changes the dictionaries it is given."""
    while True:
        yield dict(batch[0]), batch[1]
