import os

import pytest
import warm_start
from jobs import Job, new_environment

from torchtitan_monarch.adapters.versions import is_0_4

# The tests run side by side, and threads that spin while they wait for a core are very slow.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A heap that grows in large steps of huge pages saves each process a third of its time in the kernel.
HEAP = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432:glibc.malloc.arena_max=1"


def pytest_configure(config):
    config.addinivalue_line("markers", "cold: its jobs import everything for themselves, as a user's do")


def pytest_collection_modifyitems(config, items):
    other_release = "titan03" if is_0_4() else "titan04"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other_release)])
    items[:] = [item for item in items if not item.get_closest_marker(other_release)]
    # Tests with real jobs go first, so that the short ones keep every core busy until the end.
    items.sort(key=lambda item: "new_job" not in item.fixturenames)


@pytest.fixture(scope="session")
def warm_server():
    return warm_start.Server({"GLIBC_TUNABLES": HEAP, **new_environment()})


@pytest.fixture
def new_job(tmp_path, warm_server, request):
    """Makes jobs from tables of settings, and ends whatever a failed test leaves running."""
    jobs = []

    def make(**tables):
        jobs.append(Job(tmp_path / f"job{len(jobs)}", **tables))
        jobs[-1].environment.setdefault("GLIBC_TUNABLES", HEAP)
        if not any(map(request.node.get_closest_marker, ("cold", "lab"))):
            jobs[-1].server = warm_server
        return jobs[-1]

    yield make
    for job in jobs:
        job.close()
