import atexit
import contextlib
import gc
import os

import pytest
import warm_start
from copy_stores import assert_no_memory_is_left
from jobs import Job, new_environment, offline_hub

from torchtitan_monarch import net
from torchtitan_monarch.adapters.versions import is_0_4

# The tests run side by side, and threads that spin while they wait for a core are very slow.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A heap that grows in large steps of huge pages saves each process a third of its time in the kernel.
HEAP = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432:glibc.malloc.arena_max=1"


def pytest_configure(config):
    config.addinivalue_line("markers", "cold: its jobs import everything for themselves, as a user's do")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules that the tests import stay to the end, and the garbage collector is slow to walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # Or Triton's bindings report their objects as leaked.
        gc.enable()


def pytest_collection_modifyitems(config, items):
    other_release = "titan03" if is_0_4() else "titan04"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other_release)])
    items[:] = [item for item in items if not item.get_closest_marker(other_release)]
    # Tests with real jobs go first, so that the short ones keep every core busy until the end.
    items.sort(key=lambda item: "new_job" not in item.fixturenames)


@pytest.fixture(scope="session")
def free_address():
    """Gives a `HOST:PORT` where nothing listens, and which the tests that run alongside cannot take."""
    with contextlib.ExitStack() as held:
        yield lambda: "{}:{}".format(*held.enter_context(net.reserve_port(net.LOOPBACK)).getsockname())


@pytest.fixture(scope="session")
def job_variables(tmp_path_factory):
    """What is added to the environment of every job outside the labs, and so to the warm server's."""
    return {"GLIBC_TUNABLES": HEAP, **offline_hub(tmp_path_factory.mktemp("hub"))}


@pytest.fixture(scope="session")
def warm_server(job_variables):
    return warm_start.Server(new_environment() | job_variables)


@pytest.fixture
def new_job(tmp_path, job_variables, warm_server, request):
    """Makes jobs from tables of settings, and ends whatever a failed test leaves running.

    A job that has ended must have left no shared memory.
    """
    jobs = []
    is_lab, is_cold = map(request.node.get_closest_marker, ("lab", "cold"))

    def make(**tables):
        job = Job(tmp_path / f"job{len(jobs)}", **tables)
        job.environment |= {"GLIBC_TUNABLES": HEAP} if is_lab else job_variables
        job.server = None if is_lab or is_cold else warm_server
        jobs.append(job)
        return job

    shared_files = set(os.listdir("/dev/shm"))
    yield make
    with contextlib.ExitStack() as stack:
        for job in jobs:
            stack.callback(job.close)
        for job in jobs:
            assert_no_memory_is_left(job, shared_files)
