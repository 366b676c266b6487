"""Real daemons on loopback check their hosts, for a job and for `doctor --cluster`."""

import contextlib
import json
import os
import resource
import subprocess

import psutil
import pytest
from cluster_drills import HOST
from lab_network import wait_until

from torchtitan_monarch.config.fitness import Fitness, Problem
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.controller import cluster_doctor
from torchtitan_monarch.launcher.controller.run_lock import RunLock
from torchtitan_monarch.launcher.host.checks import DiscardServer
from torchtitan_monarch.launcher.schedulers import cluster, open_scheduler
from torchtitan_monarch.launcher.schedulers.lease import UnfitHostError
from torchtitan_monarch.store.events import name_of, to_raw

pytestmark = pytest.mark.xdist_group("host_checks")


@pytest.fixture(scope="module")
def daemons(free_address):
    """By address. `bad` is told to use GPUs that it cannot see."""

    def lower_memlock():  # As SLURM does.
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]))

    started = {}
    with contextlib.ExitStack() as stack:
        for name, platform in (("bad", "rocm"), ("good", "cpu"), ("other", "cpu")):
            address = free_address()
            environment = {**os.environ, "GPU_PLATFORM": platform, "ROCR_VISIBLE_DEVICES": ""}
            options = {"env": environment, "stdout": subprocess.PIPE, "preexec_fn": lower_memlock}
            daemon = started[name] = stack.enter_context(
                psutil.Popen([*HOST, "--listen", address], **options)
            )
            stack.callback(daemon.kill)
            daemon.address = address
        assert all(b"Listening" in daemon.stdout.readline() for daemon in started.values())
        yield started


@pytest.fixture
def on_hosts(cluster_job, daemons, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return lambda *names, **table: cluster_job(
        scheduler="hosts", hosts={"addresses": [daemons[name].address for name in names]}, **table
    )


def test_a_host_with_no_usable_gpu_is_set_aside_and_another_takes_its_place(on_hosts, daemons):
    events = {}
    scheduler = open_scheduler(
        on_hosts("bad", "good", "other"), lambda event: events.update({name_of(type(event)): to_raw(event)})
    )
    with contextlib.closing(scheduler):
        scheduler.start()
        # The bad host comes first, unless its daemon is slow to answer. Then it comes after the others.
        leased = []
        with pytest.raises(UnfitHostError):
            for name in ("first", "second", "third"):
                leased += scheduler.acquire(name, 1)
        assert events["host_retired"]["host"] == daemons["bad"].address and scheduler.capacity() == 2
        assert "GPU_PLATFORM=rocm, but" in events["host_retired"]["detail"]
        assert not daemons["bad"].children()

        leased += [scheduler.acquire(f"later{number}", 1)[0] for number in range(len(leased), 2)]
        assert {each.host for each in leased} == {daemons["good"].address, daemons["other"].address}
        assert events["hosts_checked"]["platform"] == "cpu"
        (worker,) = [child for child in daemons["good"].children() if "--lifeline" in child.cmdline()]
        soft, hard = worker.rlimit(psutil.RLIMIT_MEMLOCK)
        assert soft == hard
        assert worker.environ()["TRITON_CACHE_DIR"].startswith("/tmp/torchtitan-monarch-")


def test_hosts_that_are_set_aside_are_checked_again_and_none_at_all_is_bad_input(cluster_job, monkeypatch):
    monkeypatch.setattr(cluster, "_SET_ASIDE_SECONDS", 3600)
    scheduler = open_scheduler(cluster_job(scheduler="hosts", hosts={"addresses": ["a", "b", "c"]}))
    scheduler._set_aside(UnfitHostError("a", "no GPU"))
    scheduler._set_aside(UnfitHostError("b", "no GPU"))
    scheduler.retire("b", 0)  # As `drain --host` does.
    monkeypatch.setattr(cluster, "_SET_ASIDE_SECONDS", 0.2)
    with pytest.raises(ConfigError, match=r"No host has passed its checks\. c is unfit: no GPU"):
        scheduler._set_aside(UnfitHostError("c", "no GPU"))
    wait_until(lambda: scheduler.capacity() == 1)
    scheduler._try_again("b")
    assert scheduler._retired == {"a", "b"}


def test_all_hosts_have_one_platform_and_a_warning_is_given_once(cluster_job):
    events = []
    job = cluster_job(scheduler="hosts", hosts={"addresses": ["a", "b", "c"]})
    scheduler = open_scheduler(job, lambda event: events.append((name_of(type(event)), event.detail)))
    for host in "ab":
        scheduler._admit(host, Fitness("rocm", {"devices": "rocm, 8"}, [Problem("numa", False, "Stalls.")]))
    with pytest.raises(UnfitHostError, match="would train on cpu, and the other hosts on rocm"):
        scheduler._admit("c", Fitness("cpu", {}, []))
    assert events == [("hosts_checked", "rocm, 8"), ("warning", "a: Stalls.")]


def test_the_doctor_finds_a_sound_cluster_sound_beside_a_live_run(on_hosts, tmp_path, capsys):
    job = on_hosts("good", "other")
    live = RunLock(job.run_dir, "live")
    (tmp_path / "tokens.idx").touch()
    paths = {"pair": str(tmp_path / "tokens"), "glob": str(tmp_path / "*.idx")}
    assert cluster_doctor.examine_cluster(job, paths, [], as_json=False) == 0
    live.release()
    header, *rows, _, verdict = capsys.readouterr().out.splitlines()
    checks = ["bandwidth", "data", "devices", "locks", "memlock", "ports", "rdma", "storage", "versions"]
    assert sorted(row.split()[0] for row in rows) == checks and verdict == "No problems found."
    assert all(row.count("127.0.0.1") == 2 for row in rows) and header.startswith("Check")


def test_the_doctor_names_each_host_at_fault(on_hosts, daemons, tmp_path, capsys, monkeypatch):
    class Closed(DiscardServer):
        def __init__(self, host, secret):
            super().__init__(host, secret)
            self.close()

    monkeypatch.setattr(cluster_doctor, "DiscardServer", Closed)
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # As if each host had locks of its own.
    paths = {"dataloader.dataset_path": str(tmp_path / "absent")}
    assert cluster_doctor.examine_cluster(on_hosts("bad", "good"), paths, [], as_json=True) == 1
    findings = json.loads(capsys.readouterr().out)["findings"]
    bad, good = (
        {
            (f["check"], f["result"])
            for f in findings
            if f["host"] == daemons[name].address and f["result"] != "ok"
        }
        for name in ("bad", "good")
    )
    assert good == {("data", "error"), ("locks", "warning"), ("ports", "error")}
    assert bad - good >= {("platform", "error")}


def test_the_doctor_does_not_wait_for_ever_for_the_rest(
    on_hosts, cluster_job, daemons, free_address, capsys, monkeypatch
):
    monkeypatch.setattr(cluster_doctor, "_GATHER_SECONDS", 0.1)
    absent = free_address()
    addresses = [daemons["good"].address, absent]
    job = cluster_job(scheduler="hosts", hosts={"addresses": addresses})
    assert cluster_doctor.examine_cluster(job, {}, [], as_json=False) == 0
    printed = capsys.readouterr()
    assert "1 of 2 replicas and spares had no hosts" in printed.out and absent in printed.err


def test_a_slow_host_stands_out_and_a_large_cluster_fits_the_table():
    rates = [(f"n{number:02}", 1e8 if number == 7 else 1e9) for number in range(32)]
    _, usual, slow = cluster_doctor.render(
        list(cluster_doctor._judge_rates("bandwidth", rates, "how"))
    ).splitlines()
    assert "n00, n01, n02, n03 and 27 more" in usual and "1,000 MB/s" in usual
    assert slow.split()[:4] == ["bandwidth", "warning", "n07", "100"]


def test_the_doctor_clears_away_nothing_of_the_job_itself(cluster_job):
    job = cluster_job(scheduler="slurm", slurm={"time_limit": "2-00"}, kubernetes={"name": "mine"})
    apart = cluster_doctor._separate_from_run(job)
    assert (
        cluster.run_name(apart.run_dir) != cluster.run_name(job.run_dir) and not apart.monarch.kubernetes.name
    )
    assert "--time=15" in open_scheduler(apart).describe()
    with pytest.raises(ConfigError, match="set it to your cluster's"):
        cluster_doctor.examine_cluster(cluster_job(), {}, [], as_json=False)
