"""Memory copies under a real limit, such as a pod or a SLURM job has."""

import contextlib
import os
import re
import uuid
from pathlib import Path

import pytest
from audit import audit
from cluster_drills import HOST, ON_THE_CPU
from jobs import CLI
from lab_network import Network, wait_until
from operating import ENDLESS_ALONE, command
from spare_drills import memory_copies_in, train_on

pytestmark = [pytest.mark.lab, pytest.mark.timeout(600)]

LIMIT_BYTES = 3 << 30
# Training fits in this, but the copy store leaves at least 256 MiB free under such a limit.
MARGIN_BYTES = 150 << 20


class Cgroup:
    def __init__(self):
        own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        self._is_v1 = "memory" in own
        parent = Path("/sys/fs/cgroup", f"memory{own['memory']}" if self._is_v1 else "")
        self.folder = parent / f"titan-lab-{uuid.uuid4().hex[:8]}"
        self.folder.mkdir()
        (self.folder / ("memory.limit_in_bytes" if self._is_v1 else "memory.max")).write_text(
            str(LIMIT_BYTES)
        )
        self.enter = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', self.folder / "cgroup.procs"]

    def read(self, name):
        return {
            key: int(value) for key, value in map(str.split, (self.folder / name).read_text().splitlines())
        }

    @property
    def used_bytes(self):
        stat = self.read("memory.stat")
        return stat["rss" if self._is_v1 else "anon"] + stat["shmem"]

    @property
    def num_killed(self):
        return self.read("memory.oom_control" if self._is_v1 else "memory.events")["oom_kill"]

    def remove(self):
        with contextlib.suppress(OSError):
            self.folder.rmdir()
        return not self.folder.exists()


@pytest.fixture
def cgroup():
    cgroup = Cgroup()
    yield cgroup
    wait_until(cgroup.remove)


def test_a_host_whose_limit_is_filled_by_shared_memory_says_so_and_trains_on(cgroup, tmp_path, new_job):
    with Network(tmp_path) as network:
        daemon = [*cgroup.enter, *network.on("n1"), *HOST, "--listen", "n1"]
        network.start("daemon", daemon, env={**os.environ, **ON_THE_CPU})
        job = new_job(**ENDLESS_ALONE, monarch={"scheduler": "hosts", "hosts": {"addresses": ["n1"]}})
        controller = [*network.on("ctl", job.folder), *CLI]

        job.start(command=controller).wait_for("memory_copy")
        assert len(memory_copies_in(network.processes())) == 2
        ballast_bytes = LIMIT_BYTES - cgroup.used_bytes - MARGIN_BYTES
        command(job, "stop")
        job.finish(75)

        (shared := tmp_path / "shared-memory").mkdir()
        network.run("n1", "mount", "-t", "tmpfs", "-o", f"size={LIMIT_BYTES}", "ballast", shared)
        network.run("n1", *cgroup.enter, "fallocate", f"--length={ballast_bytes}", shared / "ballast")
        num_copies = len(job.events("memory_copy"))

        job.start(command=controller)
        warning = job.wait_for("warning", lambda event: "too little memory" in event["detail"])["detail"]
        assert cgroup.folder.name in warning and "as shared memory" in warning
        assert int(re.search(r"at least (\d+) MB more", warning)[1]) > 50, "the advice leaves no headroom"
        wait_until(lambda: warning in job.output)
        train_on(job, 10)
        assert not memory_copies_in(network.processes()) and len(job.events("memory_copy")) == num_copies
        assert job.events("fault_cost")[-1]["killed_rank"] == "nothing"
        command(job, "stop")
        job.finish(75)
        audit(job)

        job.start("--fault_tolerance.enable_memory_copies", "true", command=controller).finish(2)
        assert cgroup.num_killed == 0
