"""A fake of the GPU probe, for every process that has this folder on its PYTHONPATH.

Each probe takes the next verdict from the JSON list in the file that FAKE_PROBE_VERDICTS names.
"""

import json
import os
from pathlib import Path

from torchtitan_monarch import rocm
from torchtitan_monarch.config.fitness import Fitness, Problem


def _next_verdict(*arguments):
    path = Path(os.environ["FAKE_PROBE_VERDICTS"])
    verdict, *rest = json.loads(path.read_text()) or [None]
    path.write_text(json.dumps(rest))
    return verdict and rocm.DeviceFault(*verdict)


def _judge(needs):
    """The real checks probe nothing on a host with no GPU."""
    fault = _next_verdict()
    if fault is None:
        return Fitness("cpu", {"devices": "cpu"}, [])
    return Fitness("cpu", {}, [Problem("devices", True, fault.detail)], fault.held_bytes)


rocm.probe_devices = _next_verdict
rocm.judge_this_host = _judge
