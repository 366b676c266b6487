"""Steps and checks for a lone replica on two hosts with a spare host, which the cluster labs share."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from audit import audit
from cluster_drills import HOST, is_running
from lab_network import wait_until
from operating import ENDLESS_ALONE, command, save

from torchtitan_monarch.ft.state.memory_limits import COPY_FILE_PREFIX

_TWO_HOSTS_AND_A_SPARE = {"hosts_per_replica": 2, "num_spare_hosts": 1}
# A copy begins only when the last has reached its partner, and the CPU takes one every third step at least.
_STEPS_FOR_TWO_COPIES = 8


class Host(NamedTuple):
    """A leased host. Its worker lives exactly as long as the lease, and holds the host's memory copies."""

    name: str
    daemon: psutil.Process
    worker: psutil.Process


def lone_job(new_job, **monarch):
    """Apart from its shape, it has the default settings, and so saves only when it is asked to."""
    return new_job(**ENDLESS_ALONE, monarch={**_TWO_HOSTS_AND_A_SPARE, **monarch})


def training_hosts(network):
    """The hosts that have ranks, by name: a node's, or a pod's."""
    hosts = []
    for daemon in network.processes():
        with contextlib.suppress(psutil.Error):
            words = daemon.cmdline()
            if words[:3] != HOST or not {"--listen", "--call"} & set(words):
                continue
            if any(child.name() == "titan-rank" for child in daemon.children(recursive=True)):
                (worker,) = [child for child in daemon.children() if "--lifeline" in child.cmdline()]
                option = "--name" if "--call" in words else "--listen"
                is_pod = "--idle-seconds" in words
                name = daemon.environ()["HOSTNAME"] if is_pod else words[words.index(option) + 1]
                hosts.append(Host(name, daemon, worker))
    return sorted(hosts, key=lambda host: host.name)


def memory_copies_in(processes):
    """The size of each buffer for memory copies that those processes have open."""
    sizes = {}
    for process in processes:
        with contextlib.suppress(OSError):
            for path in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(path).startswith(f"/memfd:{COPY_FILE_PREFIX}"):
                        sizes[path.stat().st_ino] = path.stat().st_size
    return list(sizes.values())


def next_event(job, name, since, **fields):
    return job.wait_for(name, lambda event: event["time"] > since, **fields)


def train_on(job, num_steps):
    step = next_event(job, "commit", time.time())["step"] + num_steps
    since = time.time()
    job.wait_for("commit", lambda commit: commit["time"] > since and commit["step"] >= step)


def await_cover(job, network):
    """Wait until a spare is ready and each host's copies are on a partner. Returns the replica's hosts."""
    job.wait_for("memory_copy")

    def is_covered():
        spares, costs = job.events("spare_hosts"), job.events("fault_cost")
        return spares and spares[-1]["hosts"] and costs and costs[-1]["lost_host"] == "memory"

    wait_until(is_covered, 300)
    train_on(job, _STEPS_FOR_TWO_COPIES)
    hosts = training_hosts(network)
    assert len(hosts) == 2, hosts
    return hosts


def goes_on_from_memory(job, network, kept, since):
    """The replica trains again on `kept` and a spare, having read no checkpoint. Returns the first commit."""
    restored = next_event(job, "restored", since)
    assert restored["is_from_memory"] and restored["path"] is None, restored
    commit = next_event(job, "commit", restored["time"])
    assert commit["step"] == restored["step"] + 1
    assert kept in training_hosts(network), "the other host has lost its lease"
    remote_bytes = restored.get("remote_bytes", 0)  # There are none if the spare was the lost host's partner.
    assert remote_bytes <= max(memory_copies_in([kept.worker])), "more than one host's part"

    assert next_event(job, "host_replaced", since)["was_spare"]
    before, after = (event["hosts"] for event in job.events("replica_started")[-2:])
    assert sum(old != new for old, new in zip(before, after, strict=True)) <= 1
    return commit


def lose_one(job, network, how, position, lose):
    """Call `lose` with one of the replica's hosts. Prints the seconds until the job's next step."""
    hosts = await_cover(job, network)
    lost = hosts.pop(position)
    since = time.time()
    lose(lost)
    commit = goes_on_from_memory(job, network, hosts[0], since)
    detected_at = next_event(job, "host_lost", since)["time"]
    print(
        f"\n{how}: detected after {detected_at - since:.1f} s, and the next step was committed "
        f"{commit['time'] - detected_at:.1f} s after that",
        file=sys.stderr,
    )
    return lost


def let_one_leave(job, network, position, ask):
    """Call `ask` with one of the replica's hosts, which is to leave with no step and no checkpoint lost."""
    hosts = await_cover(job, network)
    leaving = hosts.pop(position)
    saved, since = job.events("checkpoint"), time.time()
    ask(leaving)
    commit = goes_on_from_memory(job, network, hosts[0], since)
    assert len(job.events("commit", step=commit["step"])) == 1, "a step was trained twice"
    assert job.events("checkpoint") == saved
    wait_until(lambda: not is_running(leaving.worker.pid))
    return leaving


def lose_both(job, network, lose):
    """Call `lose` with both of the replica's hosts, which hold each other's copies. Only the disk is left."""
    hosts = await_cover(job, network)
    step = save(job)
    train_on(job, _STEPS_FOR_TWO_COPIES)
    since = time.time()
    lose(hosts)
    restored = next_event(job, "restored", since)
    assert (restored["step"], restored["path"]) == (step, str(job.checkpoint(step))), restored
    assert not restored.get("is_from_memory")
    next_event(job, "commit", restored["time"])


def kill_host(*hosts):
    """As a crash does, with no word to the controller. Each host's kernel still closes its connections."""
    victims = [each for host in hosts for each in (host.daemon, *host.daemon.children(recursive=True))]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(victim)


def stop_and_audit(job, network):
    """Each sample was committed once, and no host that holds memory copies outlives the job."""
    command(job, "stop")
    job.finish(75)
    audit(job, dp_degree=2)
    wait_until(lambda: not training_hosts(network) and not workers_in(network))


def workers_in(network):
    found = []
    for process in network.processes():
        with contextlib.suppress(psutil.Error):
            if "--lifeline" in process.cmdline():
                found.append(process)
    return found
