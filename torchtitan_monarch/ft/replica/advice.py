"""What a job says of its outer optimizer as it starts."""

from collections.abc import Iterator

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.outer_rule import best_gain
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.store import events

# Gains up to this multiple of the best one cost little in the study.
_HARMLESS_EXCESS = 1.25
_LONG_ROUND_STEPS = 50


def describe_rule(settings: FaultToleranceConfig, rules: Rules, commit: Commit) -> Iterator[events.RunEvent]:
    if settings.semi_sync_method != "diloco":
        return
    steps, outer, count = settings.sync_steps, rules.outer, settings.num_replicas
    if rules.adapts_after(commit):
        yield events.NoteEvent(
            f"DiLoCo, adaptive: rounds grow to {steps} steps by step {rules.schedule.grown_at}, and the "
            "outer momentum follows the number of replicas and the length of the round."
        )
        return
    reason = "this run began with it in release 1" if rules.may_adapt else "the config sets an outer key"
    yield events.NoteEvent(
        f"DiLoCo, fixed, because {reason}: rounds of {steps} steps, outer rate {outer.lr:g}, "
        f"{'Nesterov ' * outer.nesterov}momentum {outer.momentum:g}."
    )
    fix = "Start a new run" if rules.may_adapt else "Leave out outer_lr, outer_momentum and outer_nesterov"
    if outer.lr > 1 or outer.gain > _HARMLESS_EXCESS * best_gain(count):
        yield events.WarningEvent(
            f"These outer settings move the weights {outer.gain:.1f} times as far as the replicas do, and "
            f"about {best_gain(count):.1f} suits {count} replica(s). That trains a worse model. {fix} to get "
            "the adaptive rule."
        )
    elif steps >= _LONG_ROUND_STEPS and commit.step < rules.schedule.grown_at:
        yield events.WarningEvent(
            f"Rounds of {steps} steps this early train a worse model. {fix} to have them grow."
        )
