import contextlib
import ctypes
import os
import signal
import time

import pytest

from torchtitan_monarch import rocm
from torchtitan_monarch.rocm import child, health, libraries
from torchtitan_monarch.rocm.driver import DriverError

GIB = health.GIB


class FakeDriver:
    """Stands in for a sick GPU of 192 GiB. `used_gib` is what each look at its memory finds."""

    CUDA_ERROR_OUT_OF_MEMORY = 2

    def __init__(self, used_gib, *, corrupts=False, error=None):
        self._used_gib, self._corrupts, self._error = list(used_gib), corrupts, error
        self.cuMemAlloc = self.cuMemFree = lambda *arguments: None

    def context(self, index):
        if self._error:
            raise DriverError(*self._error)
        return contextlib.nullcontext()

    def cuMemGetInfo(self, free, total):
        free._obj.value, total._obj.value = (192 - self._used_gib.pop(0)) * GIB, 192 * GIB

    def cuMemcpyHtoD(self, pointer, data, size):
        self._memory = bytes([data[0] ^ self._corrupts]) + data[1:]

    def cuMemcpyDtoH(self, buffer, pointer, size):
        ctypes.memmove(buffer, self._memory, size)


def test_the_probe_waits_for_a_dead_replicas_memory():
    assert health.check_device(FakeDriver([150, 80, 1]), 0, shared=False, seconds=600) is None


@pytest.mark.parametrize(
    ("driver", "shared", "verdict"),
    [
        (FakeDriver([150]), False, ("another process still holds 150.0 of 192.0 GiB", 150 * GIB)),
        (FakeDriver([150]), True, None),
        (FakeDriver([1], corrupts=True), False, ("a copy to its memory read back changed", None)),
        (FakeDriver([], error=("no context", 3)), True, ("no context", None)),
        (FakeDriver([], error=("out of memory", 2)), False, ("out of memory", health._ALL_MEMORY)),
    ],
)
def test_verdicts(driver, shared, verdict):
    assert health.check_device(driver, 0, shared, seconds=0) == verdict


def test_held_memory_adds_up_and_a_lasting_fault_comes_first():
    held = {0: None, 1: rocm.DeviceFault("held", 5), 2: rocm.DeviceFault("held too", 7)}
    assert health.combine(held) == ("GPU 1: held", 12)
    assert health.combine(held | {3: rocm.DeviceFault("broken")}) == ("GPU 3: broken", None)


@pytest.mark.parametrize(
    ("held_bytes_at", "seconds"),
    [
        (lambda now: None, 0),
        (lambda now: 150 * GIB, 60),
        (lambda now: 150 * GIB + now % 20 * GIB, 60),
        (lambda now: max(150 - now // 50 * 10, 30) * GIB, 660),
        (lambda now: 150 * GIB - now * (4 << 20), 1800),
    ],
    ids=["broken", "steady", "in use", "falls for ten minutes", "trickles"],
)
def test_a_host_is_waited_for_while_its_held_memory_falls(held_bytes_at, seconds):
    watch = rocm.ReleaseWatch()
    times = range(0, 10_000, 10)
    assert next(now for now in times if not watch.is_worth_waiting(held_bytes_at(now), now)) == seconds


def test_the_cpu_is_always_healthy(machine):
    assert rocm.probe_devices([0], shared=False) is None


def test_a_driver_that_does_not_load_is_the_verdict(machine):
    machine.with_rocm(2)
    library = machine.torch.site_packages / "torch/lib/libamdhip64.so"
    library.parent.mkdir(parents=True)
    library.touch()
    verdict = rocm.probe_devices([1], shared=False).detail
    assert str(library) in verdict and "install ROCm 7.0 or later" in verdict


def test_a_library_that_is_loaded_is_the_one_that_is_found():
    assert [libraries.find_library("libc.so.6")] == libraries.loaded_copies("libc")


def test_a_child_that_hangs_or_crashes_is_an_error():
    with pytest.raises(child.ChildError, match="no answer"):
        child.call(time.sleep, 600, environ=os.environ, seconds=0.1)
    with pytest.raises(child.ChildError, match="signal 9"):
        child.call(signal.raise_signal, 9, environ=os.environ, seconds=600)


def test_a_child_starts_beside_the_callers_wait_and_goes_ahead_only_after_it(tmp_path):
    os.mkfifo(tmp_path / "started")
    gone = tmp_path / "gone"

    def await_exit():
        (tmp_path / "started").read_text()
        gone.touch()

    script = (
        f"open({str(tmp_path / 'started')!r}, 'w').close() or "
        f"__import__('importlib').import_module({child.__name__!r}).await_go_ahead() or "
        f"__import__('os').path.exists({str(gone)!r})"
    )
    assert child.call(eval, script, {}, environ=os.environ, seconds=600, meanwhile=await_exit) is True


def test_what_a_child_prints_does_not_spoil_its_answer():
    assert child.call(os.system, "echo noise", environ=os.environ, seconds=600) == 0


def test_the_probes_module_imports_in_the_child_which_has_no_site_packages():
    assert child.call(health.is_free, 1, 1, environ=os.environ, seconds=600) is True
