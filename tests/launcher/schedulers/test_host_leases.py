"""A real daemon on loopback, and the controller's end of its lease."""

import subprocess
import threading
import time

import psutil
import pytest
from cluster_drills import HOST
from lab_network import wait_until

from torchtitan_monarch import net
from torchtitan_monarch.access.secret_files import user_secret
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.schedulers import lease as lease_module
from torchtitan_monarch.launcher.schedulers.cluster import SharedPoll
from torchtitan_monarch.launcher.schedulers.lease import Lease, LeaseConnection, end_leases


@pytest.fixture
def daemon(free_address):
    address = free_address()
    command = [*HOST, "--listen", address, "--idle-seconds", "300"]
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        assert b"Listening" in process.stdout.readline()
        process.address = net.split_address(address)
        yield process
        if process.poll() is None:
            process.kill()


def worker_of(daemon):
    (worker,) = [child for child in daemon.children() if "--lifeline" in child.cmdline()]
    return worker


def take(daemon, marker):
    return Lease(LeaseConnection.dial(daemon.address, user_secret()), "here", marker, outage_seconds=900)


def test_a_host_serves_one_controller_at_a_time_and_keeps_nothing(daemon, tmp_path):
    first = take(daemon, tmp_path)
    with pytest.raises(ConnectionError, match="leased to the controller at"):
        take(daemon, tmp_path)
    assert first.why_lost() is None and daemon.children()
    assert end_leases([first]) == [] and not daemon.children()

    second = take(daemon, tmp_path)
    worker_of(daemon).kill()
    assert "worker ended with status -9" in wait_until(second.why_lost)
    end_leases([second])

    LeaseConnection.dial(daemon.address, user_secret()).send(dismiss=True)
    assert daemon.wait() == 0


def test_sigterm_is_a_notice_and_a_killed_daemon_takes_its_worker_along(daemon, tmp_path):
    lease = take(daemon, tmp_path)
    worker = worker_of(daemon)
    daemon.terminate()
    wait_until(lambda: lease.why_lost() is None and lease.has_notice)
    daemon.kill()
    assert "daemon on here is gone" in wait_until(lease.why_lost)
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_an_unfit_host_says_why_and_a_stranger_does_no_harm(daemon, tmp_path, monkeypatch):
    stranger = LeaseConnection.dial(daemon.address, user_secret())
    stranger.socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
    with pytest.raises(ConfigError, match="file system that all hosts share"):
        take(daemon, tmp_path / "absent")
    monkeypatch.setattr(lease_module, "software", lambda: "Python 2.7")
    with pytest.raises(ConfigError, match=r"the controller Python 2\.7; install the same"):
        take(daemon, tmp_path)


def test_a_port_in_use_is_bad_input(daemon):
    second = subprocess.run(
        [*HOST, "--listen", "{}:{}".format(*daemon.address)], capture_output=True, text=True
    )
    assert second.returncode == 2 and "free port" in second.stderr


def test_waiting_replicas_share_their_queries_of_the_cluster():
    queries, ages = [], []

    def query():
        queries.append(time.monotonic())
        return queries[-1]

    def wait():
        together.wait()
        called_at = time.monotonic()
        ages.append(called_at - poll.next())

    poll, together = SharedPoll(query, 0.5), threading.Barrier(50)
    threads = [threading.Thread(target=wait) for _ in range(50)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(ages) == 50 and max(ages) <= 0 and len(queries) < 10
