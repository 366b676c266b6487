"""The way from a GPU to the RDMA fabric: its NIC, and memory that both can reach."""

import ctypes
import functools
import importlib.machinery
import importlib.util
import logging
import mmap
import os
import re
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.rocm import devices, nics, topology
from torchtitan_monarch.rocm.driver import GpuDriver, load_driver
from torchtitan_monarch.rocm.table import DevicePointer

NO_NIC = "this host has no RDMA NIC"
MIN_MEMLOCK_BYTES = 1 << 30
_CAP_IPC_LOCK = 14
_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
DISTRIBUTION_FOLDERS = ["/usr/lib/python3/dist-packages", f"/usr/lib64/{_PYTHON}/site-packages"]


@dataclass(frozen=True)
class GpuMemoryMapper:
    """Makes memory reachable for one GPU and a NIC at once. A failure raises RuntimeError."""

    driver: GpuDriver
    index: int

    def pin(self, address: int, size: int) -> Callable[[], None]:
        """Let the GPU copy to and from this host memory directly. Returns the call that undoes it."""
        with self.driver.context(self.index):
            self.driver.cuMemHostRegister(address, size, self.driver.CU_MEMHOSTREGISTER_PORTABLE)

        def unpin() -> None:
            with self.driver.context(self.index):
                self.driver.cuMemHostUnregister(address)

        return unpin

    def export(self, address: int) -> tuple[int, int]:
        """A dma-buf descriptor, which the caller closes, and the offset of this device address in it."""
        base, size, descriptor = DevicePointer(), ctypes.c_size_t(), ctypes.c_int(-1)
        with self.driver.context(self.index):
            # The whole allocation: given a part, HIP exports all of it and does not report the offset.
            self.driver.cuMemGetAddressRange(ctypes.byref(base), ctypes.byref(size), address)
            pages = -(-size.value // mmap.PAGESIZE)
            kind = self.driver.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
            self.driver.cuMemGetHandleForAddressRange(
                ctypes.byref(descriptor), base, pages * mmap.PAGESIZE, kind, 0
            )
        return descriptor.value, address - base.value


@dataclass(frozen=True)
class RdmaPath:
    nic: str
    port: int
    gid_index: int
    service_level: int
    traffic_class: int
    gpu: GpuMemoryMapper | None
    pkey_index: int = 0
    """The InfiniBand partition, by its place in the port's table."""


@functools.cache
def pyverbs_obstacle() -> str | None:
    """Import pyverbs, from the distribution's package if need be, or say why that fails.

    It must match the host's libibverbs, so it is rarely in a virtual environment.
    """
    fix = f"install the distribution's python3-pyverbs, built for {_PYTHON}"
    if importlib.util.find_spec("pyverbs") is None:
        spec = importlib.machinery.PathFinder.find_spec("pyverbs", DISTRIBUTION_FOLDERS)
        if spec is None or spec.loader is None:
            return f"pyverbs is not installed; {fix}"
        sys.modules["pyverbs"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["pyverbs"])
    # It calls logging.basicConfig, which does nothing while the root logger has a handler.
    logging.root.addHandler(guard := logging.NullHandler())
    try:
        for module in ("device", "pd", "cq", "qp", "mr", "wr", "addr"):
            importlib.import_module(f"pyverbs.{module}")
    except ImportError as error:
        return f"pyverbs does not import ({error}); {fix}"
    finally:
        logging.root.removeHandler(guard)
    return None


def memlock_obstacle() -> str | None:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    capabilities = re.search(r"CapEff:\s*(\w+)", topology.read_text(topology.PROC / "self/status"))
    exempt = capabilities is not None and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1
    if exempt or limit == resource.RLIM_INFINITY or limit >= MIN_MEMLOCK_BYTES:
        return None
    return (
        f"the memlock limit is {limit >> 10} KiB; raise it with `ulimit -l unlimited`, "
        "or `--ulimit memlock=-1` for a container"
    )


def candidates(ports: Sequence[nics.Nic], environ: Mapping[str, str]) -> list[nics.Nic]:
    return [nic for nic in ports if nic.usable and nics.is_selected(nic, environ.get("NCCL_IB_HCA", ""))]


def port_obstacle(ports: Sequence[nics.Nic], environ: Mapping[str, str]) -> str | None:
    if not ports:
        return NO_NIC
    if not any(nic.accessible for nic in ports):
        return "/dev/infiniband cannot be opened; load ib_uverbs, or give the container that device"
    if not any(nic.usable for nic in ports):
        return (
            "no RDMA port is active and has an address; bring up its link and give it an IP address, "
            "or give a pod the host's network or a second one"
        )
    if not candidates(ports, environ):
        return f'NCCL_IB_HCA="{environ["NCCL_IB_HCA"]}" admits no active port; correct it or unset it'
    return None


def obstacle(ports: Sequence[nics.Nic], environ: Mapping[str, str]) -> str | None:
    """Why this process cannot use these ports, followed by "; " and the fix if there is one."""
    return port_obstacle(ports, environ) or memlock_obstacle() or pyverbs_obstacle()


def fabric_setting(name: str, default: int) -> int:
    """A number that a cluster's administrator set for NCCL. It holds for our traffic as well."""
    text = os.environ.get(name, "").strip()
    try:
        value = int(text, 16 if text.startswith("0x") else 10) if text else -1
    except ValueError:
        value = 256
    if value > 255:
        raise ConfigError(f'{name} is "{text}"; set it to a number up to 255, or unset it.')
    return value if value >= 0 else default


def find_rdma_path(gpu_index: int | None) -> RdmaPath | str:
    """The port nearest to this visible GPU (None: host memory), or the reason why there is none.

    When it returns a path, `pyverbs` is importable. Given a GPU, it starts the GPU's runtime.
    """
    ports = nics.list_nics(topology.SYSFS, topology.DEV)
    if reason := obstacle(ports, os.environ):
        return reason
    gpu, place = None, nics.PciLocation()
    if gpu_index is not None:
        try:
            gpu = GpuMemoryMapper(load_driver(devices.detect_platform()), gpu_index)
            place = nics.pci_place(topology.SYSFS, gpu.driver.pci_address(gpu_index))
        except RuntimeError as error:
            return str(error)
    nic = nics.nearest(candidates(ports, os.environ), place)
    gid_index = nic.gid_index or 0
    if nic.link_layer == "Ethernet":
        gid_index = fabric_setting("NCCL_IB_GID_INDEX", gid_index)
    service_level, traffic_class = fabric_setting("NCCL_IB_SL", 0), fabric_setting("NCCL_IB_TC", 0)
    pkey_index = fabric_setting("NCCL_IB_PKEY", 0)
    return RdmaPath(nic.name, nic.port, gid_index, service_level, traffic_class, gpu, pkey_index)
