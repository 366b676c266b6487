"""A real SLURM on the lab's network: `ctl` is the login node, and n1 to n3 compute."""

import os
import secrets
import shutil
import sys
import sysconfig
from pathlib import Path

from cluster_packages import slurm_root
from lab_network import NODES, python_paths, wait_until
from lab_packages import run

_STATE = "/run/lab"  # Short, because it holds Unix sockets.
_CONFIG = {
    "ClusterName": "lab",
    "SlurmctldHost": "ctl",
    "SlurmUser": "root",
    "AuthInfo": f"socket={_STATE}/munge",
    "StateSaveLocation": f"{_STATE}/controller",
    "SlurmctldPidFile": f"{_STATE}/controller.pid",
    "SlurmdSpoolDir": f"{_STATE}/%n",
    "SlurmdPidFile": f"{_STATE}/%n.pid",
    "MailProg": "/bin/true",
    "MpiDefault": "none",
    "SelectType": "select/cons_tres",
    "TopologyPlugin": "topology/tree",
    "GresTypes": "gpu",
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "CANCEL",
    # One kernel serves all the nodes, so nothing is confined and their sizes are as declared.
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "SlurmdParameters": "config_overrides",
    "PropagateResourceLimits": "NONE",
    "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=2",
    "ReturnToService": 1,  # With 2, a node that a test has set down returns at its next ping.
    "SlurmdTimeout": 40,
    "MessageTimeout": 5,
    "KillWait": 30,
    "NodeName": "n[1-3] CPUs=2 RealMemory=4000 Gres=gpu:fake:1",
}
_PARTITIONS = ("train Default=YES PriorityTier=1 GraceTime=60", "urgent PriorityTier=2")
_SWITCHES = ("left Nodes=n[1-2]", "right Nodes=n3", "core Switches=left,right")


class Slurm:
    """Its GPUs are fake: SLURM counts and assigns them, but each is /dev/null. It ends with the network."""

    def __init__(self, network, release="trixie"):
        self._network = network
        self._root = slurm_root(release)
        state = network.folder / "slurm"
        for name in ("etc", "controller", *NODES):
            (state / name).mkdir(parents=True)
        lines = [f"{key}={value}" for key, value in _CONFIG.items()]
        lines += [f"PartitionName={partition} Nodes=ALL" for partition in _PARTITIONS]
        (state / "etc/slurm.conf").write_text("\n".join(lines) + "\n")
        (state / "etc/gres.conf").write_text("Name=gpu Type=fake File=/dev/null\n")
        (state / "etc/topology.conf").write_text("".join(f"SwitchName={each}\n" for each in _SWITCHES))
        if release != "bookworm":  # 22.05 has no such plugin, and needs none.
            (state / "etc/cgroup.conf").write_text("CgroupPlugin=disabled\n")
        (state / "key").write_bytes(secrets.token_bytes(128))
        (state / "key").chmod(0o600)

        same = ["/proc", "/sys", "/dev", "/etc/hosts", "/etc/resolv.conf", *python_paths(), network.folder]
        if sys.base_prefix == "/usr":  # The tree has a /usr of its own, with no Python in it.
            same.append(sysconfig.get_path("stdlib"))
            for name in ("python3", Path(sys.executable).resolve().name):
                shutil.copy(sys.executable, self._root / "usr/bin" / name)
        mounts = [*zip(same, same, strict=True), (state, _STATE), (state / "etc", "/etc/slurm")]
        (self._root / "etc/hosts").touch()
        for host in ("ctl", *NODES):
            network.run(host, "mount", "-t", "tmpfs", "tmp", self._root / "tmp")
            for source, target in mounts:
                network.run(host, "mount", "--mkdir", "--rbind", source, f"{self._root}{target}")

        files = {"key-file": "key", "socket": "munge", "pid-file": "munge.pid", "seed-file": "seed"}
        options = [f"--{option}={_STATE}/{name}" for option, name in files.items()]
        network.start("munged", [*self.on("ctl"), "munged", "--foreground", "--force", *options])
        wait_until((state / "munge").exists)
        network.start("slurmctld", [*self.on("ctl"), "slurmctld", "-D"])
        for node in NODES:
            network.start(f"slurmd-{node}", [*self.on(node), "slurmd", "-D", "-N", node])
        wait_until(lambda: set(self.run("sinfo", "--noheader", "--format=%t").split()) == {"idle"})

    def on(self, host, cwd="/"):
        path = "PATH=/usr/sbin:/usr/bin:/sbin:/bin"
        return [
            *self._network.on(host),
            "chroot",
            self._root,
            "env",
            f"--chdir={cwd}",
            "--unset=TMPDIR",
            path,
        ]

    def run(self, *command, cwd="/", env=os.environ):
        return run(*self.on("ctl", cwd), *command, env=env)

    def queue(self, *options):
        """Each job's state, by id."""
        rows = self.run("squeue", "--noheader", "--format=%i %T", *options).splitlines()
        return dict(row.split() for row in rows)

    def job_on(self, node):
        (job_id,) = self.queue(f"--nodelist={node}", "--states=RUNNING")
        return job_id
