"""Builds and runs SLURM's commands, and the script of a job.

The commands are asked for plain columns, whose form is the same in every version, and never for JSON.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.cluster import run_name
from torchtitan_monarch.launcher.schedulers.lease import HOST_MODULE

NODE_ENDED = "has no daemon any more"
"""A job's script logs this for a node on which it will not start the daemon again."""

_TIMEOUT_SECONDS = 120.0
OLDEST_VERSION = (20, 2)
# A controller under sbatch has its own job's shape and GPUs in its environment, and the variables
# for squeue, sinfo and scancel are filters that would hide the run's jobs.
_NOT_INHERITED = re.compile(
    r"SLURM_(?!CONF|JWT$).*|(SLURMD|SRUN|SQUEUE|SINFO|SCANCEL)_.*|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)


def run_command(*words: str, script: str = "", cwd: str | None = None) -> str:
    """Return a command's output. If the command fails, raise `OSError` with what it said."""
    environment = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    try:
        # A new session keeps Ctrl-C from the command.
        result = subprocess.run(
            words, input=script, env=environment, capture_output=True, text=True, errors="replace",
            cwd=cwd, timeout=_TIMEOUT_SECONDS, start_new_session=True,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise OSError(f"{words[0]} did not answer in {_TIMEOUT_SECONDS:.0f} s") from None
    if result.returncode:
        raise OSError(" ".join(result.stderr.split()) or f"{words[0]} exited {result.returncode}")
    return result.stdout


def check_version(banner: str) -> None:
    """Raise `ConfigError` if `banner`, the output of `sbatch --version`, shows a SLURM that is too old."""
    found = re.search(r"(\d+)\.(\d+)", banner)
    if found and (int(found[1]), int(found[2])) < OLDEST_VERSION:
        needed = "{}.{:02}".format(*OLDEST_VERSION)
        raise ConfigError(
            f"This cluster has SLURM {found[0]}, and {needed} or later is needed. "
            'On an older one, start daemons in an allocation and use monarch.scheduler = "hosts".'
        )


def own_jobs(job: Job) -> list[str]:
    """Return the options that select every job of this run, whichever controller submitted it."""
    return [f"--user={os.getuid()}", f"--name={_job_name(job)}"]


def _job_name(job: Job) -> str:
    """Name the jobs with the run's id, so that a new run at the same path cancels no job of the old run."""
    return run_name(job.run_dir) + (f"-{job.run.id}" if job.run else "")


def list_jobs(job: Job) -> dict[str, tuple[str, str]]:
    """Return the state and its reason, by id, of each job that has not ended."""
    output = run_command("squeue", "--noheader", "--all", "--format=%i|%T|%r", *own_jobs(job))
    rows = (line.split("|", 2) for line in output.splitlines() if line.count("|") >= 2)
    return {number: (state, reason) for number, state, reason in rows}


def list_nodes(job: Job) -> dict[str, str]:
    """Return the address of each node that a job may get, by the node's name."""
    wanted = job.monarch.slurm.partition or os.environ.get("SBATCH_PARTITION")
    output = run_command("sinfo", "--noheader", "--all", "--Node", "--format=%N|%o|%P")
    rows = [line.split("|") for line in output.splitlines() if line.count("|") == 2]

    def is_chosen(partition: str) -> bool:
        if wanted:
            return partition.rstrip("*") in wanted.split(",")
        return partition.endswith("*")  # SLURM stars its default partition.

    chosen = [row for row in rows if is_chosen(row[2])]
    return {name: address for name, address, _ in chosen or rows}


def shrink(job: Job, job_id: str, kept: Collection[str]) -> set[str]:
    """Give SLURM back a running job's nodes other than `kept`, and return the nodes that the job still has.

    The node that runs the job's script always stays. Raises `OSError` on a cluster that lets no job shrink.
    """
    words = ["squeue", "--noheader", "--all", "--states=RUNNING", "--format=%i|%B|%N", *own_jobs(job)]
    rows = (line.split("|") for line in run_command(*words).splitlines())
    first, listed = next((row[1:] for row in rows if row[0] == job_id), ("", ""))
    nodes = set(run_command("scontrol", "show", "hostnames", listed).split()) if listed else set()
    staying = nodes & {first, *kept}
    if staying and staying != nodes:
        with tempfile.TemporaryDirectory() as folder:  # scontrol may leave scripts in its working folder.
            node_list = ",".join(sorted(staying))
            run_command("scontrol", "update", f"JobId={job_id}", f"NodeList={node_list}", cwd=folder)
    return staying


def sbatch_words(job: Job, num_nodes: int, excluded: Iterable[str] = ()) -> list[str]:
    """Return the `sbatch` command.

    Options go on the command line, where each is one word whatever it holds.
    """
    slurm = job.monarch.slurm
    num_gpus = job.monarch.procs_per_host if slurm.gpus_per_node is None else slurm.gpus_per_node
    extra = [word for word in slurm.extra_args if not word.startswith("--exclude=")]
    excluded_by_user = [word.partition("=")[2] for word in slurm.extra_args if word not in extra]
    options = {
        "job-name": _job_name(job),
        "nodes": num_nodes,
        "ntasks-per-node": 1,
        "output": "/dev/null",  # SLURM would expand % in a path, so the script opens the log.
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.time_limit,
        "signal": slurm.notice_seconds and f"TERM@{slurm.notice_seconds}",
        "gres": num_gpus and ":".join(filter(None, ["gpu", slurm.gpu_type, str(num_gpus)])),
        "cpus-per-task": slurm.cpus_per_node,
        "exclude": ",".join([*excluded_by_user, *sorted(excluded)]),
    }
    words = ["sbatch", "--parsable", "--no-requeue", "--no-kill", "--export=ALL"]
    words += [f"--{name}={value}" for name, value in options.items() if value]
    if slurm.exclusive:
        words.append("--exclusive")
        if not any(word.startswith("--mem") for word in extra):
            words.append("--mem=0")
    return words + extra


def batch_script(job: Job, controller: str, ticket: str, log: Path) -> str:
    """Return the script of a job, which keeps a daemon on each of the job's nodes.

    Each node has a step of its own, so that nothing that happens to one node ends another node's daemon.
    A daemon that was killed (137), or that the controller may want again (0), is started again.
    """
    slurm = job.monarch.slurm
    srun = ["srun", "--nodes=1", "--ntasks=1", "--immediate=120", "--cpu-bind=none"]
    if slurm.cpus_per_node:
        srun.append(f"--cpus-per-task={slurm.cpus_per_node}")
    # With a topology, SLURM gives each task the path of switches to its node, such as `core.leaf3.node7`.
    located = 'exec "$@" --name "$SLURMD_NODENAME" --rack="${SLURM_TOPOLOGY_ADDR%"$SLURMD_NODENAME"}"'
    daemon = [sys.executable, "-m", HOST_MODULE, "--secret-file", str(job.secret_file)]
    daemon += ["--call", controller, "--ticket", ticket]
    lines = [
        "#!/bin/bash",
        f"exec >>{shlex.quote(str(log))} 2>&1 || exit",
        "set -e",
        slurm.setup.strip(),
        "set +e",
        "serve() {",
        "    while true; do",
        f'        {shlex.join(srun)} --nodelist="$1" \\',
        f"            {shlex.join(['sh', '-c', located, 'sh'])} \\",
        f"            {shlex.join(daemon)}",
        f'        case $? in 0 | 137) sleep 1 ;; *) echo "$1 {NODE_ENDED}"; return ;; esac',
        "    done",
        "}",
        "steps=()",  # A bare `wait` would also wait for whatever `setup` has left in the background.
        'for node in $(scontrol show hostnames); do serve "$node" & steps+=($!); done',
        'wait "${steps[@]}"',
    ]
    return "".join(f"{line}\n" for line in lines if line)
