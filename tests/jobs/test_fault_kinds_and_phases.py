"""Every kind of fault, and a kill in every phase, in real processes."""

import json

from audit import audit
from jobs import DILOCO, SHORT_ROUNDS, assert_loss_fell, fault


def run(new_job, faults, steps, meanwhile=lambda job: None, **tables):
    tables["chaos"] = {"enable": True, "faults": faults, **tables.get("chaos", {})}
    meanwhile(job := new_job(training={"steps": steps}, **tables).start())
    job.finish()
    assert len(job.events("fault_injected")) == len(faults)
    assert_loss_fell(job)
    return job, audit(job)


def test_faults_that_end_a_process(new_job):
    kinds = ["segfault", "exception", "oom", "hang", "freeze", "host_loss"]
    faults = [fault(kind, number % 2, 10 + 24 * number) for number, kind in enumerate(kinds)]
    # A joiner's fetch begins the moment that it is ready, so its last pulse is still from its start-up.
    faults.append(fault("freeze", 1, 130, "heal"))
    job, commits = run(new_job, faults, 172, fault_tolerance={"hang_timeout_seconds": 6})

    *failed, joiner = job.events("replica_failed")
    assert joiner["cause"] == "hang" and "for 6 s" in joiner["detail"]
    failures = dict(zip(kinds, failed, strict=True))
    assert [failure["replica"] for failure in failures.values()] == [0, 1] * 3
    for kind, cause, evidence in [
        ("segfault", "signal", "Segmentation fault"),
        ("segfault", "signal", "in train_step"),
        ("exception", "exception", "InjectedError"),
        ("oom", "exception", "MemoryError"),
        ("hang", "hang", "in inject"),
        ("freeze", "hang", "frozen"),
        ("freeze", "hang", "in train_step"),
        ("host_loss", "host_lost", ""),
    ]:
        assert failures[kind]["cause"] == cause and evidence in failures[kind]["detail"], failures[kind]
    assert not job.events("job_restarted")
    assert commits[-1].keys() == {0, 1}


def test_faults_that_cost_no_restart(new_job):
    faults = [
        fault("comm_abort", 0, 8, "reduce"),
        fault("comm_abort", 1, 17),
        fault("lighthouse", 0, 28, "quorum"),
        fault("lighthouse", 0, 36, "reduce"),
        fault("nan", 0, 47),  # The step whose deltas are sent, and not one that TorchTitan checks.
        fault("bit_flip", 1, 65),  # Found by the replica's own digest.
        fault("bit_flip", 2, 84, "commit"),  # In its digest too, so only the majority can tell.
        fault("slow", 1, 104),
    ]
    job, commits = run(
        new_job,
        faults,
        280,  # The slow spell then lasts 7 s on any machine, and it takes ten pulses, or 5 s, to name it.
        step_seconds=0.04,
        fault_tolerance=SHORT_ROUNDS | {"num_replicas": 3},
        chaos={"slow_seconds": 600},
    )
    assert not job.events("replica_failed")
    assert len(job.events("lighthouse_started")) == 3
    assert all("SIGKILL" in event["detail"] for event in job.events("lighthouse_failed"))
    assert {8, 20} <= {event["step"] for event in job.events("sync_retried")}
    assert all(commit.keys() == {0, 1, 2} for commit in commits[:11]), (
        "an abort or a new Lighthouse cost work"
    )
    assert [event["replica"] for event in job.events("update_rejected")] == [0]
    assert [event["replica"] for event in job.events("state_corrupt")] == [1, 2]
    assert [event["reason"] for event in job.events("replica_rejoined")] == ["rejected", "corrupt", "corrupt"]
    assert 1 in [event["replica"] for event in job.events("straggler")]
    assert commits[-1].keys() == {0, 1, 2}


def test_a_kill_in_each_phase_of_a_sync_costs_the_survivors_nothing(new_job):
    faults = [
        fault("kill", 1, 0, "startup"),
        fault("kill", 1, 8, "quorum"),
        fault("kill", 1, 32, "configure"),
        fault("kill", 1, 32, "heal"),
        fault("kill", 1, 56, "reduce"),
        fault("kill", 1, 80, "confirm"),
        fault("kill", 1, 104, "commit"),
        fault("kill", 0, 128, "save"),
        fault("kill", 1, 152, "compute"),  # The last step.
    ]
    job, commits = run(
        new_job,
        faults,
        152,
        fault_tolerance=SHORT_ROUNDS | {"num_replicas": 3},
        checkpoint={"enable": True, "interval": 64},
    )
    assert len(job.events("replica_failed")) == len(faults)
    assert not job.events("job_restarted")
    assert sum(commit[2]["steps"] for commit in commits) == 152
    assert not job.events("replica_rejoined", replica=2)
    # Both survivors held the average when the barrier failed, so the dead replica's work stands too.
    (in_doubt,) = [
        commit
        for commit in commits
        if commit[2]["step"] == job.events("fault_injected", phase="confirm")[0]["step"]
    ]
    assert in_doubt.keys() == {0, 2} and in_doubt[2]["participants"] == [0, 1, 2]
    assert [event["step"] for event in job.events("checkpoint")] == [64, 152]
    assert sorted(path.name for path in (job.run_dir / "checkpoint").iterdir()) == ["step-152", "step-64"]


def test_a_dying_donor_all_at_once_and_the_last_writer(new_job):
    faults = [
        fault("kill", 0, 6),
        fault("kill", 1, 6, "donate"),
        *(fault("kill", replica, 46) for replica in (0, 1, 2)),
        fault("kill", 0, 52, "save"),
    ]
    job, commits = run(
        new_job,
        faults,
        52,
        meanwhile=lambda job: (job.wait_for("checkpoint", step=40), job.open_gate(44)),
        gates=[44],
        fault_tolerance={"num_replicas": 3},
        checkpoint={"enable": True, "interval": 40},
    )
    assert job.events("replica_rejoined", replica=0, attempt=1)[0]["donor"] == 2
    (restarted,) = job.events("job_restarted")
    assert restarted["is_from_memory"] and 40 < restarted["step"] < 46
    restored = job.events("restored", step=restarted["step"], is_from_memory=True)
    assert len(restored) == 3 and len({event["digest"] for event in restored}) == 1
    assert commits[-1].keys() == {0, 1, 2}
    # The next in line writes it, unless the dead writer's replacement has healed before they meet again.
    dead, last = job.events("replica_failed")[-1], job.events("checkpoint")[-1]
    heirs = [(1, commits[-1][1]["attempt"]), (0, dead["attempt"] + 1)]
    assert dead["replica"] == 0 and last["step"] == 52 and (last["replica"], last["attempt"]) in heirs
    assert (
        json.loads((job.checkpoint(52) / "manifest.json").read_text())["digest"] == commits[-1][1]["digest"]
    )


def test_with_no_majority_the_job_rolls_back_and_says_so(new_job):
    faults = [fault("bit_flip", 0, 40, "commit")]
    job, _ = run(new_job, faults, 60, fault_tolerance=DILOCO, checkpoint={"enable": True, "interval": 20})
    assert {failure["cause"] for failure in job.events("replica_failed")} == {"no_majority"}
    assert "no majority" in job.output
    aside = [
        json.loads(path.read_text()) for path in job.run_dir.glob("checkpoint/set-aside/*/*/manifest.json")
    ]
    assert [each["step"] for each in aside] == [40, 40] and aside[0]["digest"] != aside[1]["digest"]
    # Replica 0 wrote step 40 from its corrupt state, and that was never published.
    assert [event["step"] for event in job.events("restored")] == [0, 0, 20, 20]
