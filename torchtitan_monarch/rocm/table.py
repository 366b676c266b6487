"""The part of the CUDA driver API that this package uses, and its HIP counterparts.

This is the only place that knows both. A lab compiles every row against both vendors' headers.
"""

from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import NamedTuple

SONAMES = {"cuda": "libcuda.so.1", "rocm": "libamdhip64.so.7"}

# CUdeviceptr is an integer and hipDeviceptr_t a pointer; both travel as one 64-bit word.
DevicePointer = c_ulonglong


class Function(NamedTuple):
    cuda: str
    """The exported symbol, which cuda.h hides behind a macro when it has a version suffix."""
    rocm: str
    arguments: tuple[type, ...]
    """Every function returns a status, which is 0 for success."""


class Constant(NamedTuple):
    hip_name: str
    cuda: int
    rocm: int


FUNCTIONS = {
    "cuInit": Function("cuInit", "hipInit", (c_uint,)),
    "cuDriverGetVersion": Function("cuDriverGetVersion", "hipDriverGetVersion", (POINTER(c_int),)),
    "cuGetErrorName": Function("cuGetErrorName", "hipDrvGetErrorName", (c_int, POINTER(c_char_p))),
    "cuDeviceGetCount": Function("cuDeviceGetCount", "hipGetDeviceCount", (POINTER(c_int),)),
    "cuDeviceGet": Function("cuDeviceGet", "hipDeviceGet", (POINTER(c_int), c_int)),
    "cuDeviceGetAttribute": Function(
        "cuDeviceGetAttribute", "hipDeviceGetAttribute", (POINTER(c_int), c_int, c_int)
    ),
    "cuDevicePrimaryCtxRetain": Function(
        "cuDevicePrimaryCtxRetain", "hipDevicePrimaryCtxRetain", (POINTER(c_void_p), c_int)
    ),
    "cuCtxGetCurrent": Function("cuCtxGetCurrent", "hipCtxGetCurrent", (POINTER(c_void_p),)),
    "cuCtxSetCurrent": Function("cuCtxSetCurrent", "hipCtxSetCurrent", (c_void_p,)),
    "cuMemGetInfo": Function("cuMemGetInfo_v2", "hipMemGetInfo", (POINTER(c_size_t), POINTER(c_size_t))),
    "cuMemAlloc": Function("cuMemAlloc_v2", "hipMalloc", (POINTER(DevicePointer), c_size_t)),
    "cuMemFree": Function("cuMemFree_v2", "hipFree", (DevicePointer,)),
    "cuMemcpyHtoD": Function("cuMemcpyHtoD_v2", "hipMemcpyHtoD", (DevicePointer, c_void_p, c_size_t)),
    "cuMemcpyDtoH": Function("cuMemcpyDtoH_v2", "hipMemcpyDtoH", (c_void_p, DevicePointer, c_size_t)),
    "cuMemHostRegister": Function("cuMemHostRegister_v2", "hipHostRegister", (c_void_p, c_size_t, c_uint)),
    "cuMemHostUnregister": Function("cuMemHostUnregister", "hipHostUnregister", (c_void_p,)),
    "cuMemGetAddressRange": Function(
        "cuMemGetAddressRange_v2",
        "hipMemGetAddressRange",
        (POINTER(DevicePointer), POINTER(c_size_t), DevicePointer),
    ),
    "cuMemGetHandleForAddressRange": Function(
        "cuMemGetHandleForAddressRange",
        "hipMemGetHandleForAddressRange",
        (c_void_p, DevicePointer, c_size_t, c_int, c_ulonglong),
    ),
}

CONSTANTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": Constant("hipErrorOutOfMemory", 2, 2),
    "CUDA_ERROR_NO_DEVICE": Constant("hipErrorNoDevice", 100, 100),
    "CU_DEVICE_ATTRIBUTE_PCI_BUS_ID": Constant("hipDeviceAttributePciBusId", 33, 67),
    "CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID": Constant("hipDeviceAttributePciDeviceId", 34, 68),
    "CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID": Constant("hipDeviceAttributePciDomainID", 50, 69),
    "CU_MEMHOSTREGISTER_PORTABLE": Constant("hipHostRegisterPortable", 1, 1),
    "CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD": Constant("hipMemRangeHandleTypeDmaBufFd", 1, 1),
}

# HIP keeps a thread's last error until this reads it, and torch would report it as its own.
CLEAR_ERROR = {"rocm": "hipGetLastError"}

# What a major and a minor version count for in cuDriverGetVersion's answer.
VERSION_UNITS = {"cuda": (1000, 10), "rocm": (10_000_000, 100_000)}
