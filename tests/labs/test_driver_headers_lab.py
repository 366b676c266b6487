"""Compiles the driver table against each vendor's headers."""

import ctypes
import subprocess

import pytest
from lab_packages import install
from vendor_libraries import cuda_include, rocm_root

from torchtitan_monarch.rocm import table

pytestmark = [pytest.mark.lab, pytest.mark.timeout(1800)]

# What a caller through ctypes must get right: each argument's width, and what a pointer points to.
PRELUDE = """
#include <string_view>
#include <type_traits>

template <class T>
constexpr bool is_word = std::is_integral_v<T> || std::is_enum_v<T> || std::is_pointer_v<T>;
template <int Bytes> struct Word {
  template <class T> static constexpr bool fits = is_word<T> && sizeof(T) == Bytes;
};
struct Opaque {
  template <class T> static constexpr bool fits = std::is_pointer_v<T>;
};
template <class Target> struct PointerTo {
  template <class T>
  static constexpr bool fits = std::is_pointer_v<T> && Target::template fits<std::remove_pointer_t<T>>;
};
template <class... Ours> struct Signature {
  // Deduction skips the C++ templates that HIP adds under some names.
  template <class Status, class... Theirs> static constexpr bool fits(Status (*)(Theirs...)) {
    if constexpr (sizeof...(Ours) != sizeof...(Theirs)) return false;
    else return Word<4>::fits<Status> && (Ours::template fits<Theirs> && ...);
  }
};
#define QUOTE(name) #name
#define EXPANDED(name) std::string_view(QUOTE(name))
"""


def cpp_shape(kind):
    if kind in (ctypes.c_void_p, ctypes.c_char_p):
        return "Opaque"
    if isinstance(kind._type_, type):
        return f"PointerTo<{cpp_shape(kind._type_)}>"
    return f"Word<{ctypes.sizeof(kind)}>"


def assertions(platform, functions, constants):
    for name, row in functions.items():
        symbol = getattr(row, platform)
        yield f"Signature<{', '.join(map(cpp_shape, row.arguments))}>::fits(&{symbol})", name
        # The symbol must be the one that a C caller of the plain name gets.
        yield f'EXPANDED({name if platform == "cuda" else symbol}) == "{symbol}"', name
    for name, row in constants.items():
        yield f"{name if platform == 'cuda' else row.hip_name} == {getattr(row, platform)}", name
    if platform in table.CLEAR_ERROR:
        yield f"Signature<>::fits(&{table.CLEAR_ERROR[platform]})", "CLEAR_ERROR"
    major, minor = table.VERSION_UNITS[platform]
    if platform == "rocm":
        yield f"HIP_VERSION / {major} == HIP_VERSION_MAJOR", "VERSION_UNITS"
        yield f"HIP_VERSION % {major} / {minor} == HIP_VERSION_MINOR", "VERSION_UNITS"
    else:
        yield f"CUDA_VERSION / {major} == 13 && CUDA_VERSION % {minor} == 0", "VERSION_UNITS"


def compile_table(platform, functions, constants):
    install("g++")
    if platform == "rocm":
        # After the host's own headers: the folder also holds a newer libc's.
        header, flags = "hip/hip_runtime_api.h", ["-idirafter", rocm_root() / "usr/include"]
        flags += ["-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"]
    else:
        header, flags = "cuda.h", ["-I", cuda_include()]
    lines = [f'static_assert({test}, "{name}");' for test, name in assertions(platform, functions, constants)]
    source = "\n".join([f"#include <{header}>", PRELUDE, *lines])
    command = ["g++", "-std=c++17", "-fsyntax-only", "-w", *flags, "-x", "c++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True)


@pytest.mark.parametrize("platform", ["rocm", "cuda"])
def test_every_signature_and_value_matches_the_headers(platform):
    result = compile_table(platform, table.FUNCTIONS, table.CONSTANTS)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("platform", ["rocm", "cuda"])
def test_the_check_catches_wrong_rows(platform):
    narrow, pointer = ctypes.POINTER(ctypes.c_int), table.DevicePointer
    wrong = {
        "cuMemGetInfo": (narrow, narrow),
        "cuMemFree": (pointer, pointer),
        "cuMemcpyHtoD": (pointer, ctypes.c_void_p, ctypes.c_int),
    }
    functions = {name: table.FUNCTIONS[name]._replace(arguments=wrong[name]) for name in wrong}
    bus = "CU_DEVICE_ATTRIBUTE_PCI_BUS_ID"
    swapped = table.CONSTANTS[bus]._replace(cuda=table.CONSTANTS[bus].rocm, rocm=table.CONSTANTS[bus].cuda)
    errors = compile_table(platform, functions, {bus: swapped}).stderr
    assert [name for name in (*wrong, bus) if f"static assertion failed: {name}" not in errors] == []
