"""Trains with the stock trainer, once for each job in a JSON argument, and writes `losses.json`.

One process serves every job, since importing TorchTitan takes longer than training these models.
"""

import json
import sys
from pathlib import Path
from unittest import mock

from torchtitan_monarch import config_registry
from torchtitan_monarch.adapters.titan import host


def train(config_name: str, flags: list[str]) -> dict[str, list[float]]:
    config = host.adapt(config_registry.load(config_name, flags))

    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torchtitan.trainer import Trainer

    # The cache would hand this trainer the last one's mesh, which FSDP in torch 2.14 refuses.
    _clear_sharding_prop_cache()
    trainer = Trainer(config)
    losses: dict[str, list[float]] = {"train": [], "validation": []}
    trainer.metrics_processor.log = lambda step, loss, *_, **__: losses["train"].append(loss)
    trainer.metrics_processor.log_validation = lambda loss, step: losses["validation"].append(loss)
    with mock.patch("torchtitan.trainer.time.sleep"):
        trainer.train()
    trainer.close()
    return losses


if __name__ == "__main__":
    results = {name: train(job[0], job[1:]) for name, job in json.loads(sys.argv[1]).items()}

    import torch.distributed as dist

    # With a pipeline, only the last rank has the loss.
    if dist.get_rank() == dist.get_world_size() - 1:
        Path("losses.json").write_text(json.dumps(results))
    dist.destroy_process_group()
