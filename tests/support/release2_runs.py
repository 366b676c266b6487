"""Sets up the runs of tests/jobs/release2, for the tests and for the script that records them."""

import shutil
from pathlib import Path

from jobs import LAUNCH, read_weights

FOLDER = Path(__file__).parents[1] / "jobs/release2"
# Each stored run, and the release of TorchTitan that it is for.
STORED = {
    "diloco_text": "0.3",
    "local_sgd_stream": "0.3",
    "loop_script": "0.3",
    "trainer_script": "0.3",
    "diloco_stream": "0.4",
    "exact_chat": "0.4",
}
# Those that are also recorded from their first step to their last, with no stop.
FRESH = ("diloco_text", "loop_script", "diloco_stream")


def unpack(name, folder):
    """The runs are archives because git keeps no modes, dates or empty folders."""
    shutil.unpack_archive(FOLDER / "stored" / f"{name}.tar.xz", folder)


def prepare(job, name):
    """Give a new job the named config and script, and the data and the model that they read."""
    unpack("inputs", job.folder)
    shutil.copy(FOLDER / "jobs" / f"{name}.toml", job.config)
    if (script := FOLDER / "jobs" / f"{name}.py").exists():
        shutil.copy(script, job.folder / "script.py")
    return job


def prepare_resume(job, name):
    unpack(name, job.folder)
    return prepare(job, name)


def start(job):
    if (job.folder / "script.py").exists():
        job.process = job.spawn([*LAUNCH, "--config", job.config, "script.py"])
        return job
    return job.start()


def outcome(job):
    """What the last launch did: where it began, the data of each commit, and the final weights."""
    events = job.events()
    first = max(number for number, event in enumerate(events) if event["event"] == "job_started")
    commits = [event for event in events[first:] if event["event"] == "commit"]
    return {
        "first_step": events[first]["step"],
        "data": sorted(
            [each["step"], each["replica"], each["data"], each["data_digest"]] for each in commits
        ),
        "weights": read_weights(job.checkpoint(commits[-1]["step"])),
    }


def outcome_file(name, kind):
    """`kind` is `fresh` or `resumed`."""
    return FOLDER / "outcomes" / f"{name}.{kind}.pt"


def put_text_beside_a_linked_folder(job):
    """Make the folder `corpus`. Its linked file comes first, and would end any job that read it."""
    for name in ("corpus", "elsewhere"):
        (job.folder / name).mkdir()
    (job.folder / "text.jsonl").rename(job.folder / "corpus/text.jsonl")
    (job.folder / "elsewhere/bad.jsonl").write_text("{oops\n")
    (job.folder / "corpus/link").symlink_to("../elsewhere")
