"""A host with another secret or another version is refused at once, with the cause and the fix."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import strangers
from cluster_drills import HOST
from jobs import CLI
from operating import start_lighthouse

from torchtitan_monarch import __version__, background, net
from torchtitan_monarch.access import secret_files
from torchtitan_monarch.adapters.titan.workload import TitanWorkload
from torchtitan_monarch.config import overlay
from torchtitan_monarch.config.schema import ChaosConfig, FaultToleranceConfig, MonarchConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers import open_scheduler, skypilot

# Runs a module as another release would, which differs only in its number.
AS_3_1 = """
import runpy, sys
from torchtitan_monarch import version
version.__version__ = "3.1.0"
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture
def held():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start_daemon(held, free_address, monkeypatch):
    monkeypatch.setenv("GPU_PLATFORM", "cpu")

    def start(*options, command=HOST):
        address = free_address()
        words = [*command, "--listen", address, *map(str, options)]
        daemon = held.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE, text=True))
        held.callback(daemon.kill)
        return address, daemon.stdout.readline()

    return start


@pytest.fixture
def start_scheduler(held, tmp_path):
    def start(**table):
        monarch = overlay.apply(MonarchConfig(), [("job.toml", table)], "monarch")
        settings = FaultToleranceConfig(num_replicas=1)
        job = Job(monarch, settings, ChaosConfig(), tmp_path / "run", TitanWorkload(b"", ()))
        scheduler = open_scheduler(job)
        held.callback(scheduler.close)
        scheduler.start()
        scheduler.survey = {"folder": str(tmp_path), "lock": str(tmp_path / "lock"), "paths": {}}
        return job, scheduler

    return start


def stand_in_for_old_daemon(held, answer):
    """Returns the address of a listener that gives any caller this answer, and hangs up."""
    listener = held.enter_context(net.listen(net.LOOPBACK))
    held.callback(listener.shutdown, socket.SHUT_RDWR)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.recv(1 << 16)
                    connection.sendall(answer)

    background.start("old daemon", serve)
    return "{}:{}".format(*listener.getsockname())


def test_the_version_has_one_source():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert "version" not in project["project"]
    assert project["tool"]["hatch"]["version"]["path"] == "torchtitan_monarch/version.py"
    words = [sys.executable, "-m", "torchtitan_monarch", "--version"]
    assert subprocess.run(words, capture_output=True, text=True).stdout == f"{__version__}\n"


def test_a_host_with_another_home_works_once_the_file_is_copied(start_daemon, start_scheduler, tmp_path):
    theirs = tmp_path / "their home/secret"
    address, said = start_daemon(command=["env", f"{secret_files.VARIABLE}={theirs}", *HOST])
    assert str(theirs) in said
    _, scheduler = start_scheduler(scheduler="hosts", hosts={"addresses": [address]})
    with pytest.raises(ConfigError, match=f"{address}.*another secret") as refusal:
        scheduler.acquire("hosts0", 1)

    (ours,) = re.findall(r"Copy (\S+) to that host", str(refusal.value))
    theirs.write_bytes(Path(ours).read_bytes().replace(b"\n", b"\r\n"))
    assert scheduler.acquire("hosts1", 1)[0].host == address


def test_each_job_has_its_own_secret_in_the_run_folder(start_daemon, start_scheduler, tmp_path, monkeypatch):
    path = tmp_path / "run/job.secret"
    address, _ = start_daemon("--secret-file", path)  # As under SkyPilot, it starts before the controller.
    monkeypatch.setenv(skypilot.NODE_IPS, f"{net.LOOPBACK} {address}")
    first, killed = start_scheduler(scheduler="skypilot", skypilot={"num_spare_nodes": 0})
    second, scheduler = start_scheduler(scheduler="skypilot", skypilot={"num_spare_nodes": 0})
    assert secret_files.read_secret(path) == second.token != first.token
    assert path.stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr("sys.argv", ["torchtitan-monarch", "train", "job.toml"])  # The task repeats it.
    assert second.token not in scheduler.describe() + repr(second)

    killed.close()
    assert scheduler.acquire("hosts0", 1)[0].host == address
    scheduler.close()
    assert not path.exists()


def test_a_host_of_another_release_is_refused(held, start_daemon, start_scheduler):
    old = stand_in_for_old_daemon(held, b'{"unfit": "has torchtitan-monarch 0.1.0; install the same."}\n')
    new, _ = start_daemon(command=[sys.executable, "-c", AS_3_1, HOST[-1]])
    for address, message in (
        (old, f"older release.*Install torchtitan-monarch {__version__} there"),
        (new, f"torchtitan-monarch 3.1.0.*the controller.*{__version__}.*install the same"),
    ):
        _, scheduler = start_scheduler(scheduler="hosts", hosts={"addresses": [address]})
        with pytest.raises(ConfigError, match=message):
            scheduler.acquire("hosts0", 1)

    # A controller from before the handshake begins so, and takes `unfit` for bad input.
    answer = strangers.answer_to(new, b'{"identity": "x", "software": "torchtitan-monarch 0.1.0"}\n')
    assert re.search("3.1.0.*install the same", json.loads(answer)["unfit"])


def test_a_replica_is_refused_by_a_lighthouse_that_differs(held, new_job, tmp_path):
    job = new_job(monarch={"enable": False})
    _, with_another_secret = start_lighthouse(job, **{secret_files.VARIABLE: str(tmp_path / "another")})
    _, newer = start_lighthouse(job, command=[sys.executable, "-c", AS_3_1, "torchtitan_monarch"])
    urls = [with_another_secret, newer, f"http://{stand_in_for_old_daemon(held, b'')}"]

    replicas = [job.spawn([*CLI, job.config], TORCHFT_LIGHTHOUSE=url) for url in urls]
    assert [replica.wait() for replica in replicas] == [2, 2, 2], job.output
    assert re.search(f"another secret.*Copy the file .* to {secret_files.user_secret_path()}", job.output)
    assert f"torchtitan-monarch {__version__}, and the lighthouse has 3.1.0; install the same" in job.output
    assert f"not this version's lighthouse. Install torchtitan-monarch {__version__}" in job.output
    assert not job.events()
