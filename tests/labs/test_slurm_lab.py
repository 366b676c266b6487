"""The `slurm` scheduler: real training on a real SLURM of three nodes."""

import shutil
import signal
import sys
import time

import pytest
import spare_drills as drills
from audit import audit
from cluster_drills import (
    assert_fenced,
    assert_healed_each_time,
    causes,
    cut_and_reconnect,
    launch_kill_and_resume,
    reach_gate,
)
from jobs import CLI, SHORT_ROUNDS
from lab_network import CHECKOUT, NODES, Network, wait_until
from operating import ENDLESS, command, scale_and_drain
from slurm_cluster import Slurm

pytestmark = [pytest.mark.lab, pytest.mark.timeout(1200)]

CONTROLLER_SCRIPT = CHECKOUT / "deploy/controller.sbatch"


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network


@pytest.fixture
def slurm(network):
    return Slurm(network)


def start(slurm, job, *flags):
    return job.start(*flags, command=[*slurm.on("ctl", job.folder), *CLI])


def on_slurm(**settings):
    return {"scheduler": "slurm", "slurm": settings}


def test_training_survives_a_kill_an_scancel_and_a_cut_link(network, slurm, new_job):
    job = new_job(
        gates=[20, 60, 100],
        training={"steps": 140},
        checkpoint={"enable": True, "interval": 4, "keep_latest_k": 0},
        fault_tolerance=SHORT_ROUNDS,  # Every commit is then saved, so a stale one would show on disk.
        monarch=on_slurm(partition="train", time_limit="1:00:00", gpu_type="fake"),
    )
    start(slurm, job)

    first, _ = reach_gate(job, 20)
    jobs = slurm.queue()
    job.signal_replica(0)
    job.open_gate(20)
    restarted, second = reach_gate(job, 60)
    assert restarted["hosts"] == first["hosts"] and slurm.queue() == jobs

    slurm.run("scancel", slurm.job_on(second["hosts"][0]))
    wait_for_notice(job, 1)
    job.open_gate(60)
    stale, _ = reach_gate(job, 100)  # Replica 0 is the one that writes checkpoints.

    cut_and_reconnect(job, network, stale, 100)
    job.finish()

    assert causes(job) == [(0, "signal"), (1, "preempted"), (0, "host_lost")]
    assert_healed_each_time(job)
    assert_fenced(job, stale, 100)
    assert not slurm.queue()


def test_preemption_the_time_limit_and_a_failed_node_cost_no_committed_work(slurm, new_job):
    job = new_job(gates=[20, 60, 100], training={"steps": 140}, monarch=on_slurm(time_limit="1:00:00"))
    start(slurm, job)

    first, _ = reach_gate(job, 20)
    urgent = ["--partition=urgent", "--exclusive", f"--nodelist={first['hosts'][0]}", "--output=/dev/null"]
    slurm.run("sbatch", *urgent, "--wrap=true")
    wait_for_notice(job, 1)
    job.open_gate(20)

    _, second = reach_gate(job, 60)
    slurm.run("scontrol", "update", f"JobId={slurm.job_on(second['hosts'][0])}", "TimeLimit=5")
    wait_for_notice(job, 2)
    job.open_gate(60)

    third, _ = reach_gate(job, 100)
    slurm.run("scontrol", "update", f"NodeName={third['hosts'][0]}", "State=DOWN", "Reason=test")
    job.wait_for("replica_failed", replica=0, attempt=1)  # Held at its gate, it cannot use a notice.
    job.open_gate(100)
    job.finish()

    assert causes(job) == [(0, "preempted"), (1, "preempted"), (0, "host_lost")]
    assert_healed_each_time(job)
    assert job.events("replica_started", replica=0)[-1]["hosts"] != third["hosts"]
    assert not slurm.queue()


def test_a_lone_replica_takes_a_spare_host_and_its_job_outlives_a_node(network, slurm, new_job):
    job = start(slurm, drills.lone_job(new_job, **on_slurm()))
    first, second = (host.name for host in drills.await_cover(job, network))
    own = slurm.job_on(first)
    assert slurm.job_on(second) == own and len(slurm.queue()) == 2

    def set_node(node, state):
        slurm.run("scontrol", "update", f"NodeName={node}", f"State={state}", "Reason=test")

    drills.lose_one(job, network, "A node set down", 1, lambda host: set_node(host.name, "DOWN"))
    assert slurm.job_on(first) == own
    set_node(second, "RESUME")

    # The replica now spans two jobs, and only the cancelled job's host leaves.
    others = [host.name for host in drills.await_cover(job, network)]
    drills.let_one_leave(
        job, network, 1 - others.index(first), lambda host: slurm.run("scancel", slurm.job_on(host.name))
    )
    assert slurm.job_on(first) == own

    drills.lose_both(job, network, lambda hosts: drills.kill_host(*hosts))
    drills.stop_and_audit(job, network)
    assert not slurm.queue()


def test_a_job_reuses_a_node_that_slurm_cannot_take_back_and_gives_back_the_others(network, slurm, new_job):
    job = start(slurm, drills.lone_job(new_job, **on_slurm()))
    first, second = (host.name for host in drills.await_cover(job, network))
    own = slurm.job_on(first)

    # No other node is free, so the next spare can only be the node that runs the job's script.
    drills.lose_one(job, network, "A killed daemon", 0, drills.kill_host)
    hosts = [host.name for host in drills.await_cover(job, network)]
    assert job.events("spare_hosts")[-1]["hosts"] == [first]
    assert slurm.job_on(first) == slurm.job_on(second) == own and len(slurm.queue()) == 2

    drills.let_one_leave(job, network, hosts.index(second), lambda _: command(job, "drain", "--host", second))
    wait_until(lambda: not slurm.queue(f"--nodelist={second}", "--states=RUNNING"))
    assert slurm.job_on(first) == own

    job.process.send_signal(signal.SIGKILL)
    wait_until(lambda: not slurm.queue("--states=RUNNING,COMPLETING") and not job.processes(), 180)
    assert not drills.workers_in(network)
    audit(job, dp_degree=2)


def test_the_other_nodes_save_their_copies_when_slurm_ends_a_job_with_its_first_node(network, slurm, new_job):
    job = start(slurm, drills.lone_job(new_job, **on_slurm()))
    first, _ = drills.await_cover(job, network)
    copied, since = job.events("memory_copy")[-1]["step"], time.time()
    slurm.run("scontrol", "update", f"NodeName={first.name}", "State=DOWN", "Reason=test")
    assert drills.next_event(job, "restored", since)["step"] >= copied > 0
    drills.train_on(job, 1)
    drills.stop_and_audit(job, network)
    assert not slurm.queue()


def wait_for_notice(job, count):
    logs = job.run_dir / "logs"
    wait_until(lambda: sum("SIGTERM" in log.read_text() for log in logs.glob("*/hosts*.log")) == count, 120)


def test_a_queued_replica_joins_late_and_no_way_of_ending_leaves_a_job(slurm, new_job):
    job = new_job(gates=[60], training={"steps": 100}, checkpoint={"enable": True}, monarch=on_slurm())
    slurm.run("scontrol", "update", "NodeName=n[2-3]", "State=DRAIN", "Reason=test")
    start(slurm, job)
    job.wait_for("commit", participants=[0])
    assert "pending" in job.wait_for("queued")["detail"]

    # With n1 drained too, the queued job can neither run nor end by itself.
    slurm.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=test")
    job.process.send_signal(signal.SIGKILL)
    wait_until(lambda: list(slurm.queue().values()) == ["PENDING"] and not job.processes())
    (orphan,) = slurm.queue()

    start(slurm, job)
    wait_until(lambda: len(slurm.queue().keys() - {orphan}) == 2)
    assert orphan not in slurm.queue()
    slurm.run("scontrol", "update", "NodeName=n1", "State=RESUME")
    job.wait_for("restored", lambda event: event["step"] > 0)  # The replica saved when its controller died.
    slurm.run("scontrol", "update", "NodeName=n2", "State=RESUME")
    reach_gate(job, 60)
    assert job.events("replica_rejoined", replica=1, donor=0)

    job.process.send_signal(signal.SIGINT)
    job.wait_for("stop_requested")
    job.open_gate(60)
    job.finish(75)
    assert not slurm.queue()


def test_the_controller_under_sbatch_resumes_past_its_own_time_limit(slurm, new_job):
    job = new_job(
        gates=[20],
        checkpoint={"enable": True},
        monarch={**on_slurm(), "hosts_per_replica": 2},
        fault_tolerance={"num_replicas": 1},
    )
    submit = ["sbatch", "--parsable", "--time=60", "--mem=100", f"--output={job.folder}/output"]
    environment = {**job.environment, "PYTHON": sys.executable}
    controller = slurm.run(*submit, CONTROLLER_SCRIPT, job.config, cwd=job.folder, env=environment).strip()
    wait_until(lambda: job.events("commit", step=20), 180)
    assert {job.events("job_started")[0]["host"], *job.events("replica_started")[0]["hosts"]} == set(NODES)

    slurm.run("scontrol", "update", f"JobId={controller}", "TimeLimit=10")
    wait_until(lambda: job.events("stop_requested"), 120)
    job.open_gate(20)
    wait_until(lambda: slurm.queue() == {controller: "PENDING"})
    # SLURM would wait two minutes. It refuses a start in the same second as the last end.
    slurm.run("scontrol", "update", f"JobId={controller}", "TimeLimit=60", "StartTime=now+3")
    wait_until(lambda: not slurm.queue(), 300)

    stopped, completed = job.events("job_finished")
    assert (stopped["status"], completed["status"]) == ("stopped", "completed")
    assert job.events("job_started")[1]["step"] == stopped["step"] > 20
    assert audit(job, dp_degree=2)[-1][0]["step"] == 60
    assert not job.processes()


def test_slurm_22_05_works_too(network, new_job):
    slurm = Slurm(network, "bookworm")
    assert "22.05" in slurm.run("sbatch", "--version")
    job = start(slurm, new_job(gates=[20], monarch=on_slurm()))
    _, second = reach_gate(job, 20)
    slurm.run("scancel", slurm.job_on(second["hosts"][0]))
    wait_for_notice(job, 1)
    job.open_gate(20)
    job.finish()
    assert causes(job) == [(1, "preempted")]
    assert_healed_each_time(job)
    assert not slurm.queue()


def test_bad_settings_are_refused_before_anything_is_queued_and_a_job_is_operated(slurm, new_job):
    job = new_job(monarch=on_slurm())
    start(slurm, job, "--monarch.slurm.partition", "$(touch owned); x").finish(2)
    assert "invalid partition" in job.output.lower() and not (job.folder / "owned").exists()
    start(slurm, job, "--monarch.slurm.gpus_per_node", "8").finish(2)
    assert "node configuration is not available" in job.output
    start(slurm, job, "--monarch.slurm.setup", "module load rocm", "--monarch.max_restarts", "0").finish(1)
    assert "module: command not found" in job.output
    # A stand-in for release 2 on the nodes, whose daemon has no option for a secret.
    older = shutil.copytree(CHECKOUT / "torchtitan_monarch", job.folder / "older/torchtitan_monarch")
    daemon = older / "launcher/host/__main__.py"
    daemon.write_text(daemon.read_text().replace('"--secret-file"', '"--other"'))
    start(slurm, job, "--monarch.slurm.setup", f"cd {older.parent}").finish(2)
    assert "have an older release; install torchtitan-monarch" in job.output
    assert not list(job.run_dir.glob("*.secret"))
    assert not slurm.queue()

    job = start(slurm, new_job(**ENDLESS, monarch=on_slurm()))
    job.wait_for("commit")
    assert "hosts for 3 replica(s) at most" in command(job, "scale", 4, status=1)
    scale_and_drain(job, lambda: len(slurm.queue()), by_host=True)
    assert "no host to spare" in command(job, "drain", "--replica", 0, status=1)
    command(job, "stop")
    job.finish(75)
    assert audit(job)[-1].keys() == {0, 1} and not slurm.queue()


def test_a_script_is_launched_heals_and_resumes(slurm, new_job):
    job = new_job(monarch=on_slurm())
    launch_kill_and_resume(job, slurm.on("ctl", job.folder), lambda: job.signal_replica(1))
    assert not slurm.queue()
