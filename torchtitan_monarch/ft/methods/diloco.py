"""DiLoCo: local SGD, with an outer optimizer that takes the average delta for its gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from torchtitan_monarch.ft.methods.local_sgd import LocalSGD
from torchtitan_monarch.ft.protocol.outer_rule import AVERAGE, FIXED_DEFAULTS, OuterSGD, best_gain
from torchtitan_monarch.store.events import NoteEvent, WarningEvent

if TYPE_CHECKING:
    from torchtitan_monarch.config.schema import FaultToleranceConfig
    from torchtitan_monarch.ft.methods.base import Average, LocalState
    from torchtitan_monarch.ft.methods.fragment import SliceUpdate
    from torchtitan_monarch.ft.protocol.ledger import Commit
    from torchtitan_monarch.ft.protocol.rules import Rules

MOMENTUM = "momentum"
"""The name of DiLoCo's outer state, which a checkpoint stores as `outer.momentum.WEIGHT`."""

# A gain of up to this multiple of the best gain costs little loss.
_HARMLESS_EXCESS = 1.25
_LONG_ROUND_STEPS = 50


class DiLoCo(LocalSGD):
    """DiLoCo comes close to plain training's loss, with one sync in each round of `sync_steps` steps.

    The average of the replicas' deltas falls short of what plain training would do. So a commit takes a step
    of SGD with momentum along that average. The rounds, anchors and fragments are `LocalSGD`'s.

    With no outer key in the config the rule is adaptive: rounds grow from one step, and each commit carries
    the momentum that `protocol.outer_rule.adaptive` chooses. Otherwise the rule and the rounds are fixed.

    The momentum costs 4 bytes for each weight, on top of local SGD's. The traffic is the same.

    See Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models".
    """

    # 1. The schedule

    @classmethod
    def adjust_rules(cls, rules: Rules, settings: FaultToleranceConfig) -> Rules:
        rules = super().adjust_rules(rules, settings)
        return replace(rules, outer=fixed_rule_of(settings), may_adapt=not settings.sets_outer_key)

    @classmethod
    def describe(
        cls, settings: FaultToleranceConfig, rules: Rules, commit: Commit
    ) -> Iterator[NoteEvent | WarningEvent]:
        if rules.adapts_after(commit):
            momentum = "a slow outer momentum follows the number of replicas and the step"
            if commit.has_short_outer_memory:
                momentum = "the run keeps the short outer momentum that it began with"
            yield NoteEvent(
                detail=f"DiLoCo, adaptive: rounds grow to {settings.rounds.sync_steps} steps by step "
                f"{rules.schedule.grown_at}, and {momentum}."
            )
        else:
            yield from _describe_fixed_rule(settings, rules, commit)

    # 2. The state, and with it the checkpoint keys

    def __init__(self, local: LocalState, settings: FaultToleranceConfig) -> None:
        super().__init__(local, settings)
        self._frozen: set[int] = set()
        """The `id` of each weight that nobody trains any more, as of the commit that is being applied."""

    def outer_state_names(self) -> tuple[str, ...]:
        if self.settings.outer_momentum == 0:
            return ()
        return (MOMENTUM,)

    # 4. The merge

    def apply(self, average: Average, sgd: OuterSGD, *, keep_progress: bool) -> bool:
        names = average.agreement.frozen if average.agreement else set()
        frozen = {id(self.local.trainable.weights[name]) for name in names}
        if frozen != self._frozen:
            for part in self.offloaded(self.anchored):
                part.forget_copies()
            self._frozen = frozen
        return super().apply(average, sgd, keep_progress=keep_progress)

    def merge(self, update: SliceUpdate, sgd: OuterSGD) -> None:
        is_frozen = id(update.piece.tensor) in self._frozen
        outer_step(update, AVERAGE if is_frozen else sgd)  # The momentum must not move a frozen weight.


def outer_step(update: SliceUpdate, sgd: OuterSGD) -> None:
    """Take a step of SGD on the anchor, with the average delta for its gradient."""
    momentum = update.outer_state.get(MOMENTUM)
    if update.anchor.is_cuda:
        update.move_with_kernel(sgd, momentum)
        return
    step = update.average.float()
    if momentum is not None:
        momentum.mul_(sgd.momentum).add_(step)
        step = step.add(momentum, alpha=sgd.buffer_weight) if sgd.nesterov else momentum
    update.move(step, sgd.lr)


def fixed_rule_of(settings: FaultToleranceConfig) -> OuterSGD:
    """Return the outer optimizer that the config's outer keys set, with defaults for those left out."""
    sgd = FIXED_DEFAULTS
    if settings.outer_lr is not None:
        sgd = sgd._replace(lr=settings.outer_lr)
    if settings.outer_momentum is not None:
        sgd = sgd._replace(momentum=settings.outer_momentum)
    if settings.outer_nesterov is not None:
        sgd = sgd._replace(nesterov=settings.outer_nesterov)
    return sgd


def _describe_fixed_rule(
    settings: FaultToleranceConfig, rules: Rules, commit: Commit
) -> Iterator[NoteEvent | WarningEvent]:
    """Name the rule, and warn of settings that are known to train a worse model."""
    if rules.may_adapt:
        reason = "this run began with the fixed rule"
        fix = "Start a new run"
    else:
        reason = "an outer key is set"
        fix = "Start a new run without outer_lr, outer_momentum and outer_nesterov"
    sgd = rules.outer
    round_steps = settings.rounds.sync_steps
    momentum_kind = "Nesterov momentum" if sgd.nesterov else "momentum"
    yield NoteEvent(
        detail=f"DiLoCo, fixed, because {reason}: rounds of {round_steps} steps, outer rate {sgd.lr:g}, "
        f"{momentum_kind} {sgd.momentum:g}."
    )
    suitable_gain = best_gain(settings.num_replicas)
    if sgd.lr > 1 or sgd.gain > _HARMLESS_EXCESS * suitable_gain:
        yield WarningEvent(
            detail=f"These outer settings move the weights {sgd.gain:.1f} times as far as the replicas do, "
            f"and about {suitable_gain:.1f} suits {settings.num_replicas} replica(s). That trains a worse "
            f"model. {fix} to get the adaptive rule."
        )
    elif round_steps >= _LONG_ROUND_STEPS and commit.step < rules.schedule.grown_at:
        yield WarningEvent(
            detail=f"Rounds of {round_steps} steps this early train a worse model. {fix} to have them grow."
        )
