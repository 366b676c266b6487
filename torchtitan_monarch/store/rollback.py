"""The `rollback` command's part in the checkpoint folders.

A rollback has two halves. `order` writes the order into the folder, and the run's next start from disk
carries it out: a live job's replicas do so, and for a stopped run the command calls `carry_out` itself.
"""

import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store import lineage
from torchtitan_monarch.store.folders import SET_ASIDE, Checkpoint, folders_of, open_epoch
from torchtitan_monarch.store.lineage import Lineage
from torchtitan_monarch.store.schemas import RollbackOrder, StoredRange
from torchtitan_monarch.store.settings import CheckpointSettings

REPLACED = "Another rollback has taken this one's place; `status` shows where the run is."


def find_target(config: CheckpointSettings, step: int) -> Checkpoint:
    """Return a sound checkpoint of that step. This reads every byte of it, whatever its size."""
    damage = []
    for checkpoint in checkpoints_at(config, step):
        problem = checkpoint.find_damage()
        if not problem:
            return checkpoint
        damage.append(f"{checkpoint.path} is damaged ({problem})")
    raise ConfigError(f"{damage[0]}; name another step.")


def checkpoints_at(config: CheckpointSettings, step: int) -> list[Checkpoint]:
    """Return that step's checkpoints, unchecked. Raises `ConfigError` if there is none."""
    folders = folders_of(config)
    found = Lineage(folders, config)
    root = folders[0].root
    if named := found.at_step(step):
        return named
    if aside := next(root.glob(f"{SET_ASIDE}/*/step-{step}"), None):
        raise ConfigError(f"Step {step} has been set aside. To go on from it, move {aside} back into {root}.")
    if steps := found.steps:
        raise ConfigError(f"There is no checkpoint of step {step}; {root} has steps {steps}.")
    hint = "" if config.saves else " The job saves only when asked to, because checkpoint.enable is off."
    raise ConfigError(f"There is no checkpoint in {root} to go back to.{hint}")


def state_of(config: CheckpointSettings, id: str) -> Literal["absent", "ordered", "carried out"]:
    """Return what has become of an order. Only the last order is kept, so any earlier order is absent."""
    found = Lineage(folders_of(config), config)
    if found.rollback is not None:
        return "ordered" if found.rollback.id == id else "absent"
    return "carried out" if found.fork.rollback and found.fork.rollback.id == id else "absent"


def order(
    config: CheckpointSettings, step: int, skipped: Iterable[tuple[int, int, int]], id: str | None = None
) -> Callable[[], None]:
    """Order the run's next start from disk to go back to that step. Return a function that undoes this.

    `skipped` has the shard, start and end of each range of the data that the run is to leave out.
    """
    folders = folders_of(config)
    earlier = Lineage(folders, config).rollback
    new = RollbackOrder(
        id=id or secrets.token_hex(4),
        step=step,
        skipped=tuple(StoredRange(shard, start, end) for shard, start, end in skipped),
        after_epoch=folders[0].epochs.last,
    )
    lineage.write_rollback(folders[0], new)
    return lambda: lineage.write_rollback(folders[0], earlier)


def carry_out(config: CheckpointSettings, target: Checkpoint) -> list[tuple[Checkpoint, Path]]:
    """Open an epoch of a stopped run at the order's target, as a replica would. Return what was set aside.

    The claim also keeps a replica that has outlived its job from publishing the old branch.
    """
    folders = folders_of(config)
    claimant = secrets.token_hex(4)
    lineage.restore_claims(folders)
    epoch = max(folder.epochs.last for folder in folders) + 1
    while last := open_epoch(folders, epoch, claimant):
        epoch = last + 1
    found = Lineage(folders, config)
    fork = found.fork_at(epoch, target.step, target.epoch if target.manifest else None, target)
    return found.follow(fork)
