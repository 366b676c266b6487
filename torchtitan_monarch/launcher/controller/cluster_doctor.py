"""`doctor --cluster` takes the job's hosts for a moment, and checks each and the paths between them."""

import contextlib
import json
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Literal

from torchtitan_monarch.config.clusters import limit_seconds
from torchtitan_monarch.config.fitness import Problem
from torchtitan_monarch.errors import EXIT_COMPLETED, EXIT_FAILED, ConfigError
from torchtitan_monarch.launcher import monarch_settings
from torchtitan_monarch.launcher.controller.run_lock import LOCK_FILE, RunLock
from torchtitan_monarch.launcher.host.checks import DiscardServer
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers import open_scheduler, submit_if_outside
from torchtitan_monarch.launcher.schedulers.base import LeasedHost
from torchtitan_monarch.launcher.schedulers.cluster import ClusterScheduler
from torchtitan_monarch.launcher.schedulers.lease import Lease, LeaseMessage
from torchtitan_monarch.store import events

_GATHER_SECONDS = 300.0
_TIME_LIMIT = "15"
_ANSWER_SECONDS = 60.0
_SLOW_FRACTION = 0.25
_MAX_NAMED_HOSTS = 4
_CONTROLLER = "controller"


@dataclass(frozen=True)
class ClusterFinding:
    """Holds the result of one check on one host."""

    check: str
    host: str
    result: Literal["ok", "warning", "error"]
    detail: str

    @classmethod
    def of(cls, host: str, problem: Problem) -> "ClusterFinding":
        return cls(problem.check, host, "error" if problem.fatal else "warning", problem.message)


def examine_cluster(job: Job, paths: dict[str, str], problems: list[Problem], *, as_json: bool) -> int:
    """Print the table, and return the exit status.

    Every host must read `paths`, which are by setting. `problems` are those of the controller's host.
    """
    if job.monarch.scheduler == "local":
        raise ConfigError(
            'monarch.scheduler is "local"; set it to your cluster\'s, or run `doctor` alone for this host.'
        )
    job = _separate_from_run(job)
    exit_status = submit_if_outside(job)
    if exit_status is not None:
        return exit_status
    findings = [*(ClusterFinding.of(_CONTROLLER, problem) for problem in problems), *_survey(job, paths)]
    print(json.dumps({"findings": list(map(asdict, findings))}, indent=2) if as_json else render(findings))
    return EXIT_FAILED if any(finding.result == "error" for finding in findings) else EXIT_COMPLETED


def _separate_from_run(job: Job) -> Job:
    """Give the checks a folder and a name of their own, since a scheduler deletes what has its run's name."""
    monarch = job.monarch
    slurm = monarch.slurm
    is_short = slurm.time_limit and 0 < limit_seconds(slurm.time_limit) < limit_seconds(_TIME_LIMIT)
    monarch = replace(
        monarch,
        slurm=replace(slurm, time_limit=slurm.time_limit if is_short else _TIME_LIMIT, notice_seconds=0),
        kubernetes=replace(monarch.kubernetes, name=None),
        skypilot=replace(monarch.skypilot, name=None),
    )
    return replace(job, monarch=monarch, run_dir=job.run_dir / "doctor")


def _survey(job: Job, paths: dict[str, str]) -> list[ClusterFinding]:
    monarch_settings.apply()
    with contextlib.ExitStack() as stack:
        stack.callback(RunLock(job.run_dir, job.id).release)
        counts = [job.monarch.hosts_per_replica] * job.num_allocations + [1] * job.num_spare_hosts
        pool = stack.enter_context(ThreadPoolExecutor(len(counts)))
        scheduler = open_scheduler(job, _print_note)
        assert isinstance(scheduler, ClusterScheduler)
        stack.callback(scheduler.close)
        scheduler.survey = {"folder": str(job.run_dir), "lock": str(job.run_dir / LOCK_FILE), "paths": paths}
        address = scheduler.start()
        server = stack.enter_context(contextlib.closing(DiscardServer(address, scheduler.secret)))
        asked = [pool.submit(scheduler.acquire, f"hosts{n}", count) for n, count in enumerate(counts)]
        hosts, findings = _gather(asked, _GATHER_SECONDS)
        leases = [scheduler.lease_of(host) for host in hosts]
        return [*findings, *_check_each_host(leases), *_check_between_hosts(leases, server.address)]


def _gather(
    asked: list[Future[list[LeasedHost]]], seconds: float
) -> tuple[list[LeasedHost], list[ClusterFinding]]:
    """Wait in the cluster's queue for the first request's hosts, and then `seconds` for the others."""
    deadline = float("inf")
    while not all(each.done() for each in asked) and time.monotonic() < deadline:
        if any(each.done() for each in asked):
            deadline = min(deadline, time.monotonic() + seconds)
        time.sleep(0.1)
    done = [each for each in asked if each.done()]
    errors = [each.exception() for each in done]
    findings = [ClusterFinding("hosts", _CONTROLLER, "error", str(error)) for error in errors if error]
    if num_late := len(asked) - len(done):
        late = f"{num_late} of {len(asked)} replicas and spares had no hosts {seconds:.0f} s after the first"
        findings.append(
            ClusterFinding("hosts", _CONTROLLER, "warning", f"{late}, and are unchecked; see the notes.")
        )
    return [host for each in done if not each.exception() for host in each.result()], findings


def _check_each_host(leases: list[Lease]) -> Iterator[ClusterFinding]:
    reports = [(lease.host, lease.fitness) for lease in leases if lease.fitness]
    for host, fitness in reports:
        failed = {problem.check for problem in fitness.problems}
        for check, fact in fitness.facts.items():
            if check not in failed:
                yield ClusterFinding(check, host, "ok", fact)
        yield from (ClusterFinding.of(host, problem) for problem in fitness.problems)
    platforms = [(host, fitness.platform) for host, fitness in reports if not fitness.why_unfit]
    for host, usual in _outliers(platforms):
        fix = "give all the same build of torch and GPU_PLATFORM"
        yield ClusterFinding("devices", host, "error", f"Other hosts would train on {usual}; {fix}.")
    versions = [(host, fitness.facts["versions"]) for host, fitness in reports if "versions" in fitness.facts]
    for host, usual in _outliers(versions):
        yield ClusterFinding(
            "versions", host, "warning", f"Other hosts have {usual}; install the same on all."
        )


def _outliers(values: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return each host whose value is not the most usual, together with the most usual value."""
    usual = statistics.mode(value for _, value in values) if values else ""
    return [(host, usual) for host, value in values if value != usual]


def _check_between_hosts(leases: list[Lease], controller: str) -> Iterator[ClusterFinding]:
    """Have each host call the controller and send to the next host, all at once as in a ring all-reduce."""
    pairs = list(zip(leases, leases[1:] + leases[:1], strict=True))
    for lease, peer in pairs:
        with contextlib.suppress(OSError):  # The wait for this host's answer reports the error.
            lease.connection.send(controller=controller, peer=None if peer is lease else peer.worker)
    rates: dict[str, list[tuple[str, float]]] = {"bandwidth": [], "storage": []}
    for lease, peer in pairs:
        try:
            answer = lease.connection.receive(_ANSWER_SECONDS)
        except OSError as error:
            yield ClusterFinding(
                "hosts", lease.host, "error", f"It stopped answering ({error}); read its log."
            )
            continue
        yield from _judge_errors(lease.host, peer.host, answer)
        for check, target in (("bandwidth", "peer"), ("storage", "storage")):
            rate = answer.get("rates", {}).get(target)
            if rate is not None:
                rates[check].append((lease.host, rate))
    yield from _judge_rates("bandwidth", rates["bandwidth"], "one TCP stream to the next host")
    yield from _judge_rates("storage", rates["storage"], "a write of 64 MiB, all hosts at once")


def _judge_errors(host: str, peer: str, answer: LeaseMessage) -> Iterator[ClusterFinding]:
    errors = answer.get("errors", {})
    for target, name in (("controller", "the controller"), ("peer", peer)):
        if target in errors:
            fix = "open all TCP ports between the hosts and the controller"
            yield ClusterFinding("ports", host, "error", f"No way to {name} ({errors[target]}); {fix}.")
    if "storage" in errors:
        yield ClusterFinding("storage", host, "error", f"Cannot write in dump_folder ({errors['storage']}).")
    if "controller" not in errors and "peer" not in errors:
        yield ClusterFinding("ports", host, "ok", "open to the controller and to the next host")


def _judge_rates(check: str, rates: list[tuple[str, float]], method: str) -> Iterator[ClusterFinding]:
    median = statistics.median(rate for _, rate in rates) if rates else 0.0
    for host, rate in rates:
        if rate < _SLOW_FRACTION * median:
            slow = f"{rate / 1e6:,.0f} MB/s against a median of {median / 1e6:,.0f}"
            yield ClusterFinding(check, host, "warning", f"{slow}; check its links, or exclude it.")
        else:
            yield ClusterFinding(check, host, "ok", f"median {median / 1e6:,.0f} MB/s ({method})")


def render(findings: list[ClusterFinding]) -> str:
    """Return a row for each distinct finding, with the hosts that share it. The worst come last."""
    hosts: dict[tuple[str, str, str], list[str]] = {}
    for finding in sorted(findings, key=lambda each: ("ok", "warning", "error").index(each.result)):
        hosts.setdefault((finding.check, finding.result, finding.detail), []).append(finding.host)
    rows = [("Check", "Result", "Hosts", "Found, and the fix")]
    for (check, result, detail), names in hosts.items():
        names = sorted(set(names))
        more = f" and {len(names) - _MAX_NAMED_HOSTS} more" if len(names) > _MAX_NAMED_HOSTS else ""
        rows.append((check, result, ", ".join(names[:_MAX_NAMED_HOSTS]) + more, " ".join(detail.split())))
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = ["  ".join([*map(str.ljust, row, widths), row[3]]) for row in rows]
    has_problems = any(finding.result != "ok" for finding in findings)
    return "\n".join(lines if has_problems else [*lines, "", "No problems found."])


def _print_note(event: events.RunEvent) -> None:
    if isinstance(event, events.QueuedEvent | events.WarningEvent):
        print(f"note: {event.detail}", file=sys.stderr)
