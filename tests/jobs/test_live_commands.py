"""An operator's day, with real jobs."""

import json
import signal
import time
from pathlib import Path

from audit import audit, lineage
from jobs import CLI, fault
from operating import (
    COMMAND,
    ENDLESS,
    assert_left_with_its_work,
    command,
    save,
    scale_and_drain,
    start_lighthouse,
    wait_for_work,
)


def count_hosts(job):
    """The local scheduler keeps a folder for each host that it has started and not yet ended."""
    sockets = json.loads((job.run_dir / "local_hosts.json").read_text())["sockets"]
    return len(list(Path(sockets).glob("*.pids")))


def data_of(commits):
    return {(shard, place) for c in commits for shard, start, end in c["data"] for place in range(start, end)}


def test_a_job_is_scaled_drained_stopped_and_rolled_back(new_job, tmp_path):
    alerts = tmp_path / "alerts"
    hangs = {"command": ["sh", "-c", 'cat >> "$0"; grep -q recovered "$0" || sleep 100', str(alerts)]}
    job = new_job(**ENDLESS, monarch={"alerts": {**hangs, "short_seconds": 0.5}}).start()
    scale_and_drain(job, lambda: count_hosts(job), by_host=True)
    kinds = [json.loads(line)["kind"] for line in alerts.read_text().splitlines()]
    assert kinds[:4] == ["short", "recovered"] * 2
    status = json.loads(command(job, "status", "--json"))
    assert (status["num_up"], status["num_replicas"], status["num_failures"]) == (2, 2, 0)
    assert "no checkpoint" in command(job, "rollback", "--to", 4, status=2)

    command(job, "scale", 1)
    assert_left_with_its_work(job, 1, 1, "scale")
    good = save(job)
    job.process.send_signal(signal.SIGTERM)
    job.finish(75)
    audit(job)

    job.start()
    wait_for_work(job, [0])
    assert job.events("job_started")[-1]["num_replicas"] == 1 == count_hosts(job)
    bad = data_of(commit for commit in job.events("commit") if commit["step"] > good)
    command(job, "rollback", "--to", good, "--skip-data")
    resumed = job.wait_for("restored", step=good, attempt=1)
    assert not data_of([wait_for_work(job, [0]), job.wait_for("commit", attempt=1, replica=0)]) & bad
    assert list(job.run_dir.glob("checkpoint/step-*")) == [job.checkpoint(good)]
    assert list(job.run_dir.glob("checkpoint/set-aside/*/step-*"))

    assert "num_replicas again" in command(job, "stop")
    job.finish(75)
    assert job.events("job_finished")[-1]["time"] > resumed["time"] and lineage(job.events())
    assert "No job is running" in command(job, "save", status=1)
    assert "replica 2.0 | " in command(job, "logs")


def test_a_replica_that_stays_slow_is_swapped_and_its_host_stays_out(new_job):
    job = new_job(
        **ENDLESS,
        base={"module": "ailing_recipe", "config": "early_swaps"},
        monarch={"num_standbys": 1},
        fault_tolerance={"hang_timeout_seconds": 40},
        chaos={"enable": True, "slow_seconds": 1000, "faults": [fault("slow", 1, 2)]},
    ).start()
    left = job.wait_for("replica_left", replica=1, attempt=0)
    assert left["reason"] == "slow"
    # On a busy host, a slow step can get the replica excused. It then has no work in hand.
    worked_at = max(
        commit["time"] for commit in job.events("commit", replica=1, attempt=0) if commit["tokens"]
    )
    if all(event["time"] < worked_at for event in job.events("replica_excused", replica=1, attempt=0)):
        assert_left_with_its_work(job, 1, 0, "slow")
    assert left["time"] - job.events("straggler", replica=1)[0]["time"] > 9
    assert job.wait_for("replica_started", replica=1, attempt=1)["standby"]
    # The next standby is asked for when the drain begins, so it may be ready before the replica has left.
    drained_at = job.events("replica_draining")[0]["time"]
    assert job.wait_for("standby_ready", lambda event: event["time"] > drained_at)["hosts"] != left["hosts"]


def test_under_torchrun_the_replicas_pass_the_commands_on(new_job, free_address):
    job = new_job(**ENDLESS, monarch={"enable": False}, fault_tolerance={"num_replicas": 1})
    address = free_address()
    lighthouse, url = start_lighthouse(job, address)

    def start(slot):
        return job.spawn([*CLI, job.config, f"--fault_tolerance.replica_id={slot}"], TORCHFT_LIGHTHOUSE=url)

    first = start(0)
    assert start(1).wait() == 2 and "scale` first" in job.output
    wait_for_work(job, [0])
    assert "replica_id 1" in command(job, "scale", 2)
    second = start(1)
    wait_for_work(job, [0, 1])

    lighthouse.kill(), lighthouse.wait()
    start_lighthouse(job, address)
    assert "already 2" in command(job, "scale", 2)

    command(job, "drain", "--replica", 0)
    replacement = start(0)
    assert first.wait() == 0, "torchrun would start it again"
    assert_left_with_its_work(job, 0, 0, "drain")
    job.wait_for("commit", lambda commit: commit["tokens"], replica=0, attempt=1)
    command(job, "scale", 1)
    assert second.wait() == 0
    good = save(job)

    following = job.spawn([*COMMAND, "logs", job.run_dir, "--replica=0", "--follow"])
    wait_for_work(job, [0])
    command(job, "stop")
    assert [replacement.wait(), following.wait()] == [75, 0]
    assert "replica 0.1 | The job has stopped." in job.output and "replica 1.0 |" not in job.output
    assert not job.events("replica_failed") and not job.events("job_restarted")
    audit(job)

    assert "1 checkpoint went to" in command(job, "rollback", "--to", good)
    began = time.time()
    start(0)
    assert job.wait_for("restored", lambda event: event["time"] > began)["step"] == good
