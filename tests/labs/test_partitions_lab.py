"""Real partitions between network namespaces, and a run folder that turns read-only."""

import signal
import time

import pytest
from audit import audit
from cluster_drills import causes, reach_gate, start_daemon
from jobs import CLI
from lab_network import NODES, SUBNETS, Network

pytestmark = [pytest.mark.lab, pytest.mark.timeout(900)]

OUTAGE_SECONDS = 70
"""Longer than any timeout of Monarch's or of a connection's."""


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network


def start(network, new_job, hosts=NODES[:2]):
    for host in hosts:
        start_daemon(network, host)
    job = new_job(
        gates=[8],
        is_paced=False,
        step_seconds=0.2,
        training={"steps": 10_000},
        monarch={"scheduler": "hosts", "hosts": {"addresses": list(hosts)}},
    )
    job.start(command=[*network.on("ctl", job.folder), *CLI])
    return job, reach_gate(job, 8)


def stop_when_whole(job):
    since = time.time()
    job.wait_for("commit", lambda commit: commit["time"] > since, participants=[0, 1])
    job.process.send_signal(signal.SIGINT)
    job.finish(75)
    assert not job.events("job_restarted")
    return audit(job)


def test_training_goes_on_with_the_controller_cut_off_and_waits_with_everyone_cut_off(network, new_job):
    job, _ = start(network, new_job)
    network.set_link("ctl", "down")
    job.open_gate(8)
    cut_at = time.time()
    time.sleep(OUTAGE_SECONDS)
    network.set_link("ctl", "up")
    job.wait_for("commit", lambda commit: commit["time"] > cut_at + OUTAGE_SECONDS)

    for host in NODES:
        network.set_link(host, "down")
    time.sleep(OUTAGE_SECONDS)
    assert "out of reach" in job.events("waiting")[-1]["detail"]
    for host in NODES:
        network.set_link(host, "up")
    commits = stop_when_whole(job)

    assert not causes(job)
    assert [next(iter(commit.values()))["index"] for commit in commits] == list(range(1, len(commits) + 1))
    unsupervised = [commit for commit in commits if cut_at < commit[0]["time"] < cut_at + OUTAGE_SECONDS]
    assert len(unsupervised) > 20 and all(commit.keys() == {0, 1} for commit in unsupervised)


def test_of_two_replicas_that_reach_only_the_controller_one_goes_on(network, new_job):
    job, _ = start(network, new_job)

    def isolate(state):
        for port in (f"{host}-{interface}" for host in NODES[:2] for interface in SUBNETS):
            network.run("switch", "bridge", "link", "set", "dev", port, "isolated", state)

    isolate("on")
    job.open_gate(8)
    excused = job.wait_for("replica_excused")
    assert "is cut" in excused["detail"]
    # It cannot reach the only donor either, so it is replaced.
    failure = job.wait_for("replica_failed")
    assert (failure["replica"], failure["cause"]) == (excused["replica"], "unreachable")
    isolate("off")
    commits = stop_when_whole(job)
    assert all(1 - excused["replica"] in commit for commit in commits)
    assert {slot for slot, _ in causes(job)} == {excused["replica"]}


def test_a_replica_restarts_while_its_host_sees_the_run_folder_read_only(network, new_job):
    job, (_, second) = start(network, new_job)
    (host,) = second["hosts"]
    network.run(host, "mount", "--bind", "-o", "ro", job.run_dir, job.run_dir)
    job.signal_replica(1)
    job.open_gate(8)
    job.wait_for("commit", replica=1, attempt=1)
    network.run(host, "umount", "--lazy", job.run_dir)
    stop_when_whole(job)
    assert causes(job) == [(1, "signal")]
    assert not job.events("host_retired") and not job.events("replica_given_up")
