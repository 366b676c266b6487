"""Whether this host can hold a part of a replica. A cluster's hosts are asked before they get one."""

import resource
from collections import Counter
from collections.abc import Iterator

from torchtitan_monarch.config.fitness import Fitness, Needs, Problem
from torchtitan_monarch.rocm import checks, doctor, probe
from torchtitan_monarch.rocm.host import HostFacts, read_this_host


def judge_this_host(needs: Needs) -> Fitness:
    host = read_this_host()
    report = doctor.build_report(host)
    problems = checks.find_problems(host, needs.process_group, needs.transport)
    num_visible = len(report["visible_gpus"])
    problems += _devices(host, num_visible, needs)
    is_sound = host.platform != "cpu" and not any(problem.fatal for problem in problems)
    fault = probe.probe_devices(range(needs.num_ranks)) if is_sound else None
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


def _devices(host: HostFacts, num_visible: int, needs: Needs) -> Iterator[Problem]:
    has_signs_of_gpus = bool(host.gpus or host.amd_gpus or (host.torch and host.torch.platform != "cpu"))
    if host.cpu_requested:
        if needs.wants_gpus:
            yield Problem("devices", False, "GPU_PLATFORM=cpu leaves the job's GPUs idle; unset it.")
    elif host.platform == "cpu":
        if has_signs_of_gpus if needs.wants_gpus is None else needs.wants_gpus:
            message = "It has no usable GPU; run `torchtitan-monarch doctor` there to see why."
            yield Problem("devices", True, f"{message} To train on its CPU, set GPU_PLATFORM=cpu there.")
    elif num_visible < needs.num_ranks:
        message = f"It has {num_visible} usable GPUs for {needs.num_ranks} ranks; repair it,"
        yield Problem("devices", True, f"{message} ask for more GPUs, or lower monarch.procs_per_host.")
