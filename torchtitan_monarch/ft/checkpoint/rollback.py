"""The `rollback` command's part in the checkpoint folders. Nothing here imports torch."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint import lineage
from torchtitan_monarch.ft.checkpoint.folder import SET_ASIDE, Checkpoint, folders_of
from torchtitan_monarch.ft.checkpoint.lineage import Lineage, Rollback
from torchtitan_monarch.ft.checkpoint.stalls import note_progress
from torchtitan_monarch.ft.protocol.spans import Span, Spans
from torchtitan_monarch.ft.settings import Checkpointing
from torchtitan_monarch.observe.events import integer, items, read_events

REPLACED = "Another rollback has taken this one's place; `status` shows where the run is."


def find_target(config: Checkpointing, step: int) -> Checkpoint:
    """Reads every byte of the checkpoint, whatever its size."""
    damage = []
    for each in checkpoints_at(config, step):
        if not (problem := each.find_damage()):
            return each
        damage.append(f"{each.path} is damaged ({problem})")
    raise ConfigError(f"{damage[0]}; name another step.")


def checkpoints_at(config: Checkpointing, step: int) -> list[Checkpoint]:
    """Raises `ConfigError` if there is none."""
    folders = folders_of(config)
    found, root = Lineage(folders, config), folders[0].root
    if named := found.at_step(step):
        return named
    if aside := next(root.glob(f"{SET_ASIDE}/*/step-{step}"), None):
        raise ConfigError(f"Step {step} has been set aside. To go on from it, move {aside} back into {root}.")
    if steps := found.steps:
        raise ConfigError(f"There is no checkpoint of step {step}; {root} has steps {steps}.")
    hint = "" if config.saves else " The job saves only when asked to, because checkpoint.enable is off."
    raise ConfigError(f"There is no checkpoint in {root} to go back to.{hint}")


def data_after(config: Checkpointing, step: int) -> Spans:
    """Each shard up to the furthest that the present history has read it since that step."""
    epoch, commits = 0, list[tuple[int, list[list[int]]]]()
    for event in read_events(config.run_dir):
        note_progress()
        its_epoch, its_step = integer(event, "epoch") or 0, integer(event, "step") or 0
        if event["event"] != "commit" or its_epoch < epoch:
            continue
        if its_epoch > epoch:
            epoch, commits = its_epoch, [commit for commit in commits if commit[0] < its_step]
        if its_step > step:
            commits.append((its_step, items(event, "data")))
    ends: dict[int, int] = {}
    for shard, _, end in (span for _, spans in commits for span in spans):
        ends[shard] = max(end, ends.get(shard, 0))
    if not ends:
        raise ConfigError(f"The run's events name no data after step {step}; leave out --skip-data.")
    return tuple(Span(shard, 0, end) for shard, end in sorted(ends.items()))


def state_of(config: Checkpointing, id: str) -> Literal["absent", "ordered", "carried out"]:
    """Only the last order is kept, so one that another has followed is absent."""
    found = Lineage(folders_of(config), config)
    if found.rollback is not None:
        return "ordered" if found.rollback.id == id else "absent"
    return "carried out" if found.fork.rollback and found.fork.rollback.id == id else "absent"


def order(config: Checkpointing, step: int, skipped: Spans, id: str | None = None) -> Callable[[], None]:
    """Leave word for the run's next start from disk. Returns what takes that back."""
    folders = folders_of(config)
    earlier = Lineage(folders, config).rollback
    new = Rollback(
        id=id or secrets.token_hex(4), step=step, skipped=skipped, after_epoch=folders[0].epochs.last
    )
    lineage.write_rollback(folders[0], new)
    return lambda: lineage.write_rollback(folders[0], earlier)


def carry_out(config: Checkpointing, target: Checkpoint) -> list[tuple[Checkpoint, Path]]:
    """For a stopped run: open an epoch at the order's target, as a replica would. Returns what was set aside.

    The claim also keeps a replica that has outlived its job from publishing the old branch.
    """
    folders, name = folders_of(config), secrets.token_hex(4)
    lineage.restore_claims(folders)
    epoch = max(folder.epochs.last for folder in folders) + 1
    while last := lineage.open_epoch(folders, epoch, name):
        epoch = last + 1
    found = Lineage(folders, config)
    fork = found.fork_at(epoch, target.step, target.epoch if target.manifest else None, target)
    return found.follow(fork)
