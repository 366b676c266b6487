"""This scheduler makes a pod for each host. Its controller runs in the cluster and calls each pod.

`kubernetes_manifests.py` builds the objects, and `kubernetes_submit.py` starts the controller from outside.
"""

import contextlib
import http.client
import itertools
import json
import os
import random
import ssl
import sys
import threading
import time
from pathlib import Path
from urllib.parse import urlencode

from torchtitan_monarch.access import handshake
from torchtitan_monarch.config.clusters import DAEMON_PORT
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers import kubernetes_manifests as manifests
from torchtitan_monarch.launcher.schedulers.cluster import ClusterScheduler, Parting, SharedPoll
from torchtitan_monarch.launcher.schedulers.kubernetes_manifests import KubernetesObject, explain
from torchtitan_monarch.launcher.schedulers.kubernetes_submit import KubernetesSubmission
from torchtitan_monarch.launcher.schedulers.lease import Lease, LeaseConnection
from torchtitan_monarch.launcher.schedulers.submission import to_yaml
from torchtitan_monarch.store import events

_POLL_SECONDS = 1.0
_RECREATE_SECONDS = 10.0
_UNANSWERED_SECONDS = 60.0

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_SECONDS = 30.0
_BACKOFF_SECONDS = (0.5, 1.0, 2.0, 4.0)
_MAX_WAIT_SECONDS = 60.0


class KubernetesScheduler(ClusterScheduler):
    """Makes pods and leases their daemons. Hosts have the names of their nodes.

    A sound pod is leased again after a release, so that the job keeps the pod's GPUs.
    """

    exit_status_after_stop = manifests.EXIT_STOPPED_BY_COMMAND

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
        self._pods: dict[Lease, str] = {}
        self._idle_pods: list[str] = []
        self._seen: set[str] = set()
        """The nodes that have granted a lease."""

        self._suspect: set[str] = set()
        """The nodes whose last pod did not answer. New pods avoid them."""

    @classmethod
    def is_outside(cls) -> bool:
        return manifests.POD_UID not in os.environ

    @classmethod
    def submit(cls, job: Job) -> int:
        return KubernetesSubmission(job).run()

    def describe(self) -> str:
        job = self._job
        pod = to_yaml(self._manifest(self._pod_name())).splitlines()[1:]
        spares = f", {job.num_spare_hosts} of them spare" if job.num_spare_hosts else ""
        lines = [
            to_yaml(*manifests.controller_objects(job)),
            f"# The controller then makes {job.num_hosts} pod(s) like this{spares}:",
        ]
        return "\n".join([*lines, *(f"# {line}" for line in pod)])

    def _write_secret(self) -> None:
        """Write the secret. If this process is root, give the file to the user of the replicas' pods."""
        super()._write_secret()
        user = manifests.user_of(self._manifest("any"))
        if user is not None and os.geteuid() == 0:
            with contextlib.suppress(OSError):  # Storage that squashes root has one owner for all.
                os.chown(self._job.secret_file, user, -1)

    def _known_hosts(self) -> None:
        """Return None, because the controller has no permission to list nodes."""

    def _wants_gpus(self) -> bool:
        return self._job.monarch.kubernetes.gpu_resource is not None

    def _prepare(self) -> str:
        """Wait for an API server that is busy or away, since an error here fails the Job for good."""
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
        """Delete a killed controller's pods, and try a pod as a dry run. Returns the error, if it matters."""
        try:
            for name in self._api.list(self._selector):
                self._api.delete(name)
            self._api.create(self._manifest(f"{manifests.name_of(self._job)}-trial"), dry_run=True)
        except OSError as error:
            is_contended = isinstance(error, KubernetesApiError) and error.status == http.client.CONFLICT
            return None if is_contended or "exceeded quota" in str(error) else error
        return None

    def _find_hosts(self, name: str, count: int, leases: list[Lease]) -> None:
        pods: list[str] = []
        try:
            # Pods are placed one by one, oldest first. Interleaved, each gang could get only some of its own.
            with self._creating:
                for _ in range(count):
                    self._add_pod(pods)
            while pods:
                if (lease := self._await_lease(pods[0])) is not None:
                    self._pods[lease] = pods.pop(0)
                    leases.append(lease)
                else:
                    self._delete(pods.pop(0))
                    self._add_pod(pods)
        finally:
            # A pod that was never leased has nothing to save, and its daemon may still be starting. A
            # container's first process loses a SIGTERM that comes before its handler, so the pod would hold
            # its GPUs for the whole grace period.
            for pod in pods:
                self._delete(pod, grace_seconds=1)

    def _give_back(self, lease: Lease, parting: Parting) -> None:
        pod = self._pods.pop(lease)
        with self._lock:
            if parting is Parting.REUSABLE:
                return self._idle_pods.append(pod)
            if parting is Parting.SILENT:
                self._suspect.add(lease.host)
        self._delete(pod)

    def _give_back_all(self) -> None:
        with contextlib.suppress(OSError):  # Whatever is missed goes with the controller's pod, its owner.
            for name in self._api.list(self._selector):
                self._api.delete(name)

    def _add_pod(self, pods: list[str]) -> None:
        name = self._pod_name()
        may_exist = False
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
        """Lease a pod once it runs.

        Returns None if the pod has been taken away, or if it has no node and an idle pod can stand in for it.
        Raises if the pod does not work.
        """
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
            status = pod["status"]
            node = pod["spec"].get("nodeName", "")
            if status["phase"] == "Pending":
                if not node and self._idle_pods:  # The idle pod may hold the very GPUs that it waits for.
                    return None
                if why := explain(status):
                    self._say_waiting(f"a replica's pod is pending: {why}")
                continue
            running_since = running_since or time.monotonic()
            try:
                lease = self._lease(LeaseConnection.dial((status["podIP"], DAEMON_PORT), self.secret), node)
                lease.rack = manifests.rack_of(pod)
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

    def _delete(self, pod: str, grace_seconds: int | None = None) -> None:
        with contextlib.suppress(OSError):  # With no lease, its daemon soon exits and frees the GPUs.
            self._api.delete(pod, grace_seconds)

    def _pod_name(self) -> str:
        return f"{manifests.name_of(self._job)}-{self._job.id}-{next(self._numbers)}"

    def _manifest(self, name: str) -> KubernetesObject:
        """Build a host's pod, which keeps off the bad nodes.

        The controller cannot list nodes, so it bars retired nodes only while it knows of enough others.
        Nodes that failed their checks are of no use, and are always barred.
        """
        job = self._job
        num_needed = job.fault_tolerance.min_replica_size * job.monarch.hosts_per_replica
        with self._lock:
            has_enough_others = len(self._seen - self._retired) >= num_needed
            barred = sorted(self._retired if has_enough_others and self._retired else self._unfit)
            return manifests.host_pod(job, name, self._owner, barred, sorted(self._retired | self._suspect))


class KubernetesApiError(OSError):
    """The API server has answered with an error `status`, and may have asked for a wait."""

    def __init__(self, status: int, message: str, retry_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_seconds = retry_seconds


def will_pass(error: OSError) -> bool:
    """Return whether the API server is busy or away. Any other refusal would only be repeated."""
    if not isinstance(error, KubernetesApiError):
        return True
    busy = (http.client.REQUEST_TIMEOUT, http.client.TOO_MANY_REQUESTS)
    return error.status in busy or error.status >= http.client.INTERNAL_SERVER_ERROR


class PodApi:
    """Makes the three calls that the controller needs, as the ServiceAccount of the controller's pod.

    Every failure is an `OSError`. A call whose failure will pass is first tried again, a few times.
    """

    def __init__(self, namespace: str) -> None:
        self._path = f"/api/v1/namespaces/{namespace}/pods"

    def create(self, pod: KubernetesObject, *, dry_run: bool = False) -> None:
        query = {"fieldValidation": "Strict", **({"dryRun": "All"} if dry_run else {})}
        self._call("POST", f"?{urlencode(query)}", pod)

    def list(self, selector: str) -> dict[str, KubernetesObject]:
        items = self._call("GET", f"?{urlencode({'labelSelector': selector})}")["items"]
        return {pod["metadata"]["name"]: pod for pod in items}

    def delete(self, name: str, grace_seconds: int | None = None) -> None:
        """Delete the pod, with its own grace period unless another is given."""
        query = "" if grace_seconds is None else f"?gracePeriodSeconds={grace_seconds}"
        try:
            self._call("DELETE", f"/{name}{query}")
        except KubernetesApiError as error:
            if error.status != http.client.NOT_FOUND:
                raise

    def _call(self, method: str, suffix: str, body: KubernetesObject | None = None) -> KubernetesObject:
        for seconds in _BACKOFF_SECONDS:
            try:
                return self._call_once(method, suffix, body)
            except OSError as error:
                # A timeout has had its wait, and more of them would hold up the end of a job for minutes.
                if isinstance(error, TimeoutError) or not will_pass(error):
                    raise
                asked = error.retry_seconds if isinstance(error, KubernetesApiError) else 0.0
                time.sleep(min(_MAX_WAIT_SECONDS, max(asked, seconds * random.uniform(1, 1.5))))
        return self._call_once(method, suffix, body)

    def _call_once(self, method: str, suffix: str, body: KubernetesObject | None) -> KubernetesObject:
        connection = _connect()
        token = (_ACCOUNT / "token").read_text().strip()  # The kubelet replaces it every hour.
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        try:
            with contextlib.closing(connection):
                connection.request(method, self._path + suffix, json.dumps(body) if body else None, headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
            if response.status < http.client.BAD_REQUEST:
                return json.loads(text)
        except (http.client.HTTPException, ValueError) as error:
            raise OSError(f"the API server's answer is unreadable ({error})") from error
        message = text.strip()[:200] or response.reason  # A 429 and a proxy's errors are not JSON.
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = json.loads(text)["message"]
        wait = response.getheader("Retry-After", "")
        raise KubernetesApiError(response.status, message, int(wait) if wait.isdecimal() else 0)


def _connect() -> http.client.HTTPConnection:
    return http.client.HTTPSConnection(
        os.environ["KUBERNETES_SERVICE_HOST"],
        int(os.environ["KUBERNETES_SERVICE_PORT"]),
        timeout=_TIMEOUT_SECONDS,
        context=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt"),
    )
