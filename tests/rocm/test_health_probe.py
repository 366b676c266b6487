import contextlib
import ctypes
import os
import signal
import time

import pytest

from torchtitan_monarch import rocm
from torchtitan_monarch.rocm import build, child, health
from torchtitan_monarch.rocm.driver import DriverError

GIB = health.GIB


class FakeDriver:
    """Stands in for a sick GPU of 192 GiB. `used_gib` is what each look at its memory finds."""

    def __init__(self, used_gib, *, corrupts=False, error=None):
        self._used_gib, self._corrupts, self._error = list(used_gib), corrupts, error
        self.cuMemAlloc = self.cuMemFree = lambda *arguments: None

    def context(self, index):
        if self._error:
            raise DriverError(self._error)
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
        (FakeDriver([150]), False, "another process still holds 150.0 of 192.0 GiB"),
        (FakeDriver([150]), True, None),
        (FakeDriver([1], corrupts=True), False, "a copy to its memory read back changed"),
        (FakeDriver([], error="no context"), True, "no context"),
    ],
)
def test_verdicts(driver, shared, verdict):
    assert health.check_device(driver, 0, shared, seconds=0) == verdict


def test_the_cpu_is_always_healthy(machine):
    assert rocm.probe_devices([0], shared=False) is None


def test_a_driver_that_does_not_load_is_the_verdict(machine):
    machine.with_rocm(2)
    library = machine.torch.site / "torch/lib/libamdhip64.so"
    library.parent.mkdir(parents=True)
    library.touch()
    verdict = rocm.probe_devices([1], shared=False)
    assert str(library) in verdict and "install ROCm 7.0 or later" in verdict


def test_a_library_that_is_loaded_is_the_one_that_is_found():
    assert [build.find_library("libc.so.6")] == build.loaded_copies("libc")


def test_a_child_that_hangs_or_crashes_is_an_error():
    with pytest.raises(child.ChildError, match="no answer"):
        child.call(time.sleep, 600, environ=os.environ, seconds=0.1)
    with pytest.raises(child.ChildError, match="signal 9"):
        child.call(signal.raise_signal, 9, environ=os.environ, seconds=600)


def test_what_a_child_prints_does_not_spoil_its_answer():
    assert child.call(os.system, "echo noise", environ=os.environ, seconds=600) == 0
