"""Monarch cannot stop a mesh whose host is dead. Trying must not cost a descriptor each time."""

import subprocess
import sys

SCRIPT = """
import os, subprocess, sys, threading
from pathlib import Path
from torchtitan_monarch import net
from torchtitan_monarch.launcher import monarch_settings, processes

monarch_settings.apply()
import monarch.actor
from torchtitan_monarch.launcher.controller import private
from torchtitan_monarch.ft.runtime.threads import in_background
from torchtitan_monarch.launcher.controller import meshes
from torchtitan_monarch.launcher.schedulers.base import Allocation, Placement

meshes._STOP_TIMEOUT_SECONDS = 0.5
forget, forgotten = private.forget_proc_mesh, threading.Semaphore(0)
private.forget_proc_mesh = lambda *mesh: (forget(*mesh), forgotten.release())
monarch.actor.unhandled_fault_hook = lambda failure: None
controller = net.listen(net.LOOPBACK)
link = f"{net.LOOPBACK}:{controller.getsockname()[1]}"
for name in "abcd":
    address = f"ipc://@ttm-test-{os.getpid()}-{name}"
    command = [sys.executable, "-m", "torchtitan_monarch.launcher.host", address, "--lifeline"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as host:
        mesh = monarch.actor.attach_to_workers(name=name, ca="trust_all_connections", workers=[address])
        hosts = meshes.Hosts(Allocation(name, mesh, [name], Placement()), "job", link)
        processes.kill_tree(processes.identify(host.pid))
    in_background("offload", hosts.stop).result()
    forgotten.acquire()
    print(sum(path.is_fifo() for path in Path("/proc/self/fd").iterdir()), flush=True)
os._exit(0)
"""


def test_lost_hosts_leave_no_pipes_behind():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    pipes = [int(count) for count in result.stdout.split()]
    assert len(pipes) == 4 and pipes[-1] <= pipes[0], (pipes, result.stderr)
