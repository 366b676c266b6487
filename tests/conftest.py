import os

import pytest
from jobs import Job

# The tests run side by side, and threads that spin while they wait for a core are very slow.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A heap that grows in large steps of huge pages saves each process a third of its time in the kernel.
HEAP = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432:glibc.malloc.arena_max=1"


@pytest.fixture
def new_job(tmp_path):
    """Makes jobs from tables of settings, and ends whatever a failed test leaves running."""
    jobs = []

    def make(**tables):
        jobs.append(Job(tmp_path / f"job{len(jobs)}", **tables))
        jobs[-1].environment.setdefault("GLIBC_TUNABLES", HEAP)
        return jobs[-1]

    yield make
    for job in jobs:
        job.close()
