"""Checkpoints from memory copies on a real GPU. One GPU is enough:

    python -m pytest -v tests/hardware/check_saves.py

Its name keeps it out of the ordinary test run.
"""

import pytest
from checkpoint_files import read_everything
from jobs import SHORT_ROUNDS
from saving_rank import VARIANTS, check_same_with_and_without_copy, saving_ranks

from torchtitan_monarch.adapters.versions import is_0_4


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("method", "offloads"), [("none", None), ("diloco", False), ("diloco", True)])
def test_a_rank_saves_the_same_with_and_without_a_copy(tmp_path, method, offloads, variant):
    with saving_ranks(tmp_path) as new_rank:
        check_same_with_and_without_copy(new_rank, method, variant, "cuda:0", offloads)


def test_a_job_with_offloaded_state_saves_the_same_with_and_without_copies(new_job):
    rounds = {"num_replicas": 1, "enable_host_offload": True, "num_fragments": 2} | SHORT_ROUNDS
    ema = {"optim": {"ema": {"decays": [0.9], "offload_to_cpu": True}}} if is_0_4() else {}
    jobs = [
        new_job(
            fault_tolerance=rounds | {"enable_memory_copies": takes_copies},
            training={"steps": 24, "seq_len": 128},
            checkpoint={"enable": True, "interval": 12},
            debug={"deterministic": True, "deterministic_warn_only": True},
            **ema,
        )
        for takes_copies in (True, False)
    ]
    for job in jobs:
        del job.environment["GPU_PLATFORM"]
        job.start()
    from_memory, staged = (job.finish().events("checkpoint")[0] for job in jobs)
    assert from_memory["is_from_memory"] and "is_from_memory" not in staged
    left, right = read_everything(from_memory["path"]), read_everything(staged["path"])
    assert left.keys() == right.keys() and not [key for key in left if left[key] != right[key]]
