"""This scheduler runs a job as a SkyPilot task: the controller on the first node, and hosts on the rest."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from torchtitan_monarch import background
from torchtitan_monarch.config.clusters import split_host
from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_COMPLETED, EXIT_FAILED, ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.cluster import run_name
from torchtitan_monarch.launcher.schedulers.hosts import HostsScheduler
from torchtitan_monarch.launcher.schedulers.lease import HOST_MODULE, LeaseConnection
from torchtitan_monarch.launcher.schedulers.submission import (
    heed_ctrl_c,
    own_command,
    to_yaml,
    without_blanks,
)
from torchtitan_monarch.store import events

NODE_IPS = "SKYPILOT_NODE_IPS"
# A daemon that the controller cannot dismiss must end by itself, or the cluster would stay up.
_IDLE_SECONDS = 600
_VISIT_SECONDS = 60.0


class SkyPilotScheduler(HostsScheduler):
    """Treats the task's other nodes as a fixed pool, on which the task itself starts the daemons."""

    starts_daemons = True

    def __init__(self, job: Job, report: events.EventSink) -> None:
        nodes = os.environ.get(NODE_IPS, "").split() or [f"node{n}" for n in range(_count_nodes(job))]
        super().__init__(job, report, nodes[1:])

    @classmethod
    def is_outside(cls) -> bool:
        return NODE_IPS not in os.environ

    @classmethod
    def submit(cls, job: Job) -> int:
        return _launch(job)

    def describe(self) -> str:
        return f"# {shlex.join(_launch_words(self._job, 'TASK.yaml'))}\n{to_yaml(task(self._job))}"

    def _wants_gpus(self) -> bool | None:
        return True if self._job.monarch.skypilot.resources.get("accelerators") else None

    def _prepare(self) -> str:
        address = super()._prepare()
        background.keep_running("spares", self._keep_spares)
        return address

    def _dial(self, address: str) -> LeaseConnection:
        return LeaseConnection.dial(split_host(address), self.secret)

    def _keep_spares(self) -> None:
        """Connect to each daemon that has no lease now and then, which restarts its idle time."""
        while not self._closed.wait(_VISIT_SECONDS):
            with self._lock:
                spares = self._free.keys() - self._retired
            for address in spares:
                with contextlib.suppress(OSError):
                    self._dial(address).close()

    def _give_back_all(self) -> None:
        """Dismiss the daemons, since the task ends only when every node's command has."""
        for address in self._addresses:
            with contextlib.suppress(OSError), contextlib.closing(self._dial(address)) as connection:
                connection.send(dismiss=True)


def task(job: Job) -> dict[str, object]:
    """Return the task that runs this command on the first node, and a daemon on each other node."""
    settings = job.monarch.skypilot
    if job.run_dir.is_relative_to(job.cwd):
        raise ConfigError(
            f"dump_folder ({job.run_dir}) is in the working folder, of which each node has its own copy; "
            "make it an absolute path on storage that all nodes mount (monarch.skypilot.volumes)."
        )

    def in_workdir(path: Path) -> str:
        path = Path(os.path.abspath(path))
        if not path.is_relative_to(job.cwd):
            raise ConfigError(f"SkyPilot copies only the working folder to the nodes; move {path} into it.")
        return f"./{path.relative_to(job.cwd)}"

    options = ["--idle-seconds", str(_IDLE_SECONDS), "--secret-file", str(job.secret_file)]
    daemon = shlex.join([settings.python, "-m", HOST_MODULE, *options])
    run = [
        'if [ "$SKYPILOT_NODE_RANK" = 0 ]; then',
        f"  {shlex.join(own_command(job, settings.python, in_workdir))}",
        "else",
        f"  nodes=(${NODE_IPS})",
        "  # SkyPilot ends the whole task if one node's command fails, so only a bad set-up may.",
        f'  until {daemon} --listen "${{nodes[$SKYPILOT_NODE_RANK]}}"; do',
        f"    case $? in {EXIT_BAD_INPUT} | 126 | 127) exit {EXIT_BAD_INPUT} ;; *) sleep 1 ;; esac",
        "  done",
        "fi\n",
    ]
    fields: dict[str, object] = {
        "name": _name(job),
        "num_nodes": _count_nodes(job),
        "resources": settings.resources,
        "workdir": ".",
        "file_mounts": settings.file_mounts,
        "volumes": settings.volumes,
        "envs": settings.environment,
        "setup": settings.setup,
        "run": "\n".join(run),
    }
    return without_blanks(fields)


def _launch(job: Job) -> int:
    """Launch the task. SkyPilot shows the price and asks first, and takes the cluster down afterwards."""
    text = to_yaml(task(job))
    if shutil.which("sky") is None:
        raise ConfigError('monarch.scheduler is "skypilot", but sky is not on PATH; install SkyPilot.')
    heed_ctrl_c()
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        try:
            status = subprocess.run(_launch_words(job, file.name)).returncode
        except KeyboardInterrupt:  # On its own, `sky launch` would only stop showing the log.
            print(
                "note: taking the cluster down; a new launch resumes from the last checkpoint.",
                file=sys.stderr,
            )
            subprocess.run(["sky", "down", "--yes", _name(job)])
            return EXIT_FAILED
    if status:  # It may only have lost the log of a task that still trains, so the cluster is left alone.
        print(f"note: the cluster may still be up; `sky down {_name(job)}` ends it.", file=sys.stderr)
    return EXIT_FAILED if status else EXIT_COMPLETED


def _launch_words(job: Job, path: str) -> list[str]:
    return ["sky", "launch", "--down", "--cluster", _name(job), path]


def _name(job: Job) -> str:
    return job.monarch.skypilot.name or run_name(job.run_dir)


def _count_nodes(job: Job) -> int:
    return 1 + job.num_hosts
