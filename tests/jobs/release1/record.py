"""Records weights/ and runs/ with the code of release 1, which is commit 7c46d4e.

    git worktree add ../release1 7c46d4e
    .venv-0.3/bin/python tests/jobs/release1/record.py ../release1

Record again only to add a run or after changing the recipe, never to make a test pass.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "support"))

from jobs import SUPPORT, Job
from release1_runs import FOLDER, FRESH, STORED, final_weights, prepare, prepare_resume, weights_file

# Checkpoints and events hold the path of their run, so it says nothing of whoever records.
WORK = Path("/tmp/run")
# The stored events then have a failure and a recovery, and the two cursors differ.
KILL = '\n[chaos]\nenable = true\nfaults = [{ kind = "kill", replica = 1, step = 10 }]\n'


@contextlib.contextmanager
def new_job(checkout):
    WORK.mkdir()
    job = Job(WORK)
    job.environment["PYTHONPATH"] = os.pathsep.join([str(checkout), str(SUPPORT)])
    try:
        yield job
    finally:
        job.close()
        shutil.rmtree(WORK)


def store_run(job, name):
    """Keep what the job would have left, had its machine died just after the first checkpoint."""
    step = STORED[name]
    prepare(job, name)
    if name == "stored_defaults":
        job.config.write_text(job.config.read_text() + KILL)
    job.start(f"--checkpoint.interval={step}").finish()

    stored = FOLDER / "runs" / name
    shutil.rmtree(stored, ignore_errors=True)
    shutil.copytree(job.checkpoint(step), stored / "checkpoint" / f"step-{step}")
    with (stored / "events.jsonl").open("w") as file:
        for line in (job.run_dir / "events.jsonl").read_text().splitlines(keepends=True):
            file.write(re.sub(f'(?<="){re.escape(socket.gethostname())}(?=["/])', "host.invalid", line))
            if json.loads(line)["event"] == "checkpoint":
                break


def main():
    parser = argparse.ArgumentParser(description="Record runs with the code of release 1.")
    parser.add_argument("checkout", type=Path, help="a checkout of release 1")
    parser.add_argument("names", nargs="*", default=[*FRESH, *STORED], help="the runs; by default, all")
    args = parser.parse_args()
    checkout = args.checkout.resolve()
    if not (checkout / "torchtitan_monarch").is_dir():
        parser.error(f"{checkout} has no torchtitan_monarch; name a checkout of release 1.")

    for name in args.names:
        if name in STORED:
            with new_job(checkout) as job:
                store_run(job, name)
        with new_job(checkout) as job:
            (prepare_resume if name in STORED else prepare)(job, name).start().finish()
            weights_file(name).parent.mkdir(exist_ok=True)
            torch.save(final_weights(job), weights_file(name))
        print(f"recorded {name}", flush=True)


if __name__ == "__main__":
    main()
