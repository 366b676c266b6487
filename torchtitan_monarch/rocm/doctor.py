"""`torchtitan-monarch doctor`: what this host has, what a job would use, and what to fix."""

import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import Any

from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED
from torchtitan_monarch.rocm import checks, collectives, masks, nics, rdma
from torchtitan_monarch.rocm.host import HostFacts, read_capture, read_this_host


def _versions(host: HostFacts) -> dict[str, str | None]:
    if host.torch is None:
        return {}
    versions: dict[str, str | None] = {"torch": host.torch.version}
    for key, version in host.versions.items():
        names = {"rocm": "hip", "cuda": "cuda_driver"} if key == "driver" else collectives.LIBRARY_NAMES
        text = ".".join(map(str, version)) if isinstance(version, list) else None
        versions[names[host.torch.platform].lower()] = text
    return versions


def build_report(host: HostFacts) -> dict[str, Any]:
    ports = rdma.candidates(host.nics, host.environ)
    uuids = [gpu.uuid for gpu in host.gpus]
    return {
        "platform": host.platform,
        "versions": _versions(host),
        "gpus": [
            {
                "arch": gpu.arch,
                "uuid": gpu.uuid,
                "pci_address": gpu.pci_address,
                "nic": nics.nearest(ports, nics.pci_place(host.sysfs, gpu.pci_address)).name
                if ports
                else None,
            }
            for gpu in host.gpus
        ],
        "visible_gpus": [] if host.platform == "cpu" else masks.visible(host.platform, host.environ, uuids),
        "process_group": collectives.LIBRARY_NAMES.get(host.platform, "Gloo").lower(),
        "nics": [
            {key: value for key, value in vars(nic).items() if key != "place"} | {"usable": nic in ports}
            for nic in host.nics
        ],
        "transport": "tcp" if host.rdma_obstacle else "rdma",
        "transport_reason": host.rdma_obstacle or "an RDMA port is active and has an address",
        "problems": [dataclasses.asdict(problem) for problem in checks.find_problems(host, "auto", "auto")],
    }


def render(report: dict[str, Any]) -> str:
    gpus = report["gpus"]
    kinds = ", ".join(f"{count} x {arch}" for arch, count in Counter(gpu["arch"] for gpu in gpus).items())
    versions = ", ".join(f"{name} {version or 'not found'}" for name, version in report["versions"].items())
    rows = [
        ("Platform", report["platform"]),
        ("Versions", versions or "not in a captured tree"),
        ("GPUs", f"{kinds}, {len(report['visible_gpus'])} visible" if gpus else "none"),
    ]
    for (address, nic), count in Counter((gpu["pci_address"], gpu["nic"]) for gpu in gpus).items():
        partitions = f", {count} partitions" if count > 1 else ""
        rows.append(("", f"{address}{partitions}" + (f", nearest NIC {nic}" if nic else "")))
    for position, nic in enumerate(report["nics"]):
        state = f"GID {nic['gid_index']}" if nic["usable"] else "not used" if nic["active"] else "down"
        line = f"{nic['name']}:{nic['port']}, {nic['link_layer']}, {nic['gigabits']:g} Gb/s, {state}"
        rows.append(("" if position else "RDMA NICs", line))
    rows += [
        ("All-reduce", report["process_group"]),
        ("Transport", f"{report['transport']}: {report['transport_reason']}"),
    ]
    verdicts = [
        f"{'Error' if problem['fatal'] else 'Warning'}: {problem['message']}"
        for problem in report["problems"]
    ]
    return "\n".join(
        [*(f"{name:<12}{text}" for name, text in rows), "", *(verdicts or ["No problems found."])]
    )


def main(as_json: bool, sysfs_root: str | None) -> int:
    """Print the report. The exit status is 1 if a problem would stop a launch."""
    report = build_report(read_this_host() if sysfs_root is None else read_capture(Path(sysfs_root)))
    print(json.dumps(report, indent=2) if as_json else render(report))
    return EXIT_FAILED if any(problem["fatal"] for problem in report["problems"]) else EXIT_COMPLETED
