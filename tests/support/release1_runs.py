"""Sets up the runs of tests/jobs/release1, for the tests and for the script that records them."""

import shutil
import tomllib
from pathlib import Path

from jobs import read_weights

FOLDER = Path(__file__).parents[1] / "jobs/release1"
FRESH = ("diloco", "local_sgd_two_ranks", "per_step")
# Each stored run, and the step of its checkpoint.
STORED = {"stored_defaults": 40, "stored_two_ranks": 8}

_WORDS = ("a", "replica", "heals", "from", "its", "peer", "and", "the", "quorum", "commits", "one", "round")


def prepare(job, name):
    """Give a new job the named config, and the text that the recipe reads."""
    shutil.copy(FOLDER / "configs" / f"{name}.toml", job.config)
    return write_text(job)


def write_text(job):
    lines = (" ".join(_WORDS[(n * n + k * n + k**3) % 12] for k in range(5 + n % 23)) for n in range(400))
    documents = (f'{{"text": "{n}: {line}"}}\n' for n, line in enumerate(lines))
    (job.folder / "text.jsonl").write_text("".join(documents))
    return job


def prepare_resume(job, name):
    shutil.copytree(FOLDER / "runs" / name, job.run_dir)
    return prepare(job, name)


def final_weights(job):
    return read_weights(job.checkpoint(tomllib.loads(job.config.read_text())["training"]["steps"]))


def weights_file(name):
    return FOLDER / "weights" / f"{name}.pt"
