"""The commands, a real request server and a real roster, with no trainer."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from lab_network import wait_until
from operating import command

from torchtitan_monarch.config.schema import FaultToleranceConfig, MonarchConfig
from torchtitan_monarch.ft.protocol.ledger import CommitIndex
from torchtitan_monarch.ft.protocol.roster import effects as fx
from torchtitan_monarch.ft.protocol.roster import events as ev
from torchtitan_monarch.ft.protocol.roster.requests import (
    DrainRequest,
    RequestFile,
    RollbackRequest,
    SaveBaseline,
    SaveRequest,
    ScaleRequest,
    StopRequest,
)
from torchtitan_monarch.ft.roster import request_client, request_server
from torchtitan_monarch.ft.roster.host import RosterHost
from torchtitan_monarch.ft.roster.request_server import RequestServer
from torchtitan_monarch.ft.settings import rules_of
from torchtitan_monarch.store.control_folder import ControlFolder
from torchtitan_monarch.store.events import name_of

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(request_server, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(request_client, "_POLL_SECONDS", 0.01)


@pytest.fixture
def launch(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(
            run_dir=tmp_path,
            capacity=None,
            hosts_per_replica=1,
            spares=(),
            has_roster=lambda: True,
            is_load_only=False,
            **keys,
        ):
            folder, settings = ControlFolder(run_dir), FaultToleranceConfig(**keys)
            config = dataclasses.replace(folder.checkpointing(), is_load_only=is_load_only)
            rules = rules_of("job", settings, config, total_steps=100, monarch=MonarchConfig())
            effects, events, name = [], [], f"server{time.monotonic_ns()}"
            host = RosterHost(
                rules,
                None,
                lambda event: events.append(name_of(type(event))),
                effects.append,
                None,
                folder.size(settings),
            )
            for slot in range(host.state.size):
                hosts = [f"node{slot * hosts_per_replica + n}" for n in range(hosts_per_replica)]
                host.add(ev.Arrived(f"worker{slot}", {"hosts": hosts}), 1)
            host.feed(ev.RosterTick())
            asked = []

            def ask(request):
                asked.append(request)
                num_left = capacity and capacity - len(host.state.drained_hosts)
                return host.ask(request, ev.HostSupply(num_left, hosts_per_replica, frozenset(spares)))

            opened = RequestServer(name, settings, config, ask, has_roster)
            stack.callback(opened.close)
            wait_until((folder.path / "checkpointing.json").exists)
            wait_until((folder.path / f"{name}.desk").exists)
            return SimpleNamespace(
                run_dir=run_dir,
                host=host,
                server=opened,
                name=name,
                folder=folder,
                effects=effects,
                events=events,
                asked=asked,
            )

        yield start


@pytest.mark.parametrize(
    ("words", "status", "says"),
    [
        ("scale 3", 0, "already 3"),
        ("scale 4", 0, "from 3 to 4"),
        ("scale 5", 1, "hosts for 4 replica(s) at most"),
        ("scale 1", 2, "min_replica_size"),
        ("scale 0", 2, "use `stop`"),
        ("scale 33", 2, "int8"),
        (f"scale {10**30}", 2, "out of range"),
        ("drain --replica 3", 2, "give 0 to 2"),
        ("drain --replica -1", 2, "give 0 to 2"),
        (f"drain --replica {10**30}", 2, "give 0 to 2"),
        ("drain --host node9", 2, "['node0', 'node1', 'node2']"),
        ("save", 1, "load_only"),
        ("rollback --to 8", 2, "no checkpoint"),
    ],
)
def test_each_request_is_answered_with_its_reason(launch, words, status, says):
    job = launch(capacity=4, is_load_only=True, num_replicas=3, min_replica_size=2, delta_dtype="int8")
    assert says in command(job, *words.split(), status=status)
    assert job.host.state.size == (4 if words == "scale 4" else 3)
    wait_until(lambda: {path.suffix for path in job.folder.path.iterdir()} == {".desk", ".json"})


def test_a_drain_can_be_repeated_and_needs_a_host_to_spare(launch):
    job = launch(capacity=3)
    assert "will not use node1" in command(job, "drain", "--host", "node1")
    assert "already on its way out" in command(job, "drain", "--replica", 1)
    assert "no host to spare" in command(job, "drain", "--host", "node0", status=1)
    assert job.effects == [fx.BarHost("node1")]


def test_a_nodes_name_drains_all_its_pods_and_a_pods_name_only_that_pod(launch):
    job = launch(spares=["node1#2", "node10", "node0#2"])
    command(job, "drain", "--host", "node1")
    assert "No replica trains on node0#2" in command(job, "drain", "--host", "node0#2")
    assert job.host.state.drained_hosts == {"node1", "node1#2", "node0#2"}


def test_one_other_host_is_enough_to_drain_a_host_but_not_a_replica(launch):
    job = launch(capacity=4, hosts_per_replica=2, spares=["spare0", "spare1"], num_replicas=1)
    assert "No replica trains on spare1" in command(job, "drain", "--host", "spare1")
    assert "can have 3 host(s), and needs 4" in command(job, "drain", "--replica", 0, status=1)
    assert "that host in place of node1" in command(job, "drain", "--host", "node1")
    assert "no host to spare" in command(job, "drain", "--host", "spare0", status=1)
    assert job.effects == [fx.BarHost("spare1"), fx.BarHost("node1")]


def test_a_command_that_only_queues_its_work_says_so(launch):
    job = launch()
    for words in (["drain", "--replica", 0], ["scale", 3], ["stop"]):
        assert command(job, *words).startswith("Queued: ")


def test_a_save_fails_if_the_job_ends_first(launch):
    job = launch()
    with ThreadPoolExecutor() as pool:
        saving = pool.submit(command, job, "save", status=1)
        wait_until(lambda: job.asked)
        assert not saving.done()
        job.server.close()
        assert "No job is running" in saving.result()


def test_a_second_stop_is_no_second_signal(launch):
    job = launch()
    command(job, "stop")
    assert "already" in command(job, "stop") and not job.host.state.is_urgent
    assert "stopping" in command(job, "scale", 3, status=1)


def test_the_size_lasts_until_a_stop_command_or_a_change_of_the_config(launch):
    def size_at_launch(*words, **keys):
        job = launch(**keys)
        size = job.host.state.size
        if words:
            command(job, *words)
        job.server.close()
        return size

    assert [size_at_launch("scale", 5), size_at_launch("stop"), size_at_launch("scale", 1)] == [2, 5, 2]
    assert [size_at_launch(), size_at_launch(num_replicas=3), size_at_launch()] == [1, 3, 2]


def test_with_no_job_the_commands_say_so_at_once(launch, tmp_path):
    assert "holds no run" in command(SimpleNamespace(run_dir=tmp_path / "typo"), "stop", status=2)
    job = launch()
    job.server.close()
    assert "No job is running" in command(job, "stop", status=1)
    (left := job.folder.path / "killed.desk").touch()
    os.utime(left, (time.time() - 120,) * 2)
    assert "last sign of one was 2 min" in command(job, "stop", status=1)


def test_a_request_that_nobody_takes_is_withdrawn(launch, monkeypatch):
    monkeypatch.setattr(request_client, "TAKE_SECONDS", 0.2)
    job = launch(has_roster=lambda: False)
    command(job, "stop", status=1)
    assert not job.folder.names(".request")


def test_what_a_killed_command_leaves_is_never_carried_out(launch):
    is_open = threading.Event()
    job = launch(has_roster=is_open.is_set)
    job.folder.write("for-an-earlier-launch.request", RequestFile(StopRequest(), ("another",)))
    job.folder.write("old.request", RequestFile(ScaleRequest(size=9), (job.name,)))
    os.utime(job.folder.path / "old.request", (time.time() - 120,) * 2)
    (job.folder.path / "torn.request").write_text("{")
    is_open.set()
    assert "already 2" in command(job, "scale", 2)
    wait_until(lambda: job.folder.names(".answer") == ["old", "torn"])
    assert job.host.state.stop is None


def test_of_several_servers_only_one_takes_a_request(launch):
    jobs = [launch() for _ in range(4)]
    for size in range(3, 13):
        command(jobs[0], "scale", size)
    assert sum(job.events.count("job_resized") for job in jobs) == 10


def test_frozen_storage_is_named(launch, monkeypatch):
    """A call that never returns is the fake for a frozen mount."""
    job, thaw = launch(), threading.Event()
    monkeypatch.setattr(request_client, "FROZEN_SECONDS", 0.2)
    monkeypatch.setattr(request_client.RequestClient, "_server_ages", lambda _: thaw.wait() and {})
    assert "has not answered" in command(job, "stop", status=1)
    thaw.set()


@needs_root
def test_only_the_owner_of_the_run_folder_gives_commands(launch):
    def scale_as_nobody(run_dir):
        script = (
            "import os, sys, locale, shutil; from torchtitan_monarch import cli; "
            "import torchtitan_monarch.ft.roster.request_client; "
            f"os.setuid({NOBODY}); sys.exit(cli.main(sys.argv[1:]))"
        )
        return subprocess.run([sys.executable, "-c", script, "scale", run_dir, "3"], capture_output=True)

    parent = Path(tempfile.mkdtemp())  # Others cannot enter pytest's own folders.
    try:
        for folder in (parent, parent / "roots", parent / "theirs"):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o777)
        os.chown(parent / "theirs", NOBODY, -1)
        roots, theirs = launch(parent / "roots"), launch(parent / "theirs")
        refused = scale_as_nobody(roots.run_dir)
        assert refused.returncode == 1 and b"Only the owner" in refused.stderr
        assert scale_as_nobody(theirs.run_dir).returncode == 0
        assert (roots.host.state.size, theirs.host.state.size) == (2, 3)
        roots.server.close(), theirs.server.close()
    finally:
        shutil.rmtree(parent)


@pytest.mark.parametrize(
    ("asked", "text"),
    [
        (ScaleRequest(size=3), '{"type":"Scale","size":3}'),
        (DrainRequest(host="h"), '{"type":"Drain","host":"h"}'),
        (StopRequest(), '{"type":"Stop"}'),
        (
            SaveRequest(after=SaveBaseline(CommitIndex(1, 2), 8), is_for_rollback=True),
            '{"type":"Save","after":[[1,2],8],"is_for_rollback":true}',
        ),
        (
            RollbackRequest(step=4, skips_data=True, id="i", was_accepted=True),
            '{"type":"Rollback","step":4,"skips_data":true,"id":"i","was_accepted":true}',
        ),
    ],
)
def test_a_request_keeps_its_bytes_whatever_the_classes_are_called(tmp_path, asked, text):
    folder = ControlFolder(tmp_path)
    folder.create()
    folder.write("a.request", RequestFile(asked, ("s",), "r"))
    assert (folder.path / "a.request").read_text() == f'{{"request":{text},"desks":["s"],"run":"r"}}'
