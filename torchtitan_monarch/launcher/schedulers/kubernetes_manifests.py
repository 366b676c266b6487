"""Builds the Kubernetes objects that a run is made of. All are built-in kinds, so no operator is needed."""

import base64
import copy
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any, TypeGuard

from torchtitan_monarch.config.clusters import DAEMON_PORT
from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_STOPPED, ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.cluster import run_name
from torchtitan_monarch.launcher.schedulers.lease import HOST_MODULE
from torchtitan_monarch.launcher.schedulers.submission import own_command, without_blanks

KubernetesObject = dict[str, Any]
"""An object of Kubernetes' API, or a part of an object, as JSON. Its schema is Kubernetes' own."""

POD_NAME = "TORCHTITAN_MONARCH_POD_NAME"
POD_UID = "TORCHTITAN_MONARCH_POD_UID"
POD_IP = "TORCHTITAN_MONARCH_POD_IP"
EXIT_STOPPED_BY_COMMAND = 76
"""The controller's pod exits so after `stop`. After the usual 75, the Job would start a pod that resumes."""

_FILES = "/etc/torchtitan-monarch"
_IDLE_SECONDS = 300
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def name_of(job: Job) -> str:
    return job.monarch.kubernetes.name or run_name(job.run_dir)


def selector(job: Job, component: str | None = None) -> str:
    """Return the label selector of the run's objects, or of its "host" or "controller" pods."""
    return ",".join(f"{key}={value}" for key, value in _labels(job, component).items())


def check(job: Job) -> None:
    """Raise `ConfigError` unless the settings give an image, and shared storage for the run folder."""
    settings = job.monarch.kubernetes
    if not settings.image:
        raise ConfigError(
            "monarch.kubernetes.image is not set; name an image with this package, such as one built from "
            "deploy/Dockerfile.rocm."
        )
    holders = [volume for volume in settings.volumes if job.run_dir.is_relative_to(volume.mount_path)]
    holder = max(holders, key=lambda volume: len(PurePosixPath(volume.mount_path).parts), default=None)
    if holder is None or holder.read_only or holder.source.keys() & {"emptyDir", "ephemeral"}:
        raise ConfigError(
            f"dump_folder ({job.run_dir}) is not on a volume that all pods share and can write; add one to "
            "monarch.kubernetes.volumes, and make dump_folder an absolute path under its mount_path."
        )


def controller_objects(job: Job) -> list[KubernetesObject]:
    """Return the objects that start a controller, in the order of their creation, with the Job last."""
    name = name_of(job)
    rbac = "rbac.authorization.k8s.io"
    files: dict[str, bytes] = {}

    def carry(path: Path) -> str:
        key = re.sub(r"[^\w.-]", "_", path.name, flags=re.ASCII)
        files[key] = path.read_bytes()
        return f"{_FILES}/{key}"

    command = own_command(job, job.monarch.kubernetes.python, carry)
    texts = {key: data.decode() for key, data in files.items() if data.isascii()}
    others = {key: base64.b64encode(data).decode() for key, data in files.items() if key not in texts}
    own_pods = {"podSelector": {"matchLabels": _labels(job)}}
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["create", "list", "delete"]}
    bodies: list[tuple[str, str, KubernetesObject]] = [
        ("networking.k8s.io/v1", "NetworkPolicy",
         {"spec": {**own_pods, "policyTypes": ["Ingress"], "ingress": [{"from": [own_pods]}]}}),
        ("v1", "ServiceAccount", {}),
        (f"{rbac}/v1", "Role", {"rules": [rule]}),
        (f"{rbac}/v1", "RoleBinding",
         {"roleRef": {"apiGroup": rbac, "kind": "Role", "name": name},
          "subjects": [{"kind": "ServiceAccount", "name": name}]}),
        ("v1", "ConfigMap", without_blanks({"data": texts, "binaryData": others})),
        ("batch/v1", "Job", {"spec": _job_spec(job, command)}),
    ]  # fmt: skip
    return [
        {"apiVersion": api, "kind": kind, "metadata": _metadata(job, name, is_queued=kind == "Job"), **body}
        for api, kind, body in bodies
    ]


def host_pod(
    job: Job, name: str, owner: tuple[str, str], barred: Collection[str] = (), avoided: Collection[str] = ()
) -> KubernetesObject:
    """Return a host's pod. `owner` is the name and uid of the controller's pod, and the rest are nodes."""
    settings = job.monarch.kubernetes
    command = [_literal(settings.python), "-m", HOST_MODULE, "--listen", f"$({POD_IP})"]
    command += ["--idle-seconds", str(_IDLE_SECONDS), "--secret-file", _literal(str(job.secret_file))]
    shared_memory = {"emptyDir": {"medium": "Memory", "sizeLimit": settings.shared_memory}}
    spec = _pod_spec(job, command, {POD_IP: "status.podIP"}, {"/dev/shm": shared_memory})
    spec["containers"][0] |= _host_container_fields(job)
    spec |= {"restartPolicy": "OnFailure", "automountServiceAccountToken": False}
    spec |= without_blanks({"nodeSelector": settings.node_selector})
    metadata = _metadata(job, name, is_queued=True) | without_blanks({"annotations": settings.annotations})
    pod = _merged({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, settings.pod)
    _keep_off(pod["spec"], barred, avoided)
    # `kubectl drain` refuses a pod with no controlling owner, but Kueue may not queue a pod that has one.
    reference = {"apiVersion": "v1", "kind": "Pod", "name": owner[0], "uid": owner[1]}
    reference_list = [{**reference, "controller": QUEUE_LABEL not in pod["metadata"]["labels"]}]
    identity = {"name": name, "labels": _labels(job, "host"), "ownerReferences": reference_list}
    return _merged(pod, {"metadata": identity})


def _host_container_fields(job: Job) -> KubernetesObject:
    settings = job.monarch.kubernetes
    gpus = {settings.gpu_resource: job.monarch.procs_per_host} if settings.gpu_resource else {}
    fields: KubernetesObject = {
        "resources": without_blanks({"limits": {**gpus, **settings.resources}, "requests": settings.requests})
    }
    if settings.host_network:  # This keeps a second pod off a node whose port is taken.
        fields["ports"] = [{"containerPort": DAEMON_PORT, "hostPort": DAEMON_PORT}]
    if settings.capabilities:
        fields["securityContext"] = {"capabilities": {"add": settings.capabilities}}
    return without_blanks(fields)


def explain(status: KubernetesObject) -> str:
    """Say what keeps a pod with this status from running, unless the pod is only starting."""
    unplaced = ("Unschedulable", "SchedulingGated")
    states = [status]
    states += [each for each in status.get("conditions", []) if each.get("reason") in unplaced]
    states += [each["state"].get("waiting", {}) for each in status.get("containerStatuses", [])]
    return "; ".join(f"{state.get('reason')}: {state['message']}" for state in states if state.get("message"))


def rack_of(pod: KubernetesObject) -> str:
    """Return the rack that a running pod's labels or node selector name, or else the pod's node.

    Kubernetes has no standard label for racks, and the controller may not read nodes. Pods on one node
    fail together as those in one rack do.
    """
    labels = pod["metadata"].get("labels", {}) | pod["spec"].get("nodeSelector", {})
    racks = (value for key, value in sorted(labels.items()) if re.search(r"(^|[/.-])rack$", key))
    return next(racks, pod["spec"]["nodeName"])


def user_of(pod: KubernetesObject) -> int | None:
    """Return the user that a pod's daemon runs as, unless that is left to its image."""
    spec = pod["spec"]
    contexts = spec.get("securityContext", {}) | spec["containers"][0].get("securityContext", {})
    return contexts.get("runAsUser")


def _merged(base: KubernetesObject, override: KubernetesObject) -> KubernetesObject:
    """Return a copy of `base` with `override` laid over it."""
    overridden = {key: _merged_value(base.get(key), value) for key, value in override.items()}
    return copy.deepcopy(base) | overridden


def _merged_value(base: object, override: object) -> object:
    """Merge tables by key, and lists of named items by name. Anything else is replaced."""
    if isinstance(base, dict) and isinstance(override, dict):
        return _merged(base, override)
    if override and _has_names(base) and _has_names(override):
        by_name = [{item["name"]: item for item in items} for items in (base, override)]
        return list(_merged(*by_name).values())
    return copy.deepcopy(override)


def _has_names(items: object) -> TypeGuard[list[KubernetesObject]]:
    return isinstance(items, list) and all(isinstance(item, dict) and "name" in item for item in items)


def _job_spec(job: Job, command: list[str]) -> KubernetesObject:
    fields = {POD_NAME: "metadata.name", POD_UID: "metadata.uid", POD_IP: "status.podIP"}
    files = {_FILES: {"configMap": {"name": name_of(job)}}}
    spec = _pod_spec(job, [_literal(word) for word in command], fields, files)
    spec["containers"][0]["resources"] = {"requests": job.monarch.kubernetes.controller_resources}
    # Process 1 would ignore a SIGTERM that came before its handler.
    spec |= {"restartPolicy": "Never", "serviceAccountName": name_of(job), "shareProcessNamespace": True}
    final = [EXIT_FAILED, EXIT_BAD_INPUT, EXIT_STOPPED_BY_COMMAND]
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [EXIT_STOPPED]}},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": final}},
    ]
    settings = job.monarch.kubernetes
    template = _merged({"metadata": {"labels": settings.labels}, "spec": spec}, settings.controller_pod)
    return {
        "podFailurePolicy": {"rules": rules},
        "podReplacementPolicy": "Failed",  # The next controller starts once this one has saved.
        "template": _merged(template, {"metadata": {"labels": _labels(job, "controller")}}),
    }


def _pod_spec(
    job: Job, command: list[str], fields: dict[str, str], own: dict[str, KubernetesObject]
) -> KubernetesObject:
    """Build what both kinds of pod share.

    `fields` are the pod's own, by the variable that is to hold each, and `own` is more volumes by mount path.
    """
    settings = job.monarch.kubernetes
    volumes = {path: (source, False) for path, source in own.items()}
    volumes |= {volume.mount_path: (volume.source, volume.read_only) for volume in settings.volumes}
    variables: list[KubernetesObject] = [
        *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()),
        *({"name": name, "value": _literal(value)} for name, value in settings.environment.items()),
    ]
    container = {
        "name": "main",
        "image": settings.image,
        "command": command,
        "workingDir": settings.working_dir,
        "env": variables,
        "envFrom": [{"secretRef": {"name": name}} for name in settings.secrets],
        "volumeMounts": [
            {"name": f"volume{number}", "mountPath": path, "readOnly": read_only}
            for number, (path, (_, read_only)) in enumerate(volumes.items())
        ],
    }
    spec = {
        "containers": [without_blanks(container)],
        "volumes": [{"name": f"volume{n}", **source} for n, (source, _) in enumerate(volumes.values())],
        "tolerations": settings.tolerations,
        "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
        "terminationGracePeriodSeconds": settings.grace_seconds,
    }
    if settings.host_network:  # The controller too, or its NetworkPolicy would shut the replicas out.
        spec |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    return without_blanks(spec)


def _keep_off(spec: KubernetesObject, barred: Collection[str], avoided: Collection[str]) -> None:
    """Add to the user's own affinity: the pod never gets a `barred` node, and an `avoided` node only last."""

    def none_of(nodes: Collection[str]) -> list[KubernetesObject]:
        return [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]

    if not barred and not avoided:
        return
    rules = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    if barred:
        required = rules.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        for term in required.setdefault("nodeSelectorTerms", [{}]):  # A node needs to match only one.
            term["matchFields"] = [*term.get("matchFields", ()), *none_of(barred)]
    if avoided:
        preference = {"weight": 100, "preference": {"matchFields": none_of(avoided)}}
        rules.setdefault("preferredDuringSchedulingIgnoredDuringExecution", []).append(preference)


def _metadata(job: Job, name: str, *, is_queued: bool) -> KubernetesObject:
    settings = job.monarch.kubernetes
    queue = {QUEUE_LABEL: settings.queue} if is_queued and settings.queue else {}
    return {"name": name, "namespace": settings.namespace, "labels": settings.labels | queue | _labels(job)}


def _labels(job: Job, component: str | None = None) -> dict[str, str]:
    labels = {"name": "torchtitan-monarch", "instance": name_of(job), "component": component}
    return {f"app.kubernetes.io/{key}": value for key, value in labels.items() if value}


def _literal(text: str) -> str:
    """Escape a text, since Kubernetes expands `$(NAME)` in commands and variables, and reads `$$` as `$`."""
    return text.replace("$", "$$")
