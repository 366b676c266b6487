"""The checkpoints that `keep_latest_k` must leave."""

from collections.abc import Callable

from torchtitan_monarch.ft.checkpoint.lineage import Lineage
from torchtitan_monarch.ft.protocol.schedule import Schedule
from torchtitan_monarch.ft.settings import Checkpointing


def spared_steps(
    found: Lineage, config: Checkpointing, schedule: Schedule, is_exempt: Callable[[int], bool] | None
) -> set[int]:
    """The target of a rollback that is under way, and the steps that the recipe exempts.

    A checkpoint is written at the first commit at or after a multiple of the interval, so a rule such as
    `step % 1000 == 0` may match none. A checkpoint is also kept if it stands for an exempt multiple.
    """
    spared = set() if found.ordered_step is None else {found.ordered_step}
    if is_exempt is None:
        return spared
    reach = max(config.interval, 2 * schedule.round_steps)  # An uneven round can be longer than planned.
    previous = 0
    for step in sorted({each.step for each in found.history}):
        first_due = (max(previous, step - reach) // config.interval + 1) * config.interval
        if any(map(is_exempt, [step, *range(first_due, step, config.interval)])):
            spared.add(step)
        previous = step
    return spared
