"""A lone replica on two hosts, which are shares of this machine, with a spare host beside them."""

import json
import os
import signal

from audit import audit
from operating import ENDLESS, command, save

from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.schedulers import local_record


def workers_of(job):
    """The Monarch worker of each of the replica's hosts. It lives exactly as long as the host's lease."""
    sockets = json.loads((job.run_dir / "local_hosts.json").read_text())["sockets"]
    by_rank = {
        rank.pid: folder.alive("worker")[0]
        for folder in local_record.pid_folders(sockets)
        for rank in folder.alive()
    }
    return [by_rank[pid] for pid in job.events("replica_started")[-1]["pids"]]


def await_spare(job, used):
    return job.wait_for("spare_hosts", lambda event: event["hosts"] and event["time"] > used)["hosts"][0]


def await_restart(job, attempt):
    """Returns the attempt's hosts and its `restored` event, once it has trained."""
    restored = job.wait_for("restored", attempt=attempt)
    job.wait_for("commit", lambda commit: commit["tokens"], attempt=attempt)
    return job.events("replica_started", attempt=attempt)[0]["hosts"], restored


def test_a_lone_replica_loses_a_host_has_one_drained_and_then_loses_both(new_job):
    hosts = {"hosts_per_replica": 2, "num_spare_hosts": 1}
    job = new_job(**ENDLESS, fault_tolerance={"num_replicas": 1}, monarch=hosts).start()
    spare = await_spare(job, 0)
    (first, second), _ = await_restart(job, 0)
    saved = save(job)
    # A copy begins only once the last has reached its partner.
    job.wait_for("memory_copy", lambda event: event["step"] > saved)

    # The host of rank 0 is lost. The other host keeps its lease and its position.
    lost, survivor = workers_of(job)
    processes.kill_tree(lost)
    hosts, restored = await_restart(job, 1)
    assert hosts == [spare, second] and workers_of(job)[1] == survivor
    (replaced,) = job.events("host_replaced", host=first, replacement=spare, was_spare=True)
    assert [event["host"] for event in job.events("host_lost")] == [first]
    assert [event["cause"] for event in job.events("replica_failed")] == ["host_lost"]
    assert restored["is_from_memory"] and restored["step"] >= saved

    # A drain needs only the new spare, and loses no step.
    next_spare = await_spare(job, replaced["time"])
    kept, drained = workers_of(job)
    assert f"in place of {second}" in command(job, "drain", "--host", second)
    hosts, restored = await_restart(job, 2)
    assert hosts == [spare, next_spare] and workers_of(job)[0] == kept
    (left,) = job.events("replica_left", reason="drain")
    assert restored["step"] == left["step"] == job.events("commit", attempt=1)[-1]["step"]
    assert restored["is_from_memory"] and [event["step"] for event in job.events("checkpoint")] == [saved]
    job.wait_for("host_released", host=second)
    processes.wait_for_exit([drained])

    # Each host is the other's partner, so now only the disk has the model.
    both = workers_of(job)
    for worker in both:
        os.kill(worker.pid, signal.SIGSTOP)
    for worker in both:
        processes.kill_tree(worker)
    _, restored = await_restart(job, 3)
    assert not restored.get("is_from_memory") and restored["step"] == saved
    command(job, "stop")
    job.finish(75)
    assert not job.events("host_retired") and not job.events("warning")
    audit(job, dp_degree=2)
