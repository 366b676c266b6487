"""Records stored/ and outcomes/ with the code of release 2, which is commit 1e9d669.

    git worktree add ../release2 1e9d669
    .venv-0.3/bin/python tests/jobs/release2/record.py ../release2
    .venv/bin/python tests/jobs/release2/record.py ../release2

Each command records the runs of its own TorchTitan release. Record again only to add a run, never to make a
test pass. An outcome may also be replaced by a change that is meant to alter what is trained.
"""

import argparse
import contextlib
import getpass
import json
import os
import re
import shutil
import signal
import socket
import sys
import tarfile
import time
import uuid
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "support"))

import hf_models
from jobs import SUPPORT, Job, offline_hub
from release1_runs import write_text
from release2_runs import FOLDER, FRESH, STORED, outcome, outcome_file, prepare, prepare_resume, start

from torchtitan_monarch.adapters.versions import is_0_4

# Checkpoints and events hold the path of their run, so it says nothing of whoever records.
WORK = Path("/tmp/run")
TEMPLATE = (
    "Today is {{ strftime_now('%d %b %Y') }}.\n"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# In this time zone it is always yesterday, so even a test on the day of the recording runs on a later date.
A_DAY_BEHIND = "LATE+24"


@contextlib.contextmanager
def new_job(checkout):
    WORK.mkdir()
    job = Job(WORK)
    job.environment["PYTHONPATH"] = os.pathsep.join([str(checkout), str(SUPPORT)])
    job.environment |= offline_hub(WORK / "hub") | {"TZ": A_DAY_BEHIND}
    try:
        yield job
    finally:
        job.close()
        shutil.rmtree(WORK)


def pack(name, paths):
    def without_owner(member):
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    (FOLDER / "stored").mkdir(exist_ok=True)
    with tarfile.open(FOLDER / "stored" / f"{name}.tar.xz", "w:xz") as archive:
        for path in paths:
            archive.add(path, path.name, filter=without_owner)


def store_inputs(job):
    """They are stored too, since a later transformers may make another model or tokenizer."""
    write_text(job)
    (WORK / "texts").mkdir()
    shutil.copy(WORK / "text.jsonl", WORK / "texts/train.jsonl")
    with (WORK / "chats.jsonl").open("w") as file:
        for n in range(120):
            turns = [{"role": "user", "content": f"{n} + 7?"}, {"role": "assistant", "content": f"{n + 7}"}]
            print(json.dumps({"messages": turns}), file=file)
    np.save(WORK / "tokens.npy", (np.arange(4000) ** 2 % 293).astype(np.uint16))
    sizes = {"hidden_size": 8, "intermediate_size": 10, "head_dim": 4, "num_hidden_layers": 1}
    hf_models.make(WORK / "model", tie_word_embeddings=True, **sizes)
    (WORK / "model/chat_template.jinja").write_text(TEMPLATE)
    pack("inputs", [WORK / name for name in ("text.jsonl", "texts", "chats.jsonl", "tokens.npy", "model")])


def command(job, name, *words):
    process = job.spawn([sys.executable, "-m", "torchtitan_monarch", name, job.run_dir, *words])
    assert process.wait() == 0, job.output


def train_and_stop(job, step):
    """Stop the job soon after `step`. A rank is frozen meanwhile, since these jobs are over in a second."""
    since = time.time()
    start(job)
    while not any(each["time"] > since and each["step"] >= step for each in job.events("commit")):
        assert job.process.poll() is None, job.output
        time.sleep(0.005)
    job.signal_replica(0, signal.SIGSTOP)
    command(job, "stop")
    job.signal_replica(0, signal.SIGCONT)
    job.finish(75)


def store_run(job, name, checkout):
    prepare(job, name)
    if name == "diloco_text":
        train_and_stop(job, 26)
        command(job, "rollback", "--to", "8")
        train_and_stop(job, 12)
    else:
        train_and_stop(job, 8)
    remove_names_of_this_machine(job.run_dir, checkout)
    pack(name, [job.run_dir])


def remove_names_of_this_machine(run_dir, checkout):
    packages = {path for path in sys.path if path.endswith("site-packages")}
    folders = {str(checkout), str(SUPPORT.parents[1]), sys.prefix, sys.base_prefix + "/lib", *packages}
    folder = re.compile("|".join(map(re.escape, sorted(folders, key=len, reverse=True))).encode())
    host = re.compile(rb"\b%s\b" % re.escape(socket.gethostname()).encode())
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    for path in run_dir.rglob("*"):
        content = path.read_bytes() if path.is_file() else b""
        cleaned = folder.sub(b"/opt/python", content).replace(boot_id, str(uuid.UUID(int=0)).encode())
        cleaned = cleaned.replace(f"/tmp/{getpass.getuser()}/".encode(), b"/tmp/user/")
        if b"\0" not in content:  # A short name occurs in binary files by chance.
            cleaned = host.sub(b"host.invalid", cleaned)
        if cleaned != content:
            assert "checkpoint" not in path.parts, f"{path} names this machine, and has a checksum"
            path.write_bytes(cleaned)


def record(job, name, kind):
    outcome_file(name, kind).parent.mkdir(exist_ok=True)
    torch.save(outcome(start(job).finish()), outcome_file(name, kind))


def main():
    ours = [name for name, release in STORED.items() if (release == "0.4") == is_0_4()]
    parser = argparse.ArgumentParser(description="Record runs with the code of release 2.")
    parser.add_argument("checkout", type=Path, help="a checkout of release 2")
    parser.add_argument("names", nargs="*", default=ours, help="the runs; by default, all")
    args = parser.parse_args()
    checkout = args.checkout.resolve()
    if not (checkout / "torchtitan_monarch").is_dir():
        parser.error(f"{checkout} has no torchtitan_monarch; name a checkout of release 2.")

    if not (FOLDER / "stored/inputs.tar.xz").exists():
        with new_job(checkout) as job:
            store_inputs(job)
    for name in args.names:
        with new_job(checkout) as job:
            store_run(job, name, checkout)
        with new_job(checkout) as job:
            record(prepare_resume(job, name), name, "resumed")
        if name in FRESH:
            with new_job(checkout) as job:
                record(prepare(job, name), name, "fresh")
        print(f"recorded {name}", flush=True)


if __name__ == "__main__":
    main()
