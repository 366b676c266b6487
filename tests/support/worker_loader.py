"""A user's own loader for `tally_recipe`, with torchdata's workers. It is for TorchTitan 0.3."""

import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from tally_recipe import SEQ_LEN, TallyTrainer, ids_of
from torch.utils.data import IterableDataset, get_worker_info
from torchtitan.components.dataloader import ParallelAwareDataloader

_builds_by_shard = Counter()


class _Samples(IterableDataset):
    """Ranks get runs of unequal length, and a rank's workers take its samples in turn."""

    def __init__(self, num_samples, rank, num_ranks):
        bounds = [round(num_samples * (n / num_ranks) ** 1.3) for n in (rank, rank + 1)]
        self._own, self._num_read = range(*bounds), 0

    def __iter__(self):
        worker = get_worker_info()
        for sample in (self._own[worker.id :: worker.num_workers] if worker else self._own)[self._num_read :]:
            self._num_read += 1
            ids = torch.tensor([0, *ids_of(sample)])
            yield {"input": ids[:-1], "positions": torch.arange(SEQ_LEN)}, ids[1:]

    def state_dict(self):
        return {"num_read": self._num_read}

    def load_state_dict(self, state):
        self._num_read = state["num_read"]


class OwnLoader(ParallelAwareDataloader):
    @dataclass(kw_only=True, slots=True)
    class Config(ParallelAwareDataloader.Config):
        num_samples: int = 0

    def __init__(self, config, *, dp_world_size, dp_rank, local_batch_size, snapshot_every_n_steps=1, **_):
        _builds_by_shard[dp_rank] += 1
        super().__init__(
            _Samples(config.num_samples, dp_rank, dp_world_size),
            dp_rank=dp_rank,
            dp_world_size=dp_world_size,
            batch_size=local_batch_size,
            num_workers=config.num_workers,
            snapshot_every_n_steps=snapshot_every_n_steps,
        )


class BuildLoggingTrainer(TallyTrainer):
    """Each step adds its batch's place, and that shard's builds so far, to the file `steps-PID.jsonl`."""

    @dataclass(kw_only=True, slots=True)
    class Config(TallyTrainer.Config):
        pass

    def forward_backward_step(self, **inputs):
        if self.replica:
            [(shard, batch, _)] = self.replica._feed.at_stake
            num_fed = self.dataloader.position.batches
            step = {"num_fed": num_fed, "shard": shard, "batch": batch, "builds": _builds_by_shard[shard]}
            with Path(f"steps-{os.getpid()}.jsonl").open("a") as file:
                print(json.dumps(step), file=file)
        return super().forward_backward_step(**inputs)
