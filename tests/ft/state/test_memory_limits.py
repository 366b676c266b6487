"""The limits are read from fake `/proc` and cgroup trees, laid out as the kernel lays them out."""

import pytest

from torchtitan_monarch.ft.memory.budget import MemoryBudget
from torchtitan_monarch.ft.state.memory_limits import MemoryLimit, memory_limits

GB = 1 << 30
HOST = MemoryLimit("the host", 512 * GB, 400 * GB, 3 * GB)
NO_LIMIT_IN_V1 = 9223372036854771712


def fake_tree(folder, membership, mounts, cgroups):
    """`mounts` has the root, the mount point and the type of each. Returns the fake `/proc`."""
    files = {
        "proc/meminfo": f"MemTotal: {512 << 20} kB\nMemAvailable: {400 << 20} kB\nShmem: {3 << 20} kB\n",
        "proc/self/cgroup": membership,
        "proc/self/mountinfo": "".join(
            f"30 20 0:5 {root} {folder / point} rw shared:4 - {kind}\n" for root, point, kind in mounts
        ),
    }
    for cgroup, contents in cgroups.items():
        files |= {f"{cgroup}/memory.{name}": text for name, text in contents.items()}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}".rstrip() + "\n")
    return folder / "proc"


def v2(limit, used, high="max"):
    stat = f"anon 1\nfile {7 * GB}\nshmem {4 * GB}\ninactive_file {GB}\nactive_file {GB}"
    stat += f"\nslab_reclaimable {GB}\nslab_unreclaimable {GB}"
    return {"max": limit, "high": high, "current": used, "stat": stat}


def v1(limit, used, inherited):
    stat = (
        f"shmem 1\nhierarchical_memory_limit {inherited}\ntotal_shmem {4 * GB}\ntotal_inactive_file {3 * GB}"
    )
    return {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}


V2 = "cgroup2 cgroup2 rw"
V1 = "cgroup cgroup rw,memory"
CASES = {
    "a pod, which sees only its own cgroup": (
        ("0::/", [("/", "cg", V2)], {"cg": v2(64 * GB, 23 * GB)}),
        [("/", 64, 44)],
    ),
    "a SLURM task, whose job has the limit": (
        (
            "0::/slurm/job_7/step_0",
            [("/", "cg", V2)],
            {
                "cg/slurm": v2("max", 300 * GB),
                "cg/slurm/job_7": v2(100 * GB, 53 * GB),
                "cg/slurm/job_7/step_0": v2("max", 13 * GB, high=90 * GB),
            },
        ),
        [("/slurm/job_7/step_0", 90, 80), ("/slurm/job_7", 100, 50)],
    ),
    "version 1 beside an empty version 2": (
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7\n0::/",
            [("/", "unified", V2), ("/", "cpu", "cgroup cgroup rw,cpu,cpuacct"), ("/", "cg", V1)],
            {
                "cg/slurm": v1(NO_LIMIT_IN_V1, 300 * GB, NO_LIMIT_IN_V1),
                "cg/slurm/job_7": v1(100 * GB, 53 * GB, 100 * GB),
            },
        ),
        [("/slurm/job_7", 100, 50)],
    ),
    "a container in version 1, under a limit that it cannot see": (
        ("4:memory:/pod/app", [("/pod/app", "cg", V1)], {"cg": v1(NO_LIMIT_IN_V1, 23 * GB, 64 * GB)}),
        [("/pod/app", 64, 44)],
    ),
    "no cgroup is mounted": (("0::/user", [], {}), []),
}


@pytest.mark.parametrize("case", CASES)
def test_cached_files_count_as_free_and_shared_memory_as_used(tmp_path, case):
    tree, expected = CASES[case]
    cgroups = [
        MemoryLimit(f"the cgroup {name}", total * GB, free * GB, 4 * GB) for name, total, free in expected
    ]
    assert memory_limits(fake_tree(tmp_path, *tree)) == [HOST, *cgroups]


def test_this_hosts_limits_can_be_read():
    assert all(0 <= limit.free_bytes <= limit.total_bytes for limit in memory_limits())


def test_the_tightest_limit_decides_and_keeps_its_headroom():
    def room(free_bytes, held_bytes):
        pod = MemoryLimit("the cgroup /fake", 100 * GB, free_bytes, 0)
        return MemoryBudget(lambda: [HOST, pod]).room(held_bytes)

    assert room(50 * GB, 0).num_bytes == room(20 * GB, 30 * GB).num_bytes == 40 * GB
    assert room(4 * GB, 0).num_bytes == 2 * GB
    assert room(GB // 8, 0).num_bytes == 0
    assert not room(4 * GB, 30 * GB).is_pressed and room(3 * GB, 30 * GB).is_pressed
