"""The sync of weights that were frozen at the start, and have been unfrozen since.

A weight costs nothing here until some replica unfreezes it. Replicas need not do that in the same step. Each
sync first exchanges the senders' `TrainingChanges`, from which every member works out the same list of
weights. It then reduces those, with zeros from each member that has not trained them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchtitan_monarch.ft.methods.fragment import Fragment, slices_of
from torchtitan_monarch.ft.methods.gradients import Gradients, GradientSum
from torchtitan_monarch.ft.methods.part import MemberShare
from torchtitan_monarch.ft.protocol.schedule import Sync, balance
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.trainable import TrainableWeights, TrainingChanges, merge


@dataclass
class Agreement:
    """What the members of one sync have found from its senders' changes. It is the same on all of them."""

    changes: TrainingChanges
    frozen: set[str]
    """No sender has trained these since their last sync, so the commit must not move them."""

    first_synced: set[str] = field(default_factory=set)
    anchors: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    """Of the weights that are synced for the first time, as one sender had them before it trained them."""

    deltas: dict[str, Any] = field(default_factory=dict)
    """Their reduced updates, by part."""

    gradients: tuple[Gradients, GradientSum | None] | None = None
    """With a sync at every step: the unfrozen weights that are trained, and the sum of their gradients."""


def agree(
    trainable: TrainableWeights, sent: Mapping[int, TrainingChanges], last_step: int | None
) -> Agreement:
    """A weight counts as frozen if every sender froze it by `last_step`, or at any step for None."""
    merged = merge(sent.values())

    def is_frozen(name: str, changes: TrainingChanges) -> bool:
        switch = changes.switches.get(name)
        if switch is None:
            return name in trainable.frozen_at_start
        return not switch.requires_grad and (last_step is None or switch.step <= last_step)

    frozen = {name for name in merged.switches if all(is_frozen(name, each) for each in sent.values())}
    return Agreement(merged, frozen)


class UnfrozenFragments:
    """A `Fragment` for each unfrozen weight, which is synced together with one of the original fragments."""

    def __init__(
        self, trainable: TrainableWeights, num_fragments: int, new_fragment: Callable[..., Fragment]
    ) -> None:
        self._trainable = trainable
        self._new_fragment = new_fragment
        names = sorted(trainable.frozen_at_start)
        sizes = [tensors.local(trainable.weights[name]).numel() for name in names]
        self.homes = {
            names[index]: number
            for number, indices in enumerate(balance(sizes, num_fragments))
            for index in indices
        }
        """The number of the fragment that each weight is synced with."""

        self.by_weight: dict[str, Fragment] = {}
        """It is replaced and never changed, so any thread may read it."""

    def missing(self) -> list[str]:
        unfrozen = self._trainable.changes.switches.keys() & self.homes.keys()
        return sorted(unfrozen - self.by_weight.keys())

    def add(self, names: list[str]) -> None:
        """Take the weights as they are for their anchors, so call it before the optimizer has moved them."""
        self.by_weight = self.by_weight | {name: self._build(name) for name in names}

    def reduce_first(
        self,
        agreement: Agreement,
        sent: Mapping[int, TrainingChanges],
        own_slot: int,
        updates: Mapping[str, Any],
        shares: Mapping[int, MemberShare],
    ) -> None:
        """Reduce the weights of `agreement.first_synced`. It changes no state, as training goes on."""
        for name in sorted(agreement.first_synced):
            share = shares[self.homes[name]]
            part = self.by_weight.get(name)
            update = None if part is None else updates.get(part.name)
            if part is None or update is None:
                part = self._build(name)
                update = part.no_update()
            # A joiner may have copied the weight while its donor was training it, so anchors can differ.
            source = min(slot for slot, changes in sent.items() if name in changes.switches)
            agreement.anchors[name] = part.broadcast_anchors(share, is_source=source == own_slot)
            agreement.deltas[part.name] = part.reduce(update, share)

    def _build(self, name: str) -> Fragment:
        return self._new_fragment(f"unfrozen {name}", slices_of({name: self._trainable.weights[name]}))


def first_step_of(sync: Sync) -> int:
    """Return the first step of the round that this sync ends."""
    return sync.step - sync.round_steps + 1
