"""Whether a reduce may begin in a backward pass. `SyncMethod.watch_backward` replaces this."""

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.interfaces import RankContext


def may_overlap(context: RankContext, settings: FaultToleranceConfig, ranks: Ranks) -> bool:
    is_proven = ranks.size == 1 or context.backend != "nccl"
    return context.rules.is_per_step and (is_proven or settings.enable_sharded_overlap)
