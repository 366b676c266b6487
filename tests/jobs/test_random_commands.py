"""Random pairs of commands against a real job, with a kill between the two of each pair.

`COMMANDS_SEED` and `COMMANDS_PAIRS` in the environment give another run, or a longer one.
"""

import contextlib
import os
import random
import re
import subprocess
import time

import psutil
from audit import lineage
from lab_network import wait_until
from operating import ENDLESS, assert_all_agree, command, save, saved_steps, start_command

from torchtitan_monarch.store.folders import inspect

SEED = int(os.environ.get("COMMANDS_SEED", 1))
NUM_PAIRS = int(os.environ.get("COMMANDS_PAIRS", 4))
NAMES = ["save"] * 3 + ["rollback"] * 3 + ["stop", "scale", "drain"]


def give(job, name, draw):
    words = {
        "rollback": ["--to", draw.choice(saved_steps(job))],
        "scale": [draw.randint(1, 3)],
        "drain": ["--replica", 0],
    }.get(name, [])
    print("giving", name, *words)
    return start_command(job, name, *words)


def kill(job, victim):
    print("killing", victim)
    if victim == "the controller":
        return job.process.kill()
    pids = {event["pids"][0] for event in job.events("replica_started")}
    ranks = [process for process in job.processes() if process.pid in pids]
    for rank in ranks if victim == "all replicas" else ranks[:1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.kill()


def wait_until_training(job):
    """Starts the job again if it has ended, as a scheduler would."""
    began = time.time()

    def is_training():
        if job.process.poll() is not None:
            assert job.process.returncode != 2, job.output
            job.start()
        events = job.events()
        last_stop = max((e["time"] for e in events if e["event"] == "stop_requested"), default=0)
        launch = [e for e in events if e["event"] == "job_started"][-1:]
        is_live = launch and launch[0]["pid"] == job.process.pid and launch[0]["time"] > last_stop
        since = max(began, launch[0]["time"]) if launch else began
        return is_live and sum(e["event"] == "commit" and e["time"] > since for e in events) > 2

    wait_until(is_training, 300)


def test_every_accepted_save_is_found_afterwards(new_job):
    draw = random.Random(SEED)
    job = new_job(
        **ENDLESS | {"step_seconds": 0.1},
        checkpoint={"enable": True, "interval": 10_000, "keep_latest_k": 0},
    ).start()
    wait_until_training(job)
    accepted = [save(job)]
    for _ in range(NUM_PAIRS):
        wait_until_training(job)
        pair = [give(job, draw.choice(NAMES), draw)]
        # The kill comes at a random moment of the first command, or after it. Every moment must do.
        with contextlib.suppress(subprocess.TimeoutExpired):
            pair[0].wait(draw.choice([0.5, 1.0, 2.0, None]))
        kill(job, draw.choice(["one replica", "one replica", "all replicas", "the controller"]))
        pair.append(give(job, draw.choice(NAMES), draw))
        for process in pair:
            output = process.communicate()[0]
            print(process.returncode, output)
            assert "Traceback" not in output and process.returncode in (0, 1, 2)
            if process.args[3] == "save" and process.returncode == 0:
                accepted.append(int(re.search(r"Step (\d+) is saved in", output)[1]))
            if process.args[3] == "rollback" and process.returncode == 0:
                assert job.events("rollback", step=int(process.args[-1]))
    wait_until_training(job)
    command(job, "stop")
    assert job.process.wait() == 75, job.output

    found = [inspect(path) for path in job.run_dir.glob("checkpoint/**/step-*")]
    assert len(accepted) > 1 and set(accepted) <= {each.step for each in found if not each.find_damage()}
    written = [event["step"] for event in job.events("checkpoint")]
    assert all(sum(each.step == step for each in found) >= written.count(step) for step in written)
    assert lineage(job.events()) and assert_all_agree(job)
