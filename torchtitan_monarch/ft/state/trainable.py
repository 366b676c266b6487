"""Which weights a script or a recipe trains, where that changes in mid-run.

A script unfreezes a layer at some step, and a replica that replaces another never takes that step. So the
changes are state, like the weights: they travel with each sync, each heal and each checkpoint.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from msgspec import Struct
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.state import added_groups, tensors
from torchtitan_monarch.ft.state.inner import create_state


class Switch(NamedTuple):
    """A switch is the last change of a weight's `requires_grad`."""

    step: int
    requires_grad: bool


class GroupChange(Struct, frozen=True):
    """A group change names the weights that were put into one parameter group of an optimizer."""

    optimizer: int
    index: int | None
    """The place of a group that was there from the start. None for a group from `add_param_group`."""

    names: tuple[str, ...]
    options: dict[str, object] = {}


class TrainingChanges(Struct, frozen=True):
    """The changes tell other replicas which weights were frozen, unfrozen or added. Most runs have none."""

    switches: dict[str, Switch] = {}
    groups: tuple[GroupChange, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.switches or self.groups)


class Additions(Struct, frozen=True):
    """The additions name the weights that commits have added to the shared state since the start."""

    synced: tuple[str, ...] = ()
    """The weights that were frozen at the start, and are now synced."""

    optimized: tuple[str, ...] = ()
    """The weights that had no optimizer state at the start, and now have some."""

    def plus(self, synced: set[str], optimized: set[str]) -> "Additions":
        return Additions(
            tuple(sorted(synced.union(self.synced))), tuple(sorted(optimized.union(self.optimized)))
        )


@dataclass(frozen=True)
class Agreement:
    """An agreement merges the changes of a sync's senders. Every member computes the same agreement."""

    changes: TrainingChanges
    frozen: set[str]
    """The weights that no sender has trained since their last sync. The commit must not move them."""


def merge(all_changes: Iterable[TrainingChanges]) -> TrainingChanges:
    """Take each weight's latest switch, and every group. Where two are as recent, the first counts."""
    switches: dict[str, Switch] = {}
    groups: dict[tuple[str, ...], GroupChange] = {}
    for changes in all_changes:
        for name, switch in changes.switches.items():
            if name not in switches or switch.step > switches[name].step:
                switches[name] = switch
        for group in changes.groups:
            groups.setdefault(group.names, group)
    return TrainingChanges(switches, tuple(groups.values()))


class TrainableWeights:
    """A script may freeze and unfreeze weights at any step, and every replica must end up doing the same.

    `notice` finds this replica's own changes, and `adopt` repeats those of other replicas.

    Only the training thread changes anything. Other threads read `changes`, and call `agree`.
    """

    def __init__(
        self,
        weights: Mapping[str, torch.Tensor],
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[LRScheduler],
        current_step: Callable[[], int],
    ) -> None:
        self.weights = weights
        self.frozen_at_start = {name for name, weight in weights.items() if not weight.requires_grad}
        self.changes = TrainingChanges()
        """This is replaced and never changed, so any thread may read it."""

        self._optimizers = optimizers
        self._schedulers = schedulers
        self._current_step = current_step
        self._names = {id(weight): name for name, weight in weights.items()}
        self._sizes_at_start = self._group_sizes()
        self._optimized_at_start = self._optimized()
        self._with_state: set[str] = set()

    def relative_size(self) -> float:
        """Return the number of elements that are trained now, as a multiple of those at the start."""
        if not self.changes.switches:
            return 1.0
        sizes = {name: weight.numel() for name, weight in self.weights.items()}
        at_start = sum(size for name, size in sizes.items() if name not in self.frozen_at_start)
        now = sum(size for name, size in sizes.items() if self._was_trained(name))
        return now / max(at_start, 1)

    def frozen_shard_sizes(self) -> dict[str, int]:
        """Return the size of this rank's shard of each weight that was frozen at the start, by name."""
        return {name: tensors.local(self.weights[name]).numel() for name in sorted(self.frozen_at_start)}

    def unfrozen_in(self, changes: TrainingChanges) -> list[str]:
        """Return the weights that were frozen at the start, and that these changes have ever unfrozen."""
        return sorted(changes.switches.keys() & self.frozen_at_start)

    def agree(self, sent: Mapping[int, TrainingChanges], *, frozen_by: int | None) -> Agreement:
        """Merge the senders' changes, and find the weights that all of them have frozen by that step.

        With None, a weight that was frozen at any step counts.
        """
        merged = merge(sent.values())

        def is_frozen(name: str, changes: TrainingChanges) -> bool:
            switch = changes.switches.get(name)
            if switch is None:
                return name in self.frozen_at_start
            return not switch.requires_grad and (frozen_by is None or switch.step <= frozen_by)

        frozen = {name for name in merged.switches if all(is_frozen(name, each) for each in sent.values())}
        return Agreement(merged, frozen)

    def newly_optimized(self, changes: TrainingChanges) -> set[str]:
        """Return the weights that get an optimizer's state through these changes."""
        unfrozen = changes.switches.keys() & self.frozen_at_start
        put_in = {name for group in changes.groups for name in group.names}
        return (unfrozen & self._optimized_at_start) | (put_in & self.weights.keys())

    def notice(self) -> None:
        """Bring `changes` up to date with what the script has done."""
        switches = self.changes.switches
        new = {}
        for name, weight in self.weights.items():
            # A weight that was unfrozen only for a pass has a gradient, which the optimizer will apply.
            was_unfrozen_unseen = (
                name in self.frozen_at_start and name not in switches and weight.grad is not None
            )
            if weight.requires_grad != self._was_trained(name) or was_unfrozen_unseen:
                # The step goes back when work is dropped, and the switch must still count as the latest.
                step = max(self._current_step(), switches[name].step if name in switches else 0)
                new[name] = Switch(step, weight.requires_grad)
        if new or self._group_sizes() != self._sizes_at_start:
            self.changes = TrainingChanges(switches | new, self._describe_groups())

    def adopt(self, changes: TrainingChanges, *, with_options: bool = False) -> None:
        """Make the changes that this replica lacks. `with_options` copies added groups' rates too."""
        self.notice()
        own = {name: switch for name, switch in changes.switches.items() if name in self.weights}
        switches = merge([self.changes, TrainingChanges(own)]).switches
        for name, switch in switches.items():
            self.weights[name].requires_grad_(switch.requires_grad)
        for group in changes.groups:
            self._adopt_group(group, with_options)
        self.changes = TrainingChanges(switches, self._describe_groups())
        self.create_state()

    def create_state(self) -> None:
        """Have the optimizers make the state of new weights, so that a heal or a load has tensors to fill."""
        names = self.newly_optimized(self.changes) - self._with_state
        if not names:
            return
        for optimizer in self._optimizers:
            create_state(optimizer, [self.weights[name] for name in names])
        self._with_state |= names

    def _was_trained(self, name: str) -> bool:
        switch = self.changes.switches.get(name)
        return name not in self.frozen_at_start if switch is None else switch.requires_grad

    def _group_sizes(self) -> list[list[int]]:
        return [[len(group["params"]) for group in each.param_groups] for each in self._optimizers]

    def _optimized(self) -> set[str]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        held = {id(weight) for group in groups for weight in group["params"]}
        return {name for key, name in self._names.items() if key in held}

    def _describe_groups(self) -> tuple[GroupChange, ...]:
        found = []
        for number, optimizer in enumerate(self._optimizers):
            sizes = self._sizes_at_start[number]
            schedulers = [each for each in self._schedulers if each.optimizer is optimizer]
            added_groups.take_over(optimizer, schedulers, len(sizes))
            for index, group in enumerate(optimizer.param_groups):
                if index >= len(sizes):
                    names = self._names_of(group["params"])
                    found.append(GroupChange(number, None, names, added_groups.options_of(group)))
                elif len(group["params"]) > sizes[index]:
                    added_groups.drop_duplicates(group)
                    found.append(GroupChange(number, index, self._names_of(group["params"][sizes[index] :])))
        return tuple(found)

    def _names_of(self, weights: Sequence[torch.Tensor]) -> tuple[str, ...]:
        if any(id(weight) not in self._names for weight in weights):
            raise ConfigError(
                "The optimizer was given weights that the model did not have at the start, which cannot be "
                "synced. Build them with the model, and keep them frozen until they are wanted."
            )
        return tuple(self._names[id(weight)] for weight in weights)

    def _adopt_group(self, change: GroupChange, with_options: bool) -> None:
        names = [name for name in change.names if name in self.weights]
        if not names:  # They are on another stage of a pipeline.
            return
        optimized = self._optimized()
        missing = {name: self.weights[name] for name in names if name not in optimized}
        # A run that is resumed with other stages may have fewer optimizers on a rank.
        number = min(change.optimizer, len(self._optimizers) - 1)
        optimizer = self._optimizers[number]
        if change.index is not None:
            added_groups.extend(optimizer.param_groups[change.index], missing)
            return
        for group in optimizer.param_groups[len(self._sizes_at_start[number]) :]:
            if not set(names).isdisjoint(self._names_of(group["params"])):
                added_groups.extend(group, missing)
                if with_options:
                    added_groups.set_options(group, change.options)
                return
        if missing:
            added_groups.add(optimizer, missing, change.options)
