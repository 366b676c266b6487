"""The checks of a host at the start of each lease.

They run in a process of their own, since a daemon lasts for days and the GPU libraries answer only once.
"""

import json
import subprocess
import sys
from dataclasses import asdict
from typing import Any

from torchtitan_monarch import background, net, rocm
from torchtitan_monarch.config.fitness import Fitness, Needs, Problem
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.host import survey
from torchtitan_monarch.launcher.schedulers.lease import CHECK_SECONDS


def examine(request: dict[str, Any]) -> Fitness:
    """`request` is the controller's first message."""
    child = subprocess.Popen(
        [sys.executable, "-m", __name__, json.dumps(request)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        answer = child.communicate(timeout=CHECK_SECONDS)[0]
    except subprocess.TimeoutExpired:
        child.kill()
        # A process that is stuck in the kernel driver does not die when killed.
        background.start("reaper", child.communicate)
        return _failed(f"took over {CHECK_SECONDS:.0f} s")
    if child.returncode:
        return _failed(f"ended with status {child.returncode}")
    return Fitness.from_json(json.loads(answer.splitlines()[-1]))


def _failed(how: str) -> Fitness:
    message = f"Its checks {how}; read its daemon's log, and look for driver errors in `dmesg`."
    return Fitness("", {}, [Problem("devices", True, message)])


def _judge(request: dict[str, Any]) -> Fitness:
    fitness = rocm.judge_this_host(Needs(**request["needs"]))
    try:
        if interface := request.get("interface"):
            net.interface_address(interface)
    except ConfigError as error:
        fitness.problems.append(Problem("network", True, str(error)))
    if asked := request.get("survey"):
        fitness.problems.extend([*survey.lock_problems(asked["lock"]), *survey.data_problems(asked["paths"])])
        fitness.facts.update(locks="they hold between hosts", data=", ".join(asked["paths"]) or "no files")
    return fitness


if __name__ == "__main__":
    print(json.dumps(asdict(_judge(json.loads(sys.argv[1])))))
