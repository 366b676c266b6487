"""The ranks of each start share keys with each other, and with no earlier start's."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from torchtitan_monarch.launcher.patches.agent_store import fresh_part_of


def test_no_start_sees_an_earlier_ones_keys_even_after_one_that_was_cut_short():
    agents = dist.HashStore()
    for alone in (0, 2, 1):
        agents.set_timeout(timedelta(seconds=0.05))
        with pytest.raises((TimeoutError, dist.DistStoreError)):
            fresh_part_of(agents, alone, num_ranks=3)

        agents.set_timeout(timedelta(seconds=60))
        with ThreadPoolExecutor(3) as pool:
            stores = list(pool.map(lambda rank: fresh_part_of(agents, rank, num_ranks=3), (2, 1, 0)))
        assert not any(store.check(["address"]) for store in stores)
        stores[0].set("address", "here")
        assert all(store.check(["address"]) for store in stores)
