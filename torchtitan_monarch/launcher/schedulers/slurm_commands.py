"""SLURM's commands. They use plain columns, whose form is the same in every version, and never JSON."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.cluster import HOST_MODULE, run_name

OLDEST_VERSION = (20, 2)
_TIMEOUT_SECONDS = 120.0
# A controller under sbatch has its own job's shape and GPUs in its environment, and the variables
# for squeue, sinfo and scancel are filters that would hide the run's jobs.
_NOT_INHERITED = re.compile(
    r"SLURM_(?!CONF|JWT$).*|(SLURMD|SRUN|SQUEUE|SINFO|SCANCEL)_.*|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)


def run(*words: str, script: str = "") -> str:
    """The command's output. Raises `OSError` with what it said if it fails."""
    environment = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    try:
        # Its own session keeps Ctrl-C from it.
        result = subprocess.run(
            words, input=script, env=environment, capture_output=True, text=True, errors="replace",
            timeout=_TIMEOUT_SECONDS, start_new_session=True,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise OSError(f"{words[0]} did not answer in {_TIMEOUT_SECONDS:.0f} s") from None
    if result.returncode:
        raise OSError(" ".join(result.stderr.split()) or f"{words[0]} exited {result.returncode}")
    return result.stdout


def check_version(banner: str) -> None:
    """`banner` is the output of `sbatch --version`."""
    found = re.search(r"(\d+)\.(\d+)", banner)
    if found and (int(found[1]), int(found[2])) < OLDEST_VERSION:
        needed = "{}.{:02}".format(*OLDEST_VERSION)
        raise ConfigError(
            f"This cluster has SLURM {found[0]}, and {needed} or later is needed. "
            'On an older one, start daemons in an allocation and use monarch.scheduler = "hosts".'
        )


def own_jobs(job: Job) -> list[str]:
    """Options that select every job of this run, whichever controller submitted it."""
    return [f"--user={os.getuid()}", f"--name={_job_name(job)}"]


def _job_name(job: Job) -> str:
    """It has the run's id, so that a new run at the same path cancels no job of the old one."""
    return run_name(job.run_dir) + (f"-{job.run.id}" if job.run else "")


def queue(job: Job) -> dict[str, tuple[str, str]]:
    """The state and its reason, by id, of each job that has not ended."""
    output = run("squeue", "--noheader", "--all", "--format=%i|%T|%r", *own_jobs(job))
    rows = (line.split("|", 2) for line in output.splitlines() if line.count("|") >= 2)
    return {number: (state, reason) for number, state, reason in rows}


def nodes(job: Job) -> dict[str, str]:
    """The address of each node that a job may get, by its name."""
    wanted = job.monarch.slurm.partition or os.environ.get("SBATCH_PARTITION")
    output = run("sinfo", "--noheader", "--all", "--Node", "--format=%N|%o|%P")
    rows = [line.split("|") for line in output.splitlines() if line.count("|") == 2]
    chosen = [r for r in rows if (r[2].rstrip("*") in wanted.split(",") if wanted else r[2].endswith("*"))]
    return {name: address for name, address, _ in chosen or rows}


def sbatch_words(job: Job, excluded: Iterable[str] = ()) -> list[str]:
    """Options go on the command line, where each is one word whatever it holds."""
    slurm = job.monarch.slurm
    num_gpus = job.monarch.procs_per_host if slurm.gpus_per_node is None else slurm.gpus_per_node
    extra = [word for word in slurm.extra_args if not word.startswith("--exclude=")]
    excluded = [*(w.partition("=")[2] for w in slurm.extra_args if w not in extra), *sorted(excluded)]
    options = {
        "job-name": _job_name(job),
        "nodes": job.monarch.hosts_per_replica,
        "ntasks-per-node": 1,
        "output": "/dev/null",  # SLURM would expand % in a path, so the script opens the log.
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.time_limit,
        "signal": slurm.notice_seconds and f"TERM@{slurm.notice_seconds}",
        "gres": num_gpus and ":".join(filter(None, ["gpu", slurm.gpu_type, str(num_gpus)])),
        "cpus-per-task": slurm.cpus_per_node,
        "exclude": ",".join(excluded),
    }
    words = ["sbatch", "--parsable", "--no-requeue", "--export=ALL"]
    words += [f"--{name}={value}" for name, value in options.items() if value]
    if slurm.exclusive:
        words += ["--exclusive", *([] if any(word.startswith("--mem") for word in extra) else ["--mem=0"])]
    return words + extra


def script(job: Job, controller: str, ticket: str, log: Path) -> str:
    slurm = job.monarch.slurm
    srun = ["srun", "--kill-on-bad-exit=1", "--cpu-bind=none"]
    srun += [f"--cpus-per-task={slurm.cpus_per_node}"] if slurm.cpus_per_node else []
    named = ["sh", "-c", 'exec "$@" --name "$SLURMD_NODENAME"', "sh"]
    daemon = [sys.executable, "-m", HOST_MODULE, "--secret-file", str(job.secret_file)]
    daemon += ["--call", controller, "--ticket", ticket]
    lines = [
        "#!/bin/bash",
        f"exec >>{shlex.quote(str(log))} 2>&1 || exit",
        "set -e",
        slurm.setup.strip(),
        f"exec {shlex.join(srun + named)} \\\n    {shlex.join(daemon)}",
    ]
    return "".join(f"{line}\n" for line in lines if line)
