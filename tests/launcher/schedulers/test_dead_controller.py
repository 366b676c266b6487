"""A dead controller's ranks get time to save. Here a rank is a process that ends when its input does."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import asdict

import psutil
import pytest
from cluster_drills import HOST
from jobs import SUPPORT
from lab_network import wait_until

from torchtitan_monarch import net
from torchtitan_monarch.access.secret_files import user_secret
from torchtitan_monarch.config.fitness import Needs
from torchtitan_monarch.launcher.schedulers.lease import SAVE_SECONDS, Lease, LeaseConnection, end_leases
from torchtitan_monarch.launcher.schedulers.local import LocalScheduler

RANK = """
import os, sys
from torchtitan_monarch.launcher.host.pid_folder import PidFolder
PidFolder.of(os.environ).add("rank")
print(flush=True)
sys.stdin.read()
"""

RECORDING_RANK = """
import os, sys
from torchtitan_monarch.launcher.host import frozen_ranks
from torchtitan_monarch.launcher.host.pid_folder import PidFolder
frozen_ranks.begin_record(PidFolder.of(os.environ).add("rank"))
frozen_ranks.begin_beating()
print(flush=True)
sys.stdin.read()
"""

CONTROLLER = """
import sys
from pathlib import Path
from torchtitan_monarch.config.schema import ChaosConfig, FaultToleranceConfig, MonarchConfig
from torchtitan_monarch.adapters.titan.workload import TitanWorkload
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.local import LocalScheduler
settings = FaultToleranceConfig(outage_timeout_seconds=float(sys.argv[2]))
job = Job(MonarchConfig(), settings, ChaosConfig(), Path(sys.argv[1]), TitanWorkload(b"", ()))
scheduler = LocalScheduler(job)
scheduler.start()
scheduler.acquire("hosts0", 1)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start():
    """Starts a process, and waits for its first line."""
    with contextlib.ExitStack() as stack:

        def run(*command, env=None):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
            stack.callback(process.kill)
            assert process.stdout.readline()
            return process

        yield run


def add_rank(start, owner, script=RANK):
    """The Monarch worker that `owner` started, and a new rank in its pid folder."""
    (worker,) = [child for child in psutil.Process(owner.pid).children() if "--lifeline" in child.cmdline()]
    return worker, start(sys.executable, "-c", script, env=worker.environ())


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_daemon_waits_for_the_ranks_of_a_dead_controller_only(start, free_address, tmp_path):
    address = net.split_address(free_address())
    daemon = start(*HOST, "--listen", "{}:{}".format(*address))

    def take(outage_seconds):
        return Lease(LeaseConnection.dial(address, user_secret()), "here", tmp_path, outage_seconds)

    def wait_for_end_of_lease():
        assert any(b"The lease is over" in line for line in daemon.stdout)
        assert not psutil.Process(daemon.pid).children()

    lease = take(900)
    patience = lease.connection.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
    assert patience == (900 + SAVE_SECONDS) * 1000
    worker, rank = add_rank(start, daemon)
    lease.connection.close()
    assert any(b"waiting" in line for line in daemon.stdout)
    with pytest.raises(ConnectionError, match="still saving"):
        take(900)
    assert not has_ended(worker)
    rank.stdin.close()
    assert rank.wait() == 0
    wait_for_end_of_lease()

    lease = take(900)
    _, rank = add_rank(start, daemon)
    assert end_leases([lease]) == [] and rank.wait() == -9
    wait_for_end_of_lease()

    lease = take(1)
    _, rank = add_rank(start, daemon)
    lease.connection.close()
    assert rank.wait() == -9
    wait_for_end_of_lease()


def test_a_daemon_ends_a_frozen_rank_and_the_next_lease_waits_for_its_gpu_memory(
    start, free_address, tmp_path
):
    verdicts = tmp_path / "verdicts.json"
    fake_probe = {"PYTHONPATH": str(SUPPORT / "fake_gpu_probe"), "FAKE_PROBE_VERDICTS": str(verdicts)}
    address = net.split_address(free_address())
    daemon = start(*HOST, "--listen", "{}:{}".format(*address), env=os.environ | fake_probe)

    lease = Lease(LeaseConnection.dial(address, user_secret()), "here", tmp_path, 900)
    _, rank = add_rank(start, daemon, RECORDING_RANK)
    rank.send_signal(signal.SIGSTOP)
    lease.connection.close()
    assert rank.wait() == -9
    assert any(b"The lease is over" in line for line in daemon.stdout)

    verdicts.write_text(json.dumps([("held", 90 << 30), ("held", 40 << 30), None]))
    needs = asdict(Needs(1, None, "auto", "auto"))
    lease = Lease(LeaseConnection.dial(address, user_secret()), "here", tmp_path, 900, needs=needs)
    assert not lease.fitness.why_unfit and json.loads(verdicts.read_text()) == []
    assert end_leases([lease]) == []


def test_a_local_host_ends_ranks_that_outlast_the_outage_timeout(start, tmp_path):
    controller = start(sys.executable, "-c", CONTROLLER, tmp_path, "1")
    worker, rank = add_rank(start, controller)
    controller.kill()
    assert rank.wait() == -9
    wait_until(lambda: has_ended(worker))


def test_a_new_local_controller_waits_for_ranks_that_are_saving(start, tmp_path, cluster_job, capfd):
    controller = start(sys.executable, "-c", CONTROLLER, tmp_path, "900")
    worker, rank = add_rank(start, controller)
    folder = os.path.dirname(worker.environ()["TORCHTITAN_MONARCH_PIDS"])
    controller.kill()
    controller.wait()

    successor = LocalScheduler(cluster_job(tmp_path))
    starting = threading.Thread(target=successor.start, daemon=True)
    starting.start()
    wait_until(lambda: "still saving" in capfd.readouterr().err)
    assert starting.is_alive() and not has_ended(worker)
    rank.stdin.close()
    starting.join()
    successor.close()
    assert rank.wait() == 0 and has_ended(worker) and not os.path.exists(folder)
