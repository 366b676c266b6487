"""Whether each visible GPU can take a new replica. It runs in the probe's own process."""

import ctypes
import os
import time
from ctypes import byref, c_size_t

from torchtitan_monarch.rocm.driver import Driver, DriverError
from torchtitan_monarch.rocm.table import DevicePointer

GIB = 1 << 30
COPY_BYTES = 1 << 20
# The driver reclaims a killed process's memory a little after the process is gone.
RELEASE_SECONDS = 10.0


def is_free(free_bytes: int, total_bytes: int) -> bool:
    """The allowance covers the probe's own context and what the driver reserves."""
    return total_bytes - free_bytes <= max(2 * GIB, total_bytes // 20)


def _await_free_memory(driver: Driver, seconds: float) -> str | None:
    deadline = time.monotonic() + seconds
    free, total = c_size_t(), c_size_t()
    while True:
        driver.cuMemGetInfo(byref(free), byref(total))
        if is_free(free.value, total.value):
            return None
        if time.monotonic() >= deadline:
            held = (total.value - free.value) / GIB
            return f"another process still holds {held:.1f} of {total.value / GIB:.1f} GiB"
        time.sleep(0.02)


def _copy_and_read_back(driver: Driver) -> str | None:
    sent, received = os.urandom(COPY_BYTES), ctypes.create_string_buffer(COPY_BYTES)
    pointer = DevicePointer()
    driver.cuMemAlloc(byref(pointer), COPY_BYTES)
    driver.cuMemcpyHtoD(pointer, sent, COPY_BYTES)
    driver.cuMemcpyDtoH(received, pointer, COPY_BYTES)
    driver.cuMemFree(pointer)
    return None if received.raw == sent else "a copy to its memory read back changed"


def check_device(driver: Driver, index: int, shared: bool, seconds: float = RELEASE_SECONDS) -> str | None:
    try:
        with driver.context(index):
            return (None if shared else _await_free_memory(driver, seconds)) or _copy_and_read_back(driver)
    except DriverError as error:
        return str(error)


def main(platform: str, path: str, sharing: str, *names: str) -> int:
    """Print the first problem. `names` are the caller's indices for the GPUs that this process sees."""
    try:
        driver = Driver(platform, path)
    except DriverError as error:
        print(error)
        return 1
    for index, name in enumerate(names):
        if problem := check_device(driver, index, sharing == "shared"):
            print(f"GPU {name}: {problem}")
            return 1
    return 0
