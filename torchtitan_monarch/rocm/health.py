"""Questions for the GPU libraries themselves. They are asked in a child process."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t
from typing import NamedTuple

from torchtitan_monarch.rocm.driver import DriverError, GpuDriver
from torchtitan_monarch.rocm.table import DevicePointer

GIB = 1 << 30
COPY_BYTES = 1 << 20
# The driver reclaims a killed process's memory a little after the process is gone.
RELEASE_SECONDS = 10.0
_ALL_MEMORY = 1 << 50


class DeviceFault(NamedTuple):
    """What keeps a replica from starting on a host."""

    detail: str
    held_bytes: int | None = None
    """The GPU memory that is still in use, if the fault may pass once a dead process has let go."""


def is_free(free_bytes: int, total_bytes: int) -> bool:
    """The allowance covers the probe's own context and what the driver reserves."""
    return total_bytes - free_bytes <= max(2 * GIB, total_bytes // 20)


def _await_free_memory(driver: GpuDriver, seconds: float) -> DeviceFault | None:
    deadline = time.monotonic() + seconds
    free, total = c_size_t(), c_size_t()
    while True:
        driver.cuMemGetInfo(byref(free), byref(total))
        if is_free(free.value, total.value):
            return None
        if time.monotonic() >= deadline:
            held = total.value - free.value
            return DeviceFault(
                f"another process still holds {held / GIB:.1f} of {total.value / GIB:.1f} GiB", held
            )
        time.sleep(0.02)


def _copy_and_read_back(driver: GpuDriver) -> DeviceFault | None:
    sent, received = os.urandom(COPY_BYTES), ctypes.create_string_buffer(COPY_BYTES)
    pointer = DevicePointer()
    driver.cuMemAlloc(byref(pointer), COPY_BYTES)
    driver.cuMemcpyHtoD(pointer, sent, COPY_BYTES)
    driver.cuMemcpyDtoH(received, pointer, COPY_BYTES)
    driver.cuMemFree(pointer)
    return None if received.raw == sent else DeviceFault("a copy to its memory read back changed")


def check_device(
    driver: GpuDriver, index: int, shared: bool, seconds: float = RELEASE_SECONDS
) -> DeviceFault | None:
    try:
        with driver.context(index):
            return (None if shared else _await_free_memory(driver, seconds)) or _copy_and_read_back(driver)
    except DriverError as error:
        if error.status == driver.CUDA_ERROR_OUT_OF_MEMORY:  # Not even the probe's context fits.
            return DeviceFault(str(error), _ALL_MEMORY)
        return DeviceFault(str(error))


def first_problem(platform: str, library: str, indices: list[int], shared: bool) -> DeviceFault | None:
    """Check the GPUs that this process sees, which its parent knows as `indices`."""
    try:
        driver = GpuDriver(platform, library)
    except DriverError as error:
        return DeviceFault(str(error))
    with ThreadPoolExecutor(len(indices)) as pool:
        faults = list(pool.map(lambda local: check_device(driver, local, shared), range(len(indices))))
    return combine(dict(zip(indices, faults, strict=True)))


def combine(faults: dict[int, DeviceFault | None]) -> DeviceFault | None:
    """Name the first GPU with a lasting fault, or else the first with any. Held memory adds up."""
    found = {index: fault for index, fault in faults.items() if fault is not None}
    if not found:
        return None
    for index, fault in found.items():
        if fault.held_bytes is None:
            return DeviceFault(f"GPU {index}: {fault.detail}")
    index = next(iter(found))
    held_bytes = sum(fault.held_bytes or 0 for fault in found.values())
    return DeviceFault(f"GPU {index}: {found[index].detail}", held_bytes)


def library_versions(
    platform: str, driver_library: str, collective_library: str
) -> dict[str, list[int] | str]:
    """For the driver and for NCCL or RCCL, the version, or why it does not load."""
    versions: dict[str, list[int] | str] = {}
    try:
        versions["driver"] = list(GpuDriver(platform, driver_library).version())
    except DriverError as error:
        versions["driver"] = str(error)
    try:
        number = ctypes.c_int()
        ctypes.CDLL(collective_library).ncclGetVersion(byref(number))
        versions["collectives"] = [number.value // 10000, number.value // 100 % 100, number.value % 100]
    except OSError as error:
        versions["collectives"] = str(error)
    return versions
