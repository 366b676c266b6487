"""The `hosts` scheduler: real training on daemons in network namespaces."""

import signal
import time

import psutil
import pytest
import spare_drills as drills
from audit import audit
from cluster_drills import (
    assert_fenced,
    assert_healed_each_time,
    assert_no_stale_checkpoint,
    causes,
    cut_and_reconnect,
    is_running,
    launch_kill_and_resume,
    reach_gate,
    start_daemon,
)
from jobs import CLI, SHORT_ROUNDS
from lab_network import HOSTS, NODES, Network, address, wait_until
from operating import command

pytestmark = [pytest.mark.lab, pytest.mark.timeout(900)]


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network


def start(network, job):
    return job.start(command=[*network.on("ctl", job.folder), *CLI])


def on_hosts(addresses, **settings):
    return {"scheduler": "hosts", "hosts": {"addresses": list(addresses)}, **settings}


def children(daemons):
    return [child for daemon in daemons for child in psutil.Process(daemon.pid).children()]


def test_a_replica_on_two_hosts_recovers_over_the_configured_interface(network, new_job):
    daemons = {host: start_daemon(network, host) for host in HOSTS}
    job = new_job(
        gates=[20, 60],
        training={"steps": 100},
        monarch=on_hosts(HOSTS, hosts_per_replica=2),
        fault_tolerance={"interface": "eth1"},
    )
    start(network, job)

    first, second = reach_gate(job, 20)
    assert sorted(first["hosts"] + second["hosts"]) == sorted(HOSTS)
    job.signal_replica(1, rank=1)
    job.open_gate(20)
    _, restarted = reach_gate(job, 60)
    assert restarted["hosts"] == second["hosts"]
    for replica in (first, restarted):
        for host, pid in zip(replica["hosts"], replica["pids"], strict=True):
            assert network.run(host, "hostname", "--ip-address").strip() == address(host, "eth0")
            assert local_addresses(network, host, pid) == {address(host, "eth1")}

    rebooted = first["hosts"][0]
    daemons[rebooted].kill()
    daemons[rebooted].wait()
    job.open_gate(60)
    job.wait_for("queued", lambda event: rebooted in event["detail"] and event["time"] > restarted["time"])
    daemons[rebooted] = start_daemon(network, rebooted)
    job.finish()

    assert causes(job) == [(1, "signal"), (0, "host_lost")]
    assert_healed_each_time(job, dp_degree=2)
    assert not children(daemons.values())


def test_a_lone_replica_takes_a_spare_host_and_goes_on_from_memory(network, new_job):
    """With `-s`, it prints the recovery times that docs/performance.md has."""
    for host in NODES:
        start_daemon(network, host)
    job = start(network, drills.lone_job(new_job, **on_hosts(NODES)))

    lost = drills.lose_one(job, network, "A killed host", 0, drills.kill_host)
    start_daemon(network, lost.name)

    silent = drills.lose_one(
        job, network, "A silent host", 1, lambda host: network.set_link(host.name, "down")
    )
    assert is_running(silent.worker.pid), "it ended before the link returned, which proves nothing"
    network.set_link(silent.name, "up")
    wait_until(lambda: not is_running(silent.worker.pid), 180)
    assert not job.events("checkpoint") and not list(job.run_dir.glob("checkpoint/**/step-*"))

    def kill_and_reboot(hosts):
        drills.kill_host(*hosts)
        for host in hosts:
            wait_until(lambda host=host: not is_running(host.daemon.pid))
            start_daemon(network, host.name)

    drills.lose_both(job, network, kill_and_reboot)
    drills.let_one_leave(job, network, 0, lambda host: command(job, "drain", "--host", host.name))
    drills.stop_and_audit(job, network)


def test_the_hosts_of_a_killed_controller_save_their_memory_copies_and_free_them(network, new_job):
    daemons = [start_daemon(network, host, f"--rack=rack-{host}") for host in NODES]
    job = start(network, drills.lone_job(new_job, **on_hosts(NODES)))
    hosts = drills.await_cover(job, network)
    assert [len(drills.memory_copies_in([host.worker])) for host in hosts] == [4, 4]

    # The ranks die too, so only the hosts can save.
    copied = job.events("memory_copy")[-1]["step"]
    job.process.send_signal(signal.SIGSTOP)
    for rank in range(2):
        job.signal_replica(0, rank=rank)
    job.process.send_signal(signal.SIGKILL)
    wait_until(lambda: not children(daemons) and not job.processes(), 180)
    assert not drills.memory_copies_in(network.processes())

    since = time.time()
    start(network, job)
    assert drills.next_event(job, "restored", since)["step"] >= copied > 0
    drills.train_on(job, 1)
    drills.stop_and_audit(job, network)


def local_addresses(network, host, pid):
    """Of all the process's TCP sockets: its state server, its collectives and its heartbeats."""
    rows = network.run(host, "ss", "--all", "--tcp", "--numeric", "--processes").splitlines()
    ends = (row.split()[3].rpartition(":")[0] for row in rows if f"pid={pid}," in row)
    return {end.strip("[]").removeprefix("::ffff:") for end in ends}


def test_a_late_host_joins_a_bad_one_is_retired_and_a_killed_controller_frees_them(network, new_job):
    daemons = [start_daemon(network, "n1")]
    job = new_job(
        gates=[20, 60],
        training={"steps": 100},
        checkpoint={"enable": True, "interval": 40},
        monarch=on_hosts(NODES, max_host_failures=1),
    )
    start(network, job)
    job.wait_for("commit", participants=[0])
    daemons += [start_daemon(network, host) for host in ("n2", "n3")]
    job.wait_for("replica_ready", replica=1)
    job.open_gate(20)

    first, _ = reach_gate(job, 60)
    job.signal_replica(0)
    assert job.wait_for("host_retired")["host"] == first["hosts"][0] == "n1"
    assert job.wait_for("replica_started", replica=0, attempt=1)["hosts"] != ["n1"]

    job.process.send_signal(signal.SIGKILL)
    wait_until(lambda: not children(daemons) and not job.processes(), 120)
    job.open_gate(60)
    start(network, job).finish()
    assert job.events("job_started")[1]["step"] == 60, "the last copy was not saved"
    assert audit(job)[-1].keys() == {0, 1}
    assert not children(daemons)


def make_stale(network, new_job, tables, **monarch):
    """Replica 0, which writes the checkpoints, returns from a cut link to a host that cannot kill it."""
    daemons = {host: start_daemon(network, host) for host in NODES}
    checkpoint = {"enable": True, "interval": 4, "keep_latest_k": 0}
    job = new_job(
        gates=[20],
        checkpoint=checkpoint,
        monarch=on_hosts(NODES, **monarch),
        fault_tolerance=SHORT_ROUNDS,  # Every commit is then saved, so a stale one would show on disk.
        **tables,
    )
    stale, _ = reach_gate(start(network, job), 20)
    daemon = psutil.Process(daemons[stale["hosts"][0]].pid)
    for process in (daemon, *daemon.children(recursive=True)):
        if process.pid not in stale["pids"]:
            process.suspend()
    cut_and_reconnect(job, network, stale, 20)
    return job, stale


def test_a_stale_replica_that_nothing_can_kill_neither_rejoins_nor_writes(network, new_job):
    job, stale = make_stale(network, new_job, {})
    job.finish()
    wait_until(lambda: not is_running(stale["pids"][0]), 90)

    assert causes(job) == [(0, "host_lost")]
    assert_healed_each_time(job)
    assert_fenced(job, stale, 20)


def test_a_stale_replica_is_refused_while_its_slot_has_no_successor(network, new_job):
    endless = {"step_seconds": 0.2, "training": {"steps": 10_000}}
    job, stale = make_stale(network, new_job, endless, max_restarts=0, restart_backoff_seconds=60)
    wait_until(lambda: not is_running(stale["pids"][0]), 90)
    gone_at = time.time()
    job.wait_for("commit", lambda commit: commit["time"] > gone_at)
    job.process.send_signal(signal.SIGINT)
    job.finish(75)

    assert causes(job) == [(0, "host_lost")]
    assert not job.events("sync_retried")
    assert {tuple(commit["participants"]) for commit in job.events("commit") if commit["step"] > 20} == {(1,)}
    assert_no_stale_checkpoint(job, 20)
    audit(job)


def test_a_host_that_does_not_share_the_run_folder_is_bad_input(network, new_job):
    job = new_job(monarch=on_hosts(["n1"]), fault_tolerance={"num_replicas": 1})
    network.run("n1", "mount", "-t", "tmpfs", "own-disk", job.folder)
    start_daemon(network, "n1")
    start(network, job).finish(2)
    assert "put dump_folder on a file system that all hosts share" in job.output


def test_a_script_is_launched_heals_and_resumes(network, new_job):
    daemons = [start_daemon(network, host) for host in ("n1", "n2")]
    job = new_job(monarch=on_hosts(["n1", "n2"]))
    launch_kill_and_resume(job, network.on("ctl", job.folder), lambda: job.signal_replica(1))
    assert not children(daemons)
