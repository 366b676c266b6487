"""Records per_step/step-12 of tests/jobs/release1's `per_step` run, with release 2 on TorchTitan 0.3.

.venv/bin/python tests/store/format3/record_per_step.py CHECKOUT_OF_RELEASE_2
"""

import os
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1] / "support"))
# Checkpoints hold the path of their run, so it says nothing of whoever records.
WORK = Path("/tmp/run")

if __name__ == "__main__":
    from jobs import SUPPORT, Job
    from release1_runs import prepare

    WORK.mkdir()
    job = prepare(Job(WORK), "per_step")
    job.environment["PYTHONPATH"] = os.pathsep.join([os.path.abspath(sys.argv[1]), str(SUPPORT)])
    try:
        job.start("--checkpoint.interval=12").finish()
        shutil.rmtree(HERE / "per_step", ignore_errors=True)
        shutil.copytree(job.checkpoint(12), HERE / "per_step/step-12")
    finally:
        job.close()
        shutil.rmtree(WORK)
