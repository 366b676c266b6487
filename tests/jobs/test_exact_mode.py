"""A sync at every step, with its all-reduce overlapped, is plain data parallelism."""

from audit import lineage
from jobs import assert_same_weights, fault, read_weights


def test_experts_and_masked_labels_train_as_in_plain_data_parallelism(new_job):
    common = {
        "base": {"module": "exact_recipe", "config": "experts"},
        "training": {"steps": 12, "global_batch_size": 16},
        "checkpoint": {"enable": True, "interval": 1000},
    }
    off = {"monarch": {"enable": False}, "fault_tolerance": {"enable": False}}
    stock = new_job(**common, **off, parallelism={"data_parallel_replicate_degree": 2})
    stock.start_stock(num_ranks=2).finish()
    ours = new_job(**common, fault_tolerance={"semi_sync_method": "none"}).start().finish()

    commits = lineage(ours.events())
    assert [commit[0]["overlapped"] for commit in commits] == [False] + [True] * 11
    assert any(commit[0]["tokens"] != commit[1]["tokens"] for commit in commits)
    biases = [bias for name, bias in read_weights(ours.checkpoint(12)).items() if "expert_bias" in name]
    assert biases and all(bias.abs().max() > 0.01 for bias in biases)
    assert_same_weights(ours.checkpoint(12), stock.checkpoint(12), tolerance=1e-4)


def test_a_joiner_follows_the_commits_while_it_fetches(new_job):
    job = new_job(
        base={"module": "exact_recipe", "config": "slow_donors"},
        training={"steps": 24},
        monarch={"procs_per_host": 2},
        fault_tolerance={"semi_sync_method": "none", "num_streams": 2},
        chaos={"enable": True, "faults": [fault("kill", 1, 4)]},
    )
    commits = lineage(job.start().finish().events())
    (rejoined,) = job.events("replica_rejoined")
    regrouped = [commit[0]["step"] for commit in commits[4:] if commit[0]["regroup_seconds"]]
    follows_from, works_from = (
        regrouped  # It joins the reduce first, and the workers' group once it is whole.
    )
    assert follows_from + 2 <= rejoined["step"] < works_from
    assert commits[-1].keys() == {0, 1} and commits[-1][1]["overlapped"] and commits[-1][1]["digest"]
    assert not any("read again" in log.read_text() for log in job.run_dir.rglob("*.log"))
