"""Steps and checks that the cluster labs share."""

import contextlib
import os
import shutil
import sys

import psutil
from audit import audit, audit_script
from jobs import assert_loss_fell
from lab_network import CHECKOUT
from operating import command, wait_for_work

HOST = [sys.executable, "-m", "torchtitan_monarch.launcher.host"]
ON_THE_CPU = {"GPU_PLATFORM": "cpu", "OMP_NUM_THREADS": "1"}


def start_daemon(network, host, *options):
    words = [*network.on(host), *HOST, "--listen", host, *options]
    return network.start(f"daemon-{host}", words, env={**os.environ, **ON_THE_CPU})


def reach_gate(job, step, replicas=(0, 1)):
    """Wait until all the replicas have committed that step. Returns each one's `replica_started` event."""
    for replica in replicas:
        job.wait_for("commit", replica=replica, step=step)
    return [job.events("replica_started", replica=replica)[-1] for replica in replicas]


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def causes(job):
    return [(failure["replica"], failure["cause"]) for failure in job.events("replica_failed")]


def assert_healed_each_time(job, *flags, dp_degree=1):
    """Every failed replica came back with a peer's state, and the record is sound."""
    commits = audit(job, *flags, dp_degree=dp_degree)
    assert_loss_fell(job)
    for failure in job.events("replica_failed"):
        rejoin = job.events("replica_rejoined", replica=failure["replica"], attempt=failure["attempt"] + 1)
        assert rejoin and rejoin[0]["bytes"] > 0, failure
    assert not job.events("job_restarted")
    assert commits[-1].keys() == {0, 1}
    assert job.events()[-1]["status"] == "completed"


def cut_and_reconnect(job, network, stale, step):
    """Cut off a replica that waits at a gate, until it is written off and the other has gone on."""
    network.set_link(stale["hosts"][0], "down")
    job.open_gate(step)
    job.wait_for("commit", lambda commit: commit["step"] > step)
    job.wait_for("replica_failed", replica=stale["replica"], attempt=stale["attempt"])
    assert all(map(is_running, stale["pids"])), "it ended before the link returned, which proves nothing"
    network.set_link(stale["hosts"][0], "up")


def assert_fenced(job, stale, step):
    """The stale attempt committed and wrote nothing after that step. The job saves every round."""
    own = {"replica": stale["replica"], "attempt": stale["attempt"]}
    assert max(commit["step"] for commit in job.events("commit", **own)) == step
    back = job.events("replica_rejoined", **{**own, "attempt": own["attempt"] + 1})[0]["step"]
    between = [commit for commit in job.events("commit") if step < commit["step"] <= back]
    assert between and not any(stale["replica"] in commit["participants"] for commit in between[:-1])
    assert_no_stale_checkpoint(job, step)


def assert_no_stale_checkpoint(job, step):
    """Only the controller hears of a checkpoint, and it does not listen to the stale."""
    on_disk = {int(path.name.removeprefix("step-")) for path in job.run_dir.glob("checkpoint/step-*")}
    assert {saved for saved in on_disk if saved > step} == {
        event["step"] for event in job.events("checkpoint") if event["step"] > step
    }


def copy_loop(job):
    """The example, where only the host that submits it need see it."""
    return shutil.copy(CHECKOUT / "examples/plain_loop.py", job.folder / "a $(loop).py")


def kill_in_loop(job, kill):
    """The example heals after `kill()`, and is stopped. Returns the step that it saved."""
    wait_for_work(job, [0, 1])
    kill()
    assert job.wait_for("replica_rejoined", attempt=1)["bytes"] > 0
    wait_for_work(job, [0, 1])
    command(job, "stop")
    step = job.wait_for("job_finished", status="stopped")["step"]
    assert len(job.events("replica_failed")) == 1 and not job.events("job_restarted")
    assert audit_script(job, 256)[-1][0]["step"] == step
    return step


def launch_kill_and_resume(job, prefix, kill):
    script = copy_loop(job)
    job.launch(script, "--steps", 1_000_000, prefix=prefix)
    steps = kill_in_loop(job, kill) + 10
    job.finish(75)
    job.launch(script, "--steps", steps, prefix=prefix).finish()
    assert {event["step"] for event in audit_script(job, 256)[-1].values()} == {steps}
    assert command(job, "logs").count("It guesses") == 1, "the code after the loop runs once"
