"""A pod for each host, made by a controller that runs in the cluster and talks to each directly."""

import contextlib
import http.client
import itertools
import os
import sys
import threading
import time
from typing import Any

from torchtitan_monarch.access import handshake
from torchtitan_monarch.config.clusters import DAEMON_PORT
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers import kubernetes_manifests as manifests
from torchtitan_monarch.launcher.schedulers.base import Allocation
from torchtitan_monarch.launcher.schedulers.cluster import ClusterScheduler, SharedPoll
from torchtitan_monarch.launcher.schedulers.handover import to_yaml
from torchtitan_monarch.launcher.schedulers.kubernetes_api import KubernetesApiError, PodApi, will_pass
from torchtitan_monarch.launcher.schedulers.lease import Lease, LeaseConnection
from torchtitan_monarch.store import events

_POLL_SECONDS = 1.0
_RECREATE_SECONDS = 10.0
_UNANSWERED_SECONDS = 60.0


class KubernetesScheduler(ClusterScheduler):
    """Its hosts are named by their nodes. A sound pod is leased again, so it keeps its GPUs."""

    def __init__(self, job: Job, report: events.EventSink) -> None:
        super().__init__(job, report)
        manifests.check(job)
        self._api = PodApi(job.monarch.kubernetes.namespace)
        self._selector = manifests.selector(job, "host")
        self._listing = SharedPoll(lambda: self._api.list(self._selector), _POLL_SECONDS)
        self._owner = (
            os.environ.get(manifests.POD_NAME, "CONTROLLER"),
            os.environ.get(manifests.POD_UID, "UID"),
        )
        self._numbers = itertools.count()
        self._creating = threading.Lock()
        self._pods: dict[str, list[str]] = {}
        self._idle_pods: list[str] = []
        self._seen: set[str] = set()
        self._suspect: set[str] = set()

    def describe(self) -> str:
        job = self._job
        pod = to_yaml(self._manifest(self._pod_name())).splitlines()[1:]
        num_pods = job.num_allocations * job.monarch.hosts_per_replica
        lines = [
            to_yaml(*manifests.controller_objects(job)),
            f"# The controller then makes {num_pods} pod(s) like this:",
        ]
        return "\n".join([*lines, *(f"# {line}" for line in pod)])

    def release(self, allocation: Allocation) -> None:
        if allocation.is_surplus:
            self._cancelled.add(allocation.name)
        super().release(allocation)

    def _write_secret(self) -> None:
        """A controller that runs as root gives the file to the user that the replicas' pods name."""
        super()._write_secret()
        user = manifests.user_of(self._manifest("any"))
        if user is not None and os.geteuid() == 0:
            with contextlib.suppress(OSError):  # Storage that squashes root has one owner for all.
                os.chown(self._job.secret_file, user, -1)

    def _known_hosts(self) -> None:
        """The controller may not list nodes."""

    def _wants_gpus(self) -> bool:
        return self._job.monarch.kubernetes.gpu_resource is not None

    def _prepare(self) -> str:
        """An error here fails the Job for good, so an API server that is busy or away is waited for."""
        deadline = time.monotonic() + self._job.fault_tolerance.outage_timeout_seconds
        while (error := self._clear_and_try()) is not None:
            if not will_pass(error):
                raise ConfigError(f"Kubernetes refuses a replica's pod: {error}. Check [monarch.kubernetes].")
            if time.monotonic() > deadline:
                raise ConfigError(f"The controller's pod cannot reach the API server ({error}); allow that.")
            print(f"note: waiting for the API server: {error}", file=sys.stderr, flush=True)
            time.sleep(_RECREATE_SECONDS)
        return os.environ[manifests.POD_IP]

    def _clear_and_try(self) -> OSError | None:
        try:
            for name in self._api.list(self._selector):
                self._api.delete(name)
            self._api.create(self._manifest(f"{manifests.name_of(self._job)}-trial"), dry_run=True)
        except OSError as error:
            is_contended = isinstance(error, KubernetesApiError) and error.status == http.client.CONFLICT
            return None if is_contended or "exceeded quota" in str(error) else error
        return None

    def _find_hosts(self, name: str, leases: list[Lease]) -> None:
        pods = self._pods[name] = []
        # Pods are placed one by one, oldest first. Interleaved, every replica could get only some of its own.
        with self._creating:
            for _ in range(self._job.monarch.hosts_per_replica):
                self._add_pod(pods)
        while len(leases) < self._job.monarch.hosts_per_replica:
            if (lease := self._await_lease(pods[len(leases)])) is not None:
                leases.append(lease)
            else:
                self._delete(pods.pop(len(leases)))
                self._add_pod(pods)

    def _give_back(self, name: str, leases: list[Lease], silent: list[Lease]) -> None:
        pods = self._pods.pop(name, [])
        with self._lock:
            self._suspect |= {lease.host for lease in silent}
            sound = [
                pod
                for pod, lease in zip(pods, leases, strict=False)
                if not (lease in silent or lease.has_notice or lease.host in self._retired)
                and name not in self._cancelled
            ]
            self._idle_pods += sound
        for pod in set(pods) - set(sound):
            self._delete(pod)

    def _give_back_all(self) -> None:
        with contextlib.suppress(OSError):  # Whatever is missed goes with the controller's pod, its owner.
            for name in self._api.list(self._selector):
                self._api.delete(name)

    def _add_pod(self, pods: list[str]) -> None:
        name, may_exist = self._pod_name(), False
        while True:
            self._pause(0)
            with self._lock:
                if self._idle_pods and not may_exist:  # Under a quota, no other may ever come.
                    return pods.append(self._idle_pods.pop())
            try:
                self._api.create(self._manifest(name))
                return pods.append(name)
            except OSError as error:
                status = error.status if isinstance(error, KubernetesApiError) else None
                if status == http.client.CONFLICT:
                    return pods.append(name)  # An earlier try worked, and its answer was lost.
                may_exist |= status is None or status >= http.client.INTERNAL_SERVER_ERROR
                self._say_waiting(f"Kubernetes made no pod: {str(error).replace(name, 'for a replica')}")
            self._pause(_RECREATE_SECONDS)

    def _await_lease(self, name: str) -> Lease | None:
        """None if the pod has been taken away. Raises if it does not work."""
        running_since = None
        why_not = "no route"
        while True:
            self._pause(0)
            try:
                pod = self._listing.next().get(name)
            except OSError as error:
                self._say_waiting(f"the API server does not answer: {error}")
                continue
            if pod is None or "deletionTimestamp" in pod["metadata"] or pod["status"]["phase"] == "Succeeded":
                return None
            status, node = pod["status"], pod["spec"].get("nodeName", "")
            if status["phase"] == "Pending":
                if why := explain(status):
                    self._say_waiting(f"a replica's pod is pending: {why}")
                continue
            running_since = running_since or time.monotonic()
            try:
                lease = self._lease(LeaseConnection.dial((status["podIP"], DAEMON_PORT), self.secret), node)
                with self._lock:
                    self._seen.add(node)
                    self._suspect.discard(node)
                return lease
            except handshake.HandshakeError as error:
                needs = f"the controller's image, and a user who can read {self._job.secret_file}"
                why_not = f"{error}. It needs {needs}"
            except (OSError, KeyError):
                pass
            if status["phase"] == "Failed" or time.monotonic() - running_since > _UNANSWERED_SECONDS:
                with self._lock:
                    self._suspect.add(node)
                raise RuntimeError(f"pod {name} on {node} does not answer: {explain(status) or why_not}")

    def _delete(self, pod: str) -> None:
        with contextlib.suppress(OSError):  # With no lease, its daemon soon exits and frees the GPUs.
            self._api.delete(pod)

    def _pod_name(self) -> str:
        return f"{manifests.name_of(self._job)}-{self._job.id}-{next(self._numbers)}"

    def _manifest(self, name: str) -> dict[str, Any]:
        """The controller may not list nodes, so it bars retired ones only while it knows of enough others.

        Those that failed their checks are of no use, and are always barred.
        """
        job = self._job
        num_needed = job.fault_tolerance.min_replica_size * job.monarch.hosts_per_replica
        with self._lock:
            barred = sorted(self._retired) if len(self._seen - self._retired) >= num_needed else []
            barred = barred or sorted(self._unfit)
            return manifests.host_pod(job, name, self._owner, barred, sorted(self._retired | self._suspect))


def explain(status: dict[str, Any]) -> str:
    """What keeps a pod from running, unless it is only starting."""
    unplaced = ("Unschedulable", "SchedulingGated")
    states = [status, *(c for c in status.get("conditions", []) if c.get("reason") in unplaced)]
    states += [c["state"].get("waiting", {}) for c in status.get("containerStatuses", [])]
    return "; ".join(f"{state.get('reason')}: {state['message']}" for state in states if state.get("message"))
