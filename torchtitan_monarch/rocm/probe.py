"""The health probe before a restart. A sick GPU can hang or crash its caller, so a child asks."""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from torchtitan_monarch.rocm import build, detect, table
from torchtitan_monarch.rocm.worker import apply_changes

TIMEOUT_SECONDS = 30.0

# It leaves through _exit, to skip the runtime's slow teardown.
_CHILD = """
import os, sys
sys.path.append(sys.argv[1])
from torchtitan_monarch.rocm.health import main
status = main(*sys.argv[2:])
sys.stdout.flush()
os._exit(status)
"""


def run_probe(
    platform: str, indices: Sequence[int], shared: bool, environ: dict[str, str], seconds: float
) -> str | None:
    """Probe the GPUs that `environ` leaves visible, which the caller knows as `indices`."""
    arguments = [
        str(Path(__file__).parents[2]),
        platform,
        build.find_library(table.SONAMES[platform]),
        "shared" if shared else "exclusive",
        *map(str, indices),
    ]
    child = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _CHILD, *arguments],
        env=environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    try:
        verdict, errors = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        child.kill()
        # A process that is stuck in the kernel driver does not die when killed.
        threading.Thread(target=child.communicate, daemon=True).start()
        return f"GPUs {list(indices)} did not answer within {seconds:g} s"
    if child.returncode == 0:
        return None
    crash = f"the probe of GPUs {list(indices)} ended with status {child.returncode} {errors[-500:]}"
    return verdict.strip() or crash.strip()


def probe_devices(indices: Sequence[int] | None, shared: bool = False) -> str | None:
    """What is wrong with these of the visible GPUs (None: all), or None if nothing is.

    Each must give a context and return a copy intact. Unless `shared`, its memory must be free.
    """
    platform = detect.detect_platform()
    indices = range(detect.count_devices()) if indices is None else indices
    if platform == "cpu" or not indices:
        return None
    environ = apply_changes(os.environ, detect.device_environment(indices))
    return run_probe(platform, indices, shared, environ, TIMEOUT_SECONDS)
