"""Offers the CUDA driver API under its CUDA names, and routes each call to libcuda or libamdhip64."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any, TypeAlias

from torchtitan_monarch.rocm import libraries, table

VendorSymbol: TypeAlias = Any
"""An integer constant or a C function of the vendor's API. Its row in `table` says which."""


class DriverError(RuntimeError):
    """The driver's library did not load, or a call returned the error `status`."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class GpuDriver:
    """Wraps a vendor's driver library, with an attribute for each function and constant in `table`.

    A call that fails raises `DriverError`.
    """

    def __init__(self, platform: str, path: str) -> None:
        self.platform = platform
        self.path = path
        self._contexts: dict[int, c_void_p] = {}
        self._functions: dict[str, Any] = {}
        try:
            self._library = ctypes.CDLL(path)
            for name, row in table.FUNCTIONS.items():
                self._functions[name] = self._library[getattr(row, platform)]
                self._functions[name].argtypes = row.arguments
        except (OSError, AttributeError) as error:
            needed = "ROCm 7.0 or later" if platform == "rocm" else "an NVIDIA driver for CUDA 12 or later"
            raise DriverError(f"The GPU driver library is unusable ({error}); install {needed}.") from error

    def __getattr__(self, name: str) -> VendorSymbol:
        if name in table.CONSTANTS:
            return getattr(table.CONSTANTS[name], self.platform)
        if name in table.FUNCTIONS:
            return functools.partial(self._call, name)
        raise AttributeError(name)

    def _call(self, name: str, *arguments: object) -> None:
        status = self._functions[name](*arguments)
        if status == 0:
            return
        text = c_char_p()
        self._functions["cuGetErrorName"](status, byref(text))
        if self.platform in table.CLEAR_ERROR:
            self._library[table.CLEAR_ERROR[self.platform]]()
        reason = text.value.decode() if text.value else f"status {status}"
        message = f"{self._functions[name].__name__} failed with {reason}"
        if status == self.CUDA_ERROR_NO_DEVICE:
            message += ": this process can use no GPU; `torchtitan-monarch doctor` says why"
        raise DriverError(message, status)

    def version(self) -> tuple[int, int]:
        number = c_int()
        self.cuDriverGetVersion(byref(number))
        major, minor = table.VERSION_UNITS[self.platform]
        return number.value // major, number.value % major // minor

    def count_devices(self) -> int:
        count = c_int()
        self.cuInit(0)
        self.cuDeviceGetCount(byref(count))
        return count.value

    def _device(self, index: int) -> c_int:
        device = c_int()
        self.cuInit(0)
        self.cuDeviceGet(byref(device), index)
        return device

    def pci_address(self, index: int) -> str:
        device = self._device(index)
        parts = []
        for part in ("DOMAIN", "BUS", "DEVICE"):
            attribute = getattr(self, f"CU_DEVICE_ATTRIBUTE_PCI_{part}_ID")
            value = c_int()
            self.cuDeviceGetAttribute(byref(value), attribute, device)
            parts.append(value.value)
        return "{:04x}:{:02x}:{:02x}.0".format(*parts)

    @contextlib.contextmanager
    def context(self, index: int) -> Iterator[None]:
        """Make the GPU's primary context, which torch uses too, current on this thread."""
        if index not in self._contexts:
            # Never released: what is allocated or pinned in it must outlive this block.
            context = c_void_p()
            self.cuDevicePrimaryCtxRetain(byref(context), self._device(index))
            self._contexts[index] = context
        previous = c_void_p()
        self.cuCtxGetCurrent(byref(previous))
        self.cuCtxSetCurrent(self._contexts[index])
        try:
            yield
        finally:
            self.cuCtxSetCurrent(previous)


@functools.cache
def load_driver(platform: str) -> GpuDriver:
    """Load the copy of the driver's library that torch uses."""
    return GpuDriver(platform, libraries.find_library(table.SONAMES[platform]))
