"""Maps the part of the CUDA driver API that this package uses to its HIP counterparts.

This is the only place that knows both. A lab compiles every row against both vendors' headers.
"""

from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import NamedTuple

SONAMES = {"cuda": "libcuda.so.1", "rocm": "libamdhip64.so.7"}

# CUdeviceptr is an integer and hipDeviceptr_t a pointer; both travel as one 64-bit word.
DevicePointer = c_ulonglong


class DriverFunction(NamedTuple):
    """Gives a function's symbol in each vendor's library, and the arguments that both take."""

    cuda: str
    """The exported symbol, which cuda.h hides behind a macro when it has a version suffix."""
    rocm: str
    arguments: tuple[type, ...]
    """Every function returns a status, which is 0 for success."""


class DriverConstant(NamedTuple):
    """Gives a constant's name in HIP, and its value for each vendor."""

    hip_name: str
    cuda: int
    rocm: int


FUNCTIONS = {
    "cuInit": DriverFunction("cuInit", "hipInit", (c_uint,)),
    "cuDriverGetVersion": DriverFunction("cuDriverGetVersion", "hipDriverGetVersion", (POINTER(c_int),)),
    "cuGetErrorName": DriverFunction("cuGetErrorName", "hipDrvGetErrorName", (c_int, POINTER(c_char_p))),
    "cuDeviceGetCount": DriverFunction("cuDeviceGetCount", "hipGetDeviceCount", (POINTER(c_int),)),
    "cuDeviceGet": DriverFunction("cuDeviceGet", "hipDeviceGet", (POINTER(c_int), c_int)),
    "cuDeviceGetAttribute": DriverFunction(
        "cuDeviceGetAttribute", "hipDeviceGetAttribute", (POINTER(c_int), c_int, c_int)
    ),
    "cuDevicePrimaryCtxRetain": DriverFunction(
        "cuDevicePrimaryCtxRetain", "hipDevicePrimaryCtxRetain", (POINTER(c_void_p), c_int)
    ),
    "cuCtxGetCurrent": DriverFunction("cuCtxGetCurrent", "hipCtxGetCurrent", (POINTER(c_void_p),)),
    "cuCtxSetCurrent": DriverFunction("cuCtxSetCurrent", "hipCtxSetCurrent", (c_void_p,)),
    "cuMemGetInfo": DriverFunction(
        "cuMemGetInfo_v2", "hipMemGetInfo", (POINTER(c_size_t), POINTER(c_size_t))
    ),
    "cuMemAlloc": DriverFunction("cuMemAlloc_v2", "hipMalloc", (POINTER(DevicePointer), c_size_t)),
    "cuMemFree": DriverFunction("cuMemFree_v2", "hipFree", (DevicePointer,)),
    "cuMemcpyHtoD": DriverFunction("cuMemcpyHtoD_v2", "hipMemcpyHtoD", (DevicePointer, c_void_p, c_size_t)),
    "cuMemcpyDtoH": DriverFunction("cuMemcpyDtoH_v2", "hipMemcpyDtoH", (c_void_p, DevicePointer, c_size_t)),
    "cuMemHostRegister": DriverFunction(
        "cuMemHostRegister_v2", "hipHostRegister", (c_void_p, c_size_t, c_uint)
    ),
    "cuMemHostUnregister": DriverFunction("cuMemHostUnregister", "hipHostUnregister", (c_void_p,)),
    "cuMemGetAddressRange": DriverFunction(
        "cuMemGetAddressRange_v2",
        "hipMemGetAddressRange",
        (POINTER(DevicePointer), POINTER(c_size_t), DevicePointer),
    ),
    "cuMemGetHandleForAddressRange": DriverFunction(
        "cuMemGetHandleForAddressRange",
        "hipMemGetHandleForAddressRange",
        (c_void_p, DevicePointer, c_size_t, c_int, c_ulonglong),
    ),
}

CONSTANTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": DriverConstant("hipErrorOutOfMemory", 2, 2),
    "CUDA_ERROR_NO_DEVICE": DriverConstant("hipErrorNoDevice", 100, 100),
    "CU_DEVICE_ATTRIBUTE_PCI_BUS_ID": DriverConstant("hipDeviceAttributePciBusId", 33, 67),
    "CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID": DriverConstant("hipDeviceAttributePciDeviceId", 34, 68),
    "CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID": DriverConstant("hipDeviceAttributePciDomainID", 50, 69),
    "CU_MEMHOSTREGISTER_PORTABLE": DriverConstant("hipHostRegisterPortable", 1, 1),
    "CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD": DriverConstant("hipMemRangeHandleTypeDmaBufFd", 1, 1),
}

# HIP keeps a thread's last error until this reads it, and torch would report it as its own.
CLEAR_ERROR = {"rocm": "hipGetLastError"}

# What a major and a minor version count for in cuDriverGetVersion's answer.
VERSION_UNITS = {"cuda": (1000, 10), "rocm": (10_000_000, 100_000)}
