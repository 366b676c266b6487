"""Monarch cannot stop a mesh whose host is dead. Trying must not cost a descriptor each time."""

import subprocess
import sys

SCRIPT = """
import os, subprocess, sys
from pathlib import Path
from torchtitan_monarch import net
from torchtitan_monarch.launcher import monarch_settings, processes

monarch_settings.apply()
import monarch.actor
from torchtitan_monarch.background import in_background
from torchtitan_monarch.ft.roster.link.wire import Hello
from torchtitan_monarch.launcher.controller import spawner_main

spawner_main._STOP_TIMEOUT_SECONDS, spawner_main._ACKNOWLEDGE_SECONDS = 0.5, 0
monarch.actor.unhandled_fault_hook = lambda failure: None
controller, meshes = net.listen(net.LOOPBACK), spawner_main.MeshServer()
for name in "abcd":
    address = f"ipc://@ttm-test-{os.getpid()}-{name}"
    command = [sys.executable, "-m", "torchtitan_monarch.launcher.host", address, "--lifeline"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as host:
        hello = Hello(job="job", name=name, rank=0)
        meshes.spawn_agent(name, address, hello, "secret", "%s:%d" % controller.getsockname())
        processes.kill_tree(processes.identify(host.pid))
    in_background("offload", lambda: meshes.stop(name)).result()
    meshes.finish()
    print(sum(path.is_fifo() for path in Path("/proc/self/fd").iterdir()), flush=True)
os._exit(0)
"""


def test_lost_hosts_leave_no_pipes_behind():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    pipes = [int(count) for count in result.stdout.split()]
    assert len(pipes) == 4 and pipes[-1] <= pipes[0], (pipes, result.stderr)
