"""Trains a replica for a few steps, then saves its state or overwrites it, and prints its digests.

Usage: replica_state.py save|load FILE SEED
"""

import json
import sys

from torchtitan_monarch import config_registry
from torchtitan_monarch.adapters.titan import host, patches


def main(action: str, path: str, seed: str) -> None:
    patches.install()
    import torch
    from either_release import Trainer

    from torchtitan_monarch.adapters.titan.upstream import derive
    from torchtitan_monarch.config.schema import FaultToleranceConfig
    from torchtitan_monarch.ft.methods.part import MemberShare
    from torchtitan_monarch.ft.methods.shared_state import SharedState
    from torchtitan_monarch.ft.protocol.outer_rule import FIXED_DEFAULTS
    from torchtitan_monarch.ft.state.digest import digest

    flags = ["--training.steps", "2", "--debug.seed", seed, "--checkpoint.no-enable"]
    trainer = Trainer(host.adapt(derive(config_registry.load("quickstart", flags), Trainer.Config)))
    state = SharedState(
        trainer.model_parts, list(trainer.optimizers), trainer.device, FaultToleranceConfig(num_fragments=2)
    )
    trainer.train()
    for part in state.parts:
        part.take_update()
        average = part.reduce(MemberShare(1.0, 1, lambda tensor: None), has_update=True)
        average.apply(FIXED_DEFAULTS, keep_progress=False)
    live = {block.name: block.groups for block in [state.inner.block(), *(p.block() for p in state.parts)]}

    def flat(groups):
        return [tensor for group in groups for tensor in group]

    def digests():
        inner = digest(flat(live["inner"]), state.device)
        return {"inner": inner, **{part.name: part.digest() for part in state.parts}}

    before = digests()
    if action == "save":
        torch.save({name: [list(group) for group in groups] for name, groups in live.items()}, path)
    else:
        for name, groups in torch.load(path).items():
            for target, source in zip(flat(live[name]), flat(groups), strict=True):
                target.copy_(source)
    print(json.dumps({"before": before, "after": digests()}))
    trainer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
