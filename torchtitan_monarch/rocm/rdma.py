"""Finds the way from a GPU to the RDMA fabric: a NIC, and memory that both the GPU and the NIC can reach.

`find_rdma_path` is the entry point. It lists the host's ports from sysfs, rules out what stands in the way,
and takes the port that is nearest to the GPU.
"""

import ctypes
import functools
import importlib.machinery
import importlib.util
import ipaddress
import logging
import mmap
import os
import re
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.rocm import devices, topology
from torchtitan_monarch.rocm.driver import GpuDriver, load_driver
from torchtitan_monarch.rocm.table import DevicePointer
from torchtitan_monarch.rocm.topology import can_open, read_text

NO_NIC = "this host has no RDMA NIC"
MIN_MEMLOCK_BYTES = 1 << 30
_CAP_IPC_LOCK = 14
_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
DISTRIBUTION_FOLDERS = ["/usr/lib/python3/dist-packages", f"/usr/lib64/{_PYTHON}/site-packages"]


@dataclass(frozen=True)
class Gid:
    """Holds one entry of a port's table of addresses (GIDs)."""

    position: int
    address: ipaddress.IPv6Address
    kind: str


@dataclass(frozen=True)
class PciLocation:
    """Says where a PCI device is: the bridges from the root down to the device, and its NUMA node."""

    path: tuple[str, ...] = ()
    numa_node: str = ""


@dataclass(frozen=True)
class Nic:
    """Describes one port of an RDMA device, as sysfs lists it."""

    name: str
    port: int
    active: bool
    link_layer: str
    gigabits: float
    gid_index: int | None
    """None when the port has no address."""
    accessible: bool
    location: PciLocation

    @property
    def usable(self) -> bool:
        return self.active and self.accessible and self.gid_index is not None


def choose_gid(gids: Sequence[Gid]) -> int | None:
    """Choose the most routable entry: RoCE v2 before v1, and IPv4 before IPv6 before link-local."""

    def rank(gid: Gid) -> tuple[bool, bool, bool]:
        address = gid.address.ipv4_mapped or gid.address
        return gid.kind != "RoCE v2", address.is_link_local, address.version != 4

    # An unused entry is all zero, or has only the subnet's prefix.
    used = [gid for gid in gids if int(gid.address) % (1 << 64)]
    return min(used, key=lambda gid: (rank(gid), gid.position)).position if used else None


def _read_gids(port: Path) -> list[Gid]:
    gids = []
    for entry in port.glob("gids/*"):
        text = read_text(entry)
        if text.strip("0:"):
            kind = read_text(port / "gid_attrs/types" / entry.name)
            gids.append(Gid(int(entry.name), ipaddress.IPv6Address(text), kind))
    return gids


def _locate(device: Path) -> PciLocation:
    parts = Path(os.path.realpath(device)).parts
    root = next((index for index, part in enumerate(parts) if part[:3] == "pci" and ":" in part), len(parts))
    return PciLocation(parts[root:], read_text(device / "numa_node"))


def pci_location(sysfs: Path, address: str) -> PciLocation:
    return _locate(sysfs / "bus/pci/devices" / address)


def list_nics(sysfs: Path, dev: Path | None) -> list[Nic]:
    """List every port of every verbs device.

    With no `dev`, as for a captured tree, all count as accessible.
    """
    nodes = {read_text(node / "ibdev"): node.name for node in sysfs.glob("class/infiniband_verbs/uverbs*")}
    nics = []
    for port in sorted(sysfs.glob("class/infiniband/*/ports/*")):
        device = port.parents[1]
        nics.append(
            Nic(
                name=device.name,
                port=int(port.name),
                active=read_text(port / "state").endswith(": ACTIVE"),
                link_layer=read_text(port / "link_layer"),
                gigabits=float(read_text(port / "rate").partition(" ")[0] or 0),
                gid_index=choose_gid(_read_gids(port)),
                accessible=dev is None or can_open(dev / "infiniband" / nodes.get(device.name, "absent")),
                location=_locate(device / "device"),
            )
        )
    return nics


def is_selected(nic: Nic, selection: str) -> bool:
    """Return whether `selection`, the value of NCCL_IB_HCA, admits the port.

    Its entries are `name[:port]` prefixes. A leading `=` asks for whole names, and `^` excludes the entries.
    """
    excluding = selection.startswith("^")
    selection = selection.removeprefix("^")
    exact = selection.startswith("=")
    entries = [entry.strip().split(":") for entry in selection.removeprefix("=").split(",") if entry.strip()]
    listed = any(
        (nic.name == name if exact else nic.name.startswith(name)) and port[:1] in ([], [str(nic.port)])
        for name, *port in entries
    )
    return not entries or listed != excluding


def nearest(nics: Sequence[Nic], gpu: PciLocation) -> Nic:
    """Choose the port that shares the most bridges with the GPU, then on its NUMA node, then the fastest."""

    def closeness(nic: Nic) -> tuple[int, bool, float]:
        shared = len(set(nic.location.path) & set(gpu.path))
        return shared, bool(gpu.numa_node) and nic.location.numa_node == gpu.numa_node, nic.gigabits

    return max(nics, key=closeness)


@dataclass(frozen=True)
class GpuMemoryMapper:
    """Makes memory reachable for a GPU and a NIC at once. A failure raises `RuntimeError`."""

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
        """Return a dma-buf descriptor, which the caller closes, and the offset of `address` in it."""
        base = DevicePointer()
        size = ctypes.c_size_t()
        descriptor = ctypes.c_int(-1)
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
    """Names the port that a process uses for RDMA, with the fabric's settings for it."""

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

    pyverbs must match the host's libibverbs, so it is rarely in a virtual environment.
    """
    fix = f"install the distribution's python3-pyverbs, built for {_PYTHON}"
    if importlib.util.find_spec("pyverbs") is None:
        spec = importlib.machinery.PathFinder.find_spec("pyverbs", DISTRIBUTION_FOLDERS)
        if spec is None or spec.loader is None:
            return f"pyverbs is not installed; {fix}"
        sys.modules["pyverbs"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["pyverbs"])
    # pyverbs calls logging.basicConfig, which does nothing while the root logger has a handler.
    guard = logging.NullHandler()
    logging.root.addHandler(guard)
    try:
        for module in ("device", "pd", "cq", "qp", "mr", "wr", "addr"):
            importlib.import_module(f"pyverbs.{module}")
    except ImportError as error:
        return f"pyverbs does not import ({error}); {fix}"
    finally:
        logging.root.removeHandler(guard)
    return None


def memlock_obstacle() -> str | None:
    """Say why this process may not lock enough memory for RDMA, or return None if it may."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    capabilities = re.search(r"CapEff:\s*(\w+)", read_text(topology.PROC / "self/status"))
    exempt = capabilities is not None and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1
    if exempt or limit == resource.RLIM_INFINITY or limit >= MIN_MEMLOCK_BYTES:
        return None
    return (
        f"the memlock limit is {limit >> 10} KiB; raise it with `ulimit -l unlimited`, "
        "or `--ulimit memlock=-1` for a container"
    )


def candidates(ports: Sequence[Nic], environ: Mapping[str, str]) -> list[Nic]:
    """Return the usable ports that NCCL_IB_HCA admits."""
    return [nic for nic in ports if nic.usable and is_selected(nic, environ.get("NCCL_IB_HCA", ""))]


def port_obstacle(ports: Sequence[Nic], environ: Mapping[str, str]) -> str | None:
    """Say why none of the ports can be used, or return None if a port can."""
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


def obstacle(ports: Sequence[Nic], environ: Mapping[str, str]) -> str | None:
    """Say why this process cannot use these ports, followed by "; " and the fix, or return None if it can."""
    return port_obstacle(ports, environ) or memlock_obstacle() or pyverbs_obstacle()


def fabric_setting(name: str, default: int) -> int:
    """Read a number that the cluster's administrator has set for NCCL, and that holds for our traffic too."""
    text = os.environ.get(name, "").strip()
    try:
        value = int(text, 16 if text.startswith("0x") else 10) if text else -1
    except ValueError:
        value = 256
    if value > 255:
        raise ConfigError(f'{name} is "{text}"; set it to a number up to 255, or unset it.')
    return value if value >= 0 else default


def find_rdma_path(gpu_index: int | None) -> RdmaPath | str:
    """Return the port nearest to this visible GPU (None: host memory), or the reason why there is none.

    When it returns a path, `pyverbs` is importable. Given a GPU, it starts the GPU's runtime.
    """
    ports = list_nics(topology.SYSFS, topology.DEV)
    if reason := obstacle(ports, os.environ):
        return reason
    gpu = None
    location = PciLocation()
    if gpu_index is not None:
        try:
            gpu = GpuMemoryMapper(load_driver(devices.detect_platform()), gpu_index)
            location = pci_location(topology.SYSFS, gpu.driver.pci_address(gpu_index))
        except RuntimeError as error:
            return str(error)
    nic = nearest(candidates(ports, os.environ), location)
    gid_index = nic.gid_index or 0
    if nic.link_layer == "Ethernet":
        gid_index = fabric_setting("NCCL_IB_GID_INDEX", gid_index)
    return RdmaPath(
        nic=nic.name,
        port=nic.port,
        gid_index=gid_index,
        service_level=fabric_setting("NCCL_IB_SL", 0),
        traffic_class=fabric_setting("NCCL_IB_TC", 0),
        gpu=gpu,
        pkey_index=fabric_setting("NCCL_IB_PKEY", 0),
    )
