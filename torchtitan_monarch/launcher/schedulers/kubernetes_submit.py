"""Runs a job from outside the cluster: starts the controller's Job with kubectl and follows it."""

import contextlib
import json
import shutil
import subprocess
import sys
import time

from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_COMPLETED, EXIT_FAILED, EXIT_STOPPED, ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers import kubernetes_manifests as manifests
from torchtitan_monarch.launcher.schedulers.kubernetes_manifests import KubernetesObject, explain
from torchtitan_monarch.launcher.schedulers.submission import heed_ctrl_c

_POLL_SECONDS = 1.0
_WATCH_SECONDS = 30.0
_STRANDED_SECONDS = 60.0
_KINDS = ("job,pod", "configmap,rolebinding,role,serviceaccount,networkpolicy")


class KubernetesSubmission:
    """Stands in for the controller at the user's terminal: it shows the log, and passes Ctrl-C on."""

    def __init__(self, job: Job) -> None:
        manifests.check(job)
        self._job = job
        self._name = manifests.name_of(job)
        self._kubectl = ["kubectl", f"--namespace={job.monarch.kubernetes.namespace}"]
        self._last_note = ""
        self._deleted_at: dict[str, float] = {}
        """When each controller's pod was first seen to be terminating."""

    def run(self) -> int:
        """Return the controller's exit status. If this process is killed, the run goes on without it."""
        if shutil.which("kubectl") is None:
            raise ConfigError('monarch.scheduler is "kubernetes", but kubectl is not on PATH; install it.')
        heed_ctrl_c()
        try:
            self._create()
        except OSError as error:
            raise ConfigError(
                f"kubectl failed: {error}. Check its context and [monarch.kubernetes]."
            ) from None
        try:
            status = self._follow()
        except KeyboardInterrupt:
            status = self._stop()
        try:
            self._clear()
        except OSError as error:
            self._note(f"objects labelled {manifests.selector(self._job)} may be left: {error}")
        return status

    def _create(self) -> None:
        found = self._get_job()
        # Kueue suspends a Job until it has room for it. Any other was suspended by `_stop`.
        if found and not _outcome(found) and (_is_queued(found) or not found["spec"].get("suspend")):
            return self._note(f"Job {self._name} is running, with the settings it began with; following it.")
        objects = {"apiVersion": "v1", "kind": "List", "items": manifests.controller_objects(self._job)}
        self._clear()
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._clear)
            self._run("create", "--filename=-", text=json.dumps(objects))
            on_error.pop_all()
        self._note(f"Started Job {self._name}. Ctrl-C saves and stops it.")

    def _follow(self) -> int:
        shown: set[str] = set()
        while True:
            try:
                job = self._get_job()
                pod = self._get_pod()
            except OSError as error:
                self._note(f"kubectl failed, and is tried again: {error}")
                time.sleep(_POLL_SECONDS)
                continue
            if job is None:
                self._note(f"Job {self._name} was deleted.")
                return EXIT_FAILED
            if pod is None:
                self._note("" if _outcome(job) else self._why_no_pod(job))
            elif self._is_stranded(pod):
                self._force_delete(pod["metadata"]["name"])
            elif pod["status"]["phase"] == "Pending":
                self._note(explain(pod["status"]))
            elif pod["metadata"]["name"] not in shown or pod["status"]["phase"] == "Running":
                name = pod["metadata"]["name"]
                tail = "--tail=0" if name in shown else "--tail=-1"
                shown.add(name)
                self._show_log(name, tail)
            if _outcome(job) == "Complete":
                return EXIT_COMPLETED
            if _outcome(job) == "Failed":
                end = _termination(pod)
                if end.get("exitCode") == manifests.EXIT_STOPPED_BY_COMMAND:
                    return EXIT_STOPPED
                self._note(f"The controller exited {end.get('exitCode')}. {end.get('message', '')}".strip())
                return EXIT_BAD_INPUT if end.get("exitCode") == EXIT_BAD_INPUT else EXIT_FAILED
            time.sleep(_POLL_SECONDS)

    def _show_log(self, name: str, tail: str) -> None:
        """Show a pod's log until it ends or the pod is stranded. On a dead node the log may never end."""
        words = [*self._kubectl, "logs", "--follow", tail, name]
        with subprocess.Popen(words, stdin=subprocess.DEVNULL) as logs, contextlib.ExitStack() as stack:
            stack.callback(logs.kill)
            while logs.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    logs.wait(_WATCH_SECONDS)
                    return
                with contextlib.suppress(OSError):
                    pod = self._get_pod()
                    if pod is None or pod["metadata"]["name"] != name or self._is_stranded(pod):
                        return

    def _is_stranded(self, pod: KubernetesObject) -> bool:
        """Return whether a deleted pod is still there well after its grace period, as on a dead node.

        Only the pod's kubelet can mark it as failed, and the Job makes no other pod until then.
        """
        metadata = pod["metadata"]
        if "deletionTimestamp" not in metadata or pod["status"]["phase"] not in ("Pending", "Running"):
            return False
        waited = time.monotonic() - self._deleted_at.setdefault(metadata["name"], time.monotonic())
        return waited > metadata.get("deletionGracePeriodSeconds", 0) + _STRANDED_SECONDS

    def _force_delete(self, name: str) -> None:
        """Remove a stranded pod, so that the Job starts another controller.

        If the old controller is only cut off, its lock on the run folder keeps the new controller out.
        """
        self._note(
            f"The node of pod {name} does not answer. Removing the pod, so that the Job makes another."
        )
        try:
            self._run("patch", "pod", name, "--type=merge", '--patch={"metadata": {"finalizers": null}}')
            self._run("delete", "pod", name, "--force", "--grace-period=0", "--ignore-not-found")
        except OSError as error:
            self._note(f"kubectl failed, and is tried again: {error}")

    def _interrupt(self) -> None:
        """Have the controller's pod deleted, and no other made. Kueue would resume a suspended Job."""
        if (job := self._get_job()) and _is_queued(job):
            self._run("delete", "job", self._name, "--wait=false")
        else:
            self._run("patch", "job", self._name, '--patch={"spec": {"suspend": true}}')

    def _stop(self) -> int:
        """Have the controller save and stop. That deletes its pod, so a watch catches the exit status."""
        with contextlib.suppress(OSError, KeyboardInterrupt):
            if (pod := self._get_pod()) is None or pod["status"]["phase"] != "Running":
                return EXIT_STOPPED  # No controller runs, so there is nothing unsaved.
            self._note("Saving, then stopping.")
            fields = '{.status.phase} {.status.containerStatuses[0].state.terminated.exitCode}{"\\n"}'
            words = ["get", "pod", pod["metadata"]["name"], "--watch", f"--output=jsonpath={fields}"]
            words.append(f"--request-timeout={self._job.monarch.kubernetes.grace_seconds + 30}s")
            with subprocess.Popen([*self._kubectl, *words], stdout=subprocess.PIPE, text=True) as watch:
                try:
                    for number, line in enumerate(watch.stdout or ()):
                        if number == 0:
                            self._interrupt()
                        if codes := line.split()[1:]:
                            code = int(codes[0])
                            code = EXIT_STOPPED if code == manifests.EXIT_STOPPED_BY_COMMAND else code
                            return code if code in (EXIT_COMPLETED, EXIT_STOPPED) else EXIT_FAILED
                finally:
                    watch.kill()
        return EXIT_FAILED

    def _clear(self) -> None:
        """Delete the run's objects. The pods go first, so that no pod is ever without its NetworkPolicy."""
        for kinds in _KINDS:
            seconds = self._job.monarch.kubernetes.grace_seconds + 30
            self._run("delete", kinds, f"--selector={manifests.selector(self._job)}", f"--timeout={seconds}s")

    def _get_job(self) -> KubernetesObject | None:
        return json.loads(
            self._run("get", "job", self._name, "--ignore-not-found", "--output=json") or "null"
        )

    def _get_pod(self) -> KubernetesObject | None:
        """Return the newest controller's pod."""
        selector = manifests.selector(self._job, "controller")
        pods = json.loads(self._run("get", "pod", f"--selector={selector}", "--output=json"))["items"]
        return max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)

    def _why_no_pod(self, job: KubernetesObject) -> str:
        """Say why the Job has no pod. A quota or an admission rule shows only in the Job's events."""
        if _is_queued(job) and job["spec"].get("suspend"):
            return f"The Job waits in Kueue's queue {job['metadata']['labels'][manifests.QUEUE_LABEL]}."
        selector = f"--field-selector=involvedObject.uid={job['metadata']['uid']},reason=FailedCreate"
        with contextlib.suppress(OSError):
            events = json.loads(self._run("get", "event", selector, "--output=json"))["items"]
            return events[0]["message"] if events else ""
        return ""

    def _run(self, *words: str, text: str = "") -> str:
        result = subprocess.run([*self._kubectl, *words], input=text, capture_output=True, text=True)
        if result.returncode:
            raise OSError(result.stderr.strip().rpartition("\n")[2].rstrip("."))
        return result.stdout

    def _note(self, note: str) -> None:
        if note and note != self._last_note:
            print(f"note: {note}", file=sys.stderr, flush=True)
            self._last_note = note


def _is_queued(job: KubernetesObject) -> bool:
    return manifests.QUEUE_LABEL in job["metadata"].get("labels", {})


def _outcome(job: KubernetesObject) -> str | None:
    holding = (c["type"] for c in job["status"].get("conditions", []) if c["status"] == "True")
    return next((kind for kind in holding if kind in ("Complete", "Failed")), None)


def _termination(pod: KubernetesObject | None) -> KubernetesObject:
    containers = pod["status"].get("containerStatuses", []) if pod else []
    return containers[0]["state"].get("terminated", {}) if containers else {}
