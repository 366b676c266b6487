"""The host's RDMA ports as sysfs lists them, and the choice of one for a GPU."""

import ipaddress
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchtitan_monarch.rocm.topology import can_open, read_text


@dataclass(frozen=True)
class Gid:
    position: int
    address: ipaddress.IPv6Address
    kind: str


@dataclass(frozen=True)
class PciLocation:
    """Where a PCI device is: the bridges from the root down to it, and its NUMA node."""

    path: tuple[str, ...] = ()
    numa_node: str = ""


@dataclass(frozen=True)
class Nic:
    name: str
    port: int
    active: bool
    link_layer: str
    gigabits: float
    gid_index: int | None
    """None when the port has no address."""
    accessible: bool
    place: PciLocation

    @property
    def usable(self) -> bool:
        return self.active and self.accessible and self.gid_index is not None


def choose_gid(gids: Sequence[Gid]) -> int | None:
    """The entry most likely to be routable: RoCE v2 before v1, and IPv4 before IPv6 before link-local."""

    def rank(gid: Gid) -> tuple[bool, bool, bool]:
        address = gid.address.ipv4_mapped or gid.address
        return gid.kind != "RoCE v2", address.is_link_local, address.version != 4

    # An unused entry is all zero, or has only the subnet's prefix.
    used = [gid for gid in gids if int(gid.address) % (1 << 64)]
    return min(used, key=lambda gid: (rank(gid), gid.position)).position if used else None


def _read_gids(port: Path) -> list[Gid]:
    return [
        Gid(int(entry.name), ipaddress.IPv6Address(text), read_text(port / "gid_attrs/types" / entry.name))
        for entry in port.glob("gids/*")
        if (text := read_text(entry)).strip("0:")
    ]


def _place(device: Path) -> PciLocation:
    parts = Path(os.path.realpath(device)).parts
    root = next((index for index, part in enumerate(parts) if part[:3] == "pci" and ":" in part), len(parts))
    return PciLocation(parts[root:], read_text(device / "numa_node"))


def pci_place(sysfs: Path, address: str) -> PciLocation:
    return _place(sysfs / "bus/pci/devices" / address)


def list_nics(sysfs: Path, dev: Path | None) -> list[Nic]:
    """Every port of every verbs device. With no `dev`, as for a captured tree, all count as accessible."""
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
                place=_place(device / "device"),
            )
        )
    return nics


def is_selected(nic: Nic, selection: str) -> bool:
    """Whether NCCL_IB_HCA admits the port: `name[:port]` prefixes, `=` for whole names, `^` to exclude."""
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
    """The port behind the most bridges in common with the GPU, then on its NUMA node, then the fastest."""

    def closeness(nic: Nic) -> tuple[int, bool, float]:
        shared = len(set(nic.place.path) & set(gpu.path))
        return shared, bool(gpu.numa_node) and nic.place.numa_node == gpu.numa_node, nic.gigabits

    return max(nics, key=closeness)
