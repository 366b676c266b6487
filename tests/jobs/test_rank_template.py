"""Ranks that are forked from a template, in real jobs."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
from lab_network import wait_until

RECIPE = """
import json, os, random
import numpy, torch
from paced_recipe import tiny as paced

IMPORTED_BY = os.getpid()

def tiny():
    facts = {
        "imported_by": IMPORTED_BY,
        "random": [random.random(), numpy.random.rand(), torch.rand(()).item()],
        "threads": torch.get_num_threads(),
        "cwd": os.getcwd(),
        "log": os.readlink("/proc/self/fd/1"),
    }
    with open(f"facts-{os.getpid()}.json", "w") as file:
        json.dump(facts, file)
    return paced()
"""

# Only the controller has a template of its own as it imports the recipe.
FREEZES_TEMPLATE = """
import os, signal
from paced_recipe import tiny
from torchtitan_monarch.launcher.host.template import Template

if Template._forked:
    os.kill(Template._forked._id.pid, signal.SIGSTOP)
"""


def named(job, name):
    return [process for process in job.processes() if process.name() == name]


def test_forked_ranks_share_nothing_and_outlive_their_template(new_job, tmp_path):
    job = new_job(base={"module": "spy"}, gates=[8], training={"steps": 40})
    (job.folder / "spy.py").write_text(RECIPE)
    long_folder = tmp_path / ("t" * 90)  # No socket's path would fit in it.
    long_folder.mkdir()
    job.environment["TMPDIR"] = str(long_folder)
    del job.environment["OMP_NUM_THREADS"]
    job.start().wait_for("commit", step=8)

    pids = [event["pids"][0] for event in job.events("replica_started")]
    assert sorted(pids) == sorted(process.pid for process in named(job, "titan-rank"))
    facts = [json.loads((job.folder / f"facts-{pid}.json").read_text()) for pid in pids]
    assert [each["imported_by"] for each in facts] == pids
    assert len({number for each in facts for number in each["random"]}) == 6
    assert {each["threads"] for each in facts} == {max(1, len(os.sched_getaffinity(0)) // 2)}
    assert {each["cwd"] for each in facts} == {str(job.folder)}
    assert len({each["log"] for each in facts}) == 2

    (template,) = named(job, "titan-template")
    assert template.cmdline() == psutil.Process(job.process.pid).cmdline(), "it imported for itself"
    assert not template.net_connections("inet")
    (socket_path,) = {each.laddr for each in template.net_connections("unix") if each.laddr}
    assert os.stat(os.path.dirname(socket_path)).st_mode & 0o077 == 0

    template.kill()
    wait_until(lambda: template.status() == psutil.STATUS_ZOMBIE)
    job.signal_replica(1, signal.SIGKILL)
    assert job.wait_for("replica_failed")["detail"].startswith("killed by SIGKILL")
    job.open_gate(8)
    job.finish()
    assert [event["replica"] for event in job.events("replica_failed")] == [1]
    assert {event["replica"] for event in job.events("commit", step=40)} == {0, 1}
    assert not os.path.exists(os.path.dirname(socket_path))


def test_a_template_that_is_slow_or_frozen_costs_no_failed_start(new_job):
    job = new_job(base={"module": "freezing"}, gates=[2], training={"steps": 8})
    (job.folder / "freezing.py").write_text(FREEZES_TEMPLATE)
    job.start().wait_for("lighthouse_started")
    children = psutil.Process(job.process.pid).children()
    (template,) = [child for child in children if child.status() == psutil.STATUS_STOPPED]
    time.sleep(35)  # The delay must outlast Monarch's 30 s, which is the subject here.
    template.resume()
    job.wait_for("commit", step=2, replica=1)
    assert len(named(job, "titan-rank")) == 2

    template.suspend()
    job.signal_replica(1)
    job.wait_for("replica_started", replica=1, attempt=1)
    template.resume()
    job.open_gate(2)
    job.finish()
    assert [event["cause"] for event in job.events("replica_failed")] == ["signal"]
    assert job.events("replica_rejoined", replica=1, attempt=1) and "Traceback" not in job.output


def test_importing_for_ranks_never_asks_the_gpu_runtime():
    """This torch may have no GPU runtime, so the one call that would start it is replaced."""
    script = """
import threading, torch
from torchtitan_monarch.launcher.host.template import find_obstacle
from torchtitan_monarch.launcher.patches.torch_gpus import assuming_gpus

def start_runtime():
    return 7

torch._C._cuda_getDeviceCount = start_runtime
with assuming_gpus(0):
    assert not torch.cuda.is_available()
with assuming_gpus(2):
    assert torch.cuda.is_available()
assert torch._C._cuda_getDeviceCount is start_runtime
assert find_obstacle() is None
threading.Thread(target=threading.Event().wait, daemon=True).start()
assert "thread" in find_obstacle()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
