"""Recipes whose replicas train well, but have a fault beside their training."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

import paced_recipe

from torchtitan_monarch.adapters.titan.upstream import derive
from torchtitan_monarch.ft.protocol import restart_policy
from torchtitan_monarch.ft.protocol.roster import membership
from torchtitan_monarch.ft.replica import driver


class AilingTrainer(paced_recipe.PacedTrainer):
    """Replica 0's pulse thread raises once at step 2, and replica 1's heartbeat thread dies at step 6.

    Replica 0 also fails every joiner, until the test makes the file RUN_DIR/gate-donor.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(paced_recipe.PacedTrainer.Config):
        pass

    def train_step(self, data_iterator):
        member = self._rank_context.link.member
        if member and member.attempt == 0:
            if member.slot == 1 and self.step == 6:
                driver._HEARTBEAT_SECONDS = "no number"
                if group := self.replica.collectives.group:
                    group.abort()  # A standing quorum sends no heartbeats until a step fails.
            elif member.slot == 0 and self.step == 2:
                self._rank_context.link._is_compiling = self._raise_once
                self.replica._donor._on_chunk = self._fail_joiner
        super().train_step(data_iterator)

    def _raise_once(self):
        del self._rank_context.link._is_compiling
        raise MemoryError

    def _fail_joiner(self):
        if not Path(self.run_dir, "gate-donor").exists():
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


def ailing():
    return derive(paced_recipe.tiny(), AilingTrainer.Config)


def short_retirements():
    restart_policy._FIRST_RETIREMENT_SECONDS = 1.0
    return paced_recipe.tiny()


def early_swaps():
    """A hang timeout that gave so early a swap would have the slow replica excused at each step."""
    membership._SLOW_IN_HANG_TIMEOUTS = 0.25
    return paced_recipe.tiny()
