"""A sync at every step, with its all-reduce overlapped, is plain data parallelism."""

from audit import lineage
from jobs import assert_same_weights, fault, read_weights


def assert_overlap_begins_and_lasts(commits):
    """The first step is careful, and so is each until the roster's view has caught up with the seats."""
    overlapped = [commit[0]["overlapped"] for commit in commits]
    assert not overlapped[0] and overlapped[-1] and overlapped == sorted(overlapped)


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
    assert len(commits) == 12
    assert_overlap_begins_and_lasts(commits)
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
    # It joins the reduce first, and the workers' group once it is whole. Steps are then careful for a while.
    follows_from, *careful = [commit[0]["step"] for commit in commits[4:] if commit[0]["regroup_seconds"]]
    assert follows_from + 2 <= rejoined["step"] < careful[0]
    assert careful == list(range(careful[0], careful[-1] + 1))
    assert commits[-1].keys() == {0, 1} and commits[-1][1]["overlapped"] and commits[-1][1]["digest"]
    assert not any("read again" in log.read_text() for log in job.run_dir.rglob("*.log"))


def test_a_sum_that_fails_in_any_phase_leaves_the_weights_of_a_run_with_no_fault(new_job):
    common = {
        "base": {"module": "exact_recipe", "config": "late_editor"},
        "training": {"steps": 20},
        "checkpoint": {"enable": True, "interval": 1000},
    }
    faults = [
        fault("comm_abort", 0, 3),
        fault("comm_abort", 1, 5, "reduce"),
        fault("kill", 1, 7, "confirm"),
    ]
    job = new_job(**common, chaos={"enable": True, "faults": faults}).start().finish()
    commits = {commit[0]["step"]: commit[0] for commit in lineage(job.events())}
    # In step 7 the survivor applies the sum that it holds, or computes it again if it lacks the peer's norm.
    assert all(commits[step]["retries"] for step in (3, 5, 7))
    assert not job.events("state_corrupt") and len(job.events("replica_failed")) == 1

    reference = new_job(**common).start().finish()
    commits = lineage(reference.events())
    assert_overlap_begins_and_lasts(commits[:15])
    assert [commit[0]["overlapped"] for commit in commits[15:]] == [False] * 5
    assert [commit[0]["step"] for commit in commits if commit[0]["retries"]] == [16]
    assert ["after the pass" in event["detail"] for event in reference.events("warning")] == [True, True]
    assert_same_weights(job.checkpoint(20), reference.checkpoint(20), tolerance=1e-4)
