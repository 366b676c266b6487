"""Fake /sys and /dev trees, for GPUs and NICs that the test machine does not have."""

import os
from pathlib import Path

NO_GID = ":".join(["0000"] * 8)
LINK_LOCAL_GID = "fe80:0000:0000:0000:0000:00ff:fe00:0001"
IPV4_GID = "0000:0000:0000:0000:0000:ffff:c000:0201"
ROCE_GIDS = [(gid, kind) for gid in (LINK_LOCAL_GID, IPV4_GID) for kind in ("IB/RoCE v1", "RoCE v2")]


def write(path: Path, text: object = "") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def add_pci_device(sysfs: Path, path: str, numa_node: int = 0) -> Path:
    """`path` is the root complex, the bridges and the device, with slashes between."""
    device = sysfs / "devices" / path
    write(device / "numa_node", numa_node)
    link(sysfs / "bus/pci/devices" / device.name, device)
    return device


def add_amd_gpu(sysfs: Path, dev: Path | None, index: int, target: int = 90402) -> None:
    """KFD node 0 is a CPU. GPU `index` is on bus 0x10 + index, and can be opened if `dev` is given."""
    nodes = sysfs / "class/kfd/kfd/topology/nodes"
    write(nodes / "0/properties", "cpu_cores_count 64\nsimd_count 0")
    properties = {
        "simd_count": 1216,
        "gfx_target_version": target,
        "location_id": (0x10 + index) << 8,
        "domain": 0,
        "drm_render_minor": 128 + index,
        "unique_id": 0xABC000 + index,
    }
    write(nodes / f"{index + 1}/properties", "\n".join(f"{key} {value}" for key, value in properties.items()))
    if dev is not None:
        write(dev / "kfd")
        write(dev / f"dri/renderD{128 + index}")


def add_nic(sysfs, dev, name, *, device=None, state="4: ACTIVE", rate=400, gids=ROCE_GIDS) -> None:
    port = sysfs / "class/infiniband" / name / "ports/1"
    write(port / "state", state)
    write(port / "link_layer", "Ethernet")
    write(port / "rate", f"{rate} Gb/sec (4X NDR)")
    for index, (gid, kind) in enumerate([*gids, (NO_GID, "")]):
        write(port / f"gids/{index}", gid)
        write(port / f"gid_attrs/types/{index}", kind)
    if device is not None:
        link(port.parents[1] / "device", device)
    node = f"uverbs{len(list(sysfs.glob('class/infiniband_verbs/*')))}"
    write(sysfs / "class/infiniband_verbs" / node / "ibdev", name)
    if dev is not None:
        write(dev / "infiniband" / node)
