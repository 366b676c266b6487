"""Per-step sync: the all-reduce of each bucket begins during the backward pass, before there is a quorum.

It runs on the last commit's group, and changes no state. If the quorum turns out to have other members, or
anything else is not as expected, the group is aborted and the gradients are reduced again.
"""

from typing import Any

import torch

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.gradients import Gradients
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.group import ReplicaGroup
from torchtitan_monarch.ft.replica.interfaces import RankContext


def may_overlap(context: RankContext, settings: FaultToleranceConfig, ranks: Ranks) -> bool:
    is_proven = ranks.size == 1 or context.backend != "nccl"
    return context.rules.is_per_step and (is_proven or settings.enable_sharded_overlap)


class OverlappedReduce:
    """The backward pass itself issues the collectives, so each rank has them in one order with FSDP's."""

    def __init__(self, group: ReplicaGroup, gradients: Gradients, scale: float) -> None:
        self.group = group
        self.total = gradients.new_total()
        self._gradients, self._scale = gradients, scale
        self._complete: set[int] = set()
        self._norms: list[torch.Tensor] = []
        self._works: list[Any] = []
        self._has_failed = False
        self.was_too_early = False
        """A gradient changed after its bucket had gone, as when a recipe adds to it after the pass."""

    def on_complete(self, parameter: torch.Tensor) -> None:
        self._complete.add(id(parameter))
        for bucket in self._gradients.buckets[len(self._norms) :]:
            if not self._complete.issuperset(map(id, bucket.parameters)):
                break
            self._send_next()

    def send_the_rest(self) -> None:
        while len(self._norms) < len(self._gradients.buckets):
            self._send_next()

    def is_sound(self) -> bool:
        """Call it after `take_update`."""
        sent, final = torch.stack(self._norms), torch.stack(self._gradients.norms)
        self.was_too_early = bool(final.isfinite().all()) and not torch.equal(sent, final)
        return not (self._has_failed or self.was_too_early)

    def wait_for_next(self) -> bool:
        """False once there is none left."""
        if not self._works:
            return False
        self.group.finish([self._works.pop(0)])
        return True

    def drop(self) -> None:
        """Gloo closes its sockets only when the last handle goes."""
        self._has_failed, self._works = True, []

    def _send_next(self) -> None:
        bucket = self._gradients.buckets[len(self._norms)]
        with torch.no_grad():
            self._norms.append(bucket.norm())
            if self._has_failed:
                return
            messages = bucket.messages(self.total, self._scale)
        try:
            self._works += map(self.group.begin_all_reduce, messages)
        except (RuntimeError, AssertionError):  # It is aborted, and the ordinary reduce will say why.
            self.drop()
