"""Reports what a host has, what a job would use, and what to fix.

`main` prints the report for `torchtitan-monarch doctor`. `judge_this_host` answers a controller, which asks
each host of a cluster whether it can hold a part of a replica.
"""

import json
import resource
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from torchtitan_monarch.config.fitness import Fitness, Needs, Problem
from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED
from torchtitan_monarch.rocm import checks, health, libraries, masks, rdma
from torchtitan_monarch.rocm.checks import HostFacts, read_capture, read_this_host


class _GpuRow(TypedDict):
    arch: str
    uuid: str
    pci_address: str
    nic: str | None


class _NicRow(TypedDict):
    name: str
    port: int
    active: bool
    link_layer: str
    gigabits: float
    gid_index: int | None
    accessible: bool
    usable: bool


class _ProblemRow(TypedDict):
    check: str
    fatal: bool
    message: str


class HostReport(TypedDict):
    """Lists the fields that `doctor --json` prints."""

    platform: str
    versions: dict[str, str | None]
    gpus: list[_GpuRow]
    visible_gpus: list[str]
    process_group: str
    nics: list[_NicRow]
    transport: str
    transport_reason: str
    problems: list[_ProblemRow]


def _versions(host: HostFacts) -> dict[str, str | None]:
    if host.torch is None:
        return {}
    versions: dict[str, str | None] = {"torch": host.torch.version}
    for key, version in host.versions.items():
        names = {"rocm": "hip", "cuda": "cuda_driver"} if key == "driver" else libraries.COLLECTIVE_NAMES
        text = ".".join(map(str, version)) if isinstance(version, list) else None
        versions[names[host.torch.platform].lower()] = text
    return versions


def build_report(host: HostFacts) -> HostReport:
    """Describe the host as a job with the default settings would find it."""
    ports = rdma.candidates(host.nics, host.environ)
    uuids = [gpu.uuid for gpu in host.gpus]

    def nearest_nic(pci_address: str) -> str | None:
        if not ports:
            return None
        return rdma.nearest(ports, rdma.pci_location(host.sysfs, pci_address)).name

    return HostReport(
        platform=host.platform,
        versions=_versions(host),
        gpus=[
            _GpuRow(
                arch=gpu.arch, uuid=gpu.uuid, pci_address=gpu.pci_address, nic=nearest_nic(gpu.pci_address)
            )
            for gpu in host.gpus
        ],
        visible_gpus=[] if host.platform == "cpu" else masks.visible(host.platform, host.environ, uuids),
        process_group=libraries.COLLECTIVE_NAMES.get(host.platform, "Gloo").lower(),
        nics=[_nic_row(nic, is_usable=nic in ports) for nic in host.nics],
        transport="tcp" if host.rdma_obstacle else "rdma",
        transport_reason=host.rdma_obstacle or "an RDMA port is active and has an address",
        problems=[
            _ProblemRow(check=problem.check, fatal=problem.fatal, message=problem.message)
            for problem in checks.find_problems(host, "auto", "auto")
        ],
    )


def _nic_row(nic: rdma.Nic, *, is_usable: bool) -> _NicRow:
    return _NicRow(
        name=nic.name,
        port=nic.port,
        active=nic.active,
        link_layer=nic.link_layer,
        gigabits=nic.gigabits,
        gid_index=nic.gid_index,
        accessible=nic.accessible,
        usable=is_usable,
    )


def _describe_nic(nic: _NicRow) -> str:
    if nic["usable"]:
        state = f"GID {nic['gid_index']}"
    elif nic["active"]:
        state = "not used"
    else:
        state = "down"
    return f"{nic['name']}:{nic['port']}, {nic['link_layer']}, {nic['gigabits']:g} Gb/s, {state}"


def render(report: HostReport) -> str:
    """Return the report as a table, followed by the problems."""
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
    for position, port in enumerate(report["nics"]):
        rows.append(("" if position else "RDMA NICs", _describe_nic(port)))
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


def judge_this_host(needs: Needs) -> Fitness:
    """Check this host against what a job needs, and probe the GPUs that the job would use."""
    host = read_this_host()
    report = build_report(host)
    problems = checks.find_problems(host, needs.process_group, needs.transport)
    num_visible = len(report["visible_gpus"])
    problems += _check_devices(host, num_visible, needs)
    is_sound = host.platform != "cpu" and not any(problem.fatal for problem in problems)
    fault = health.probe_devices(range(needs.num_ranks)) if is_sound else None
    if fault is not None:
        message = f"{fault.detail}; end what holds the GPU, or look in `dmesg`."
        problems.append(Problem("devices", True, message))
    kinds = "/".join(sorted({gpu.arch for gpu in host.gpus}))
    rates = Counter(nic["gigabits"] for nic in report["nics"] if nic["usable"])
    memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    facts = {
        "devices": "cpu" if host.platform == "cpu" else f"{host.platform}, {num_visible} x {kinds}",
        "memlock": "unlimited" if memlock == resource.RLIM_INFINITY else f"{memlock >> 10:,} KiB",
        "versions": ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version),
        "rdma": ", ".join(f"{count} x {rate:g} Gb/s" for rate, count in rates.items()) or "no usable NIC",
    }
    return Fitness(host.platform, facts, problems, fault.held_bytes if fault else None)


def _check_devices(host: HostFacts, num_visible: int, needs: Needs) -> Iterator[Problem]:
    has_signs_of_gpus = bool(host.gpus or host.amd_gpus or (host.torch and host.torch.platform != "cpu"))
    if host.cpu_requested:
        if needs.wants_gpus:
            yield Problem("devices", False, "GPU_PLATFORM=cpu leaves the job's GPUs idle; unset it.")
    elif host.platform == "cpu":
        should_have_gpus = has_signs_of_gpus if needs.wants_gpus is None else needs.wants_gpus
        if should_have_gpus:
            message = "It has no usable GPU; run `torchtitan-monarch doctor` there to see why."
            yield Problem("devices", True, f"{message} To train on its CPU, set GPU_PLATFORM=cpu there.")
    elif num_visible < needs.num_ranks:
        message = f"It has {num_visible} usable GPUs for {needs.num_ranks} ranks; repair it,"
        yield Problem("devices", True, f"{message} ask for more GPUs, or lower monarch.procs_per_host.")
