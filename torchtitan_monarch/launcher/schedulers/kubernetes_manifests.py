"""The objects that a run is made of. All are built in, so no operator is needed."""

import base64
import copy
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from torchtitan_monarch.config.clusters import DAEMON_PORT
from torchtitan_monarch.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_STOPPED, ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.cluster import HOST_MODULE, run_name
from torchtitan_monarch.launcher.schedulers.handover import own_command, without_blanks

KubernetesObject = dict[str, Any]

POD_NAME, POD_UID, POD_IP = (f"TORCHTITAN_MONARCH_POD_{field}" for field in ("NAME", "UID", "IP"))
EXIT_STOPPED_BY_COMMAND = 76
"""Of the controller's pod. After the usual 75, the Job would start another that resumes."""

_FILES = "/etc/torchtitan-monarch"
_IDLE_SECONDS = 300
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def name_of(job: Job) -> str:
    return job.monarch.kubernetes.name or run_name(job.run_dir)


def selector(job: Job, component: str | None = None) -> str:
    return ",".join(f"{key}={value}" for key, value in _labels(job, component).items())


def check(job: Job) -> None:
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
    """In the order of their creation, the Job last."""
    name, rbac = name_of(job), "rbac.authorization.k8s.io"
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
    """`owner` is the name and uid of the controller's pod. `barred` and `avoided` are nodes."""
    settings = job.monarch.kubernetes
    command = [_literal(settings.python), "-m", HOST_MODULE, "--listen", f"$({POD_IP})"]
    command += ["--idle-seconds", str(_IDLE_SECONDS), "--secret-file", _literal(str(job.secret_file))]
    gpus = {settings.gpu_resource: job.monarch.procs_per_host} if settings.gpu_resource else {}
    shared_memory = {"emptyDir": {"medium": "Memory", "sizeLimit": settings.shared_memory}}
    spec = _pod_spec(job, command, {POD_IP: "status.podIP"}, {"/dev/shm": shared_memory})
    spec["containers"][0] |= without_blanks(
        {
            "resources": without_blanks(
                {"limits": {**gpus, **settings.resources}, "requests": settings.requests}
            ),
            # On the host's network, this keeps a second pod off a node whose port is taken.
            "ports": [{"containerPort": DAEMON_PORT, "hostPort": DAEMON_PORT}]
            if settings.host_network
            else None,
            "securityContext": {"capabilities": {"add": settings.capabilities}}
            if settings.capabilities
            else None,
        }
    )
    spec |= {"restartPolicy": "OnFailure", "automountServiceAccountToken": False}
    spec |= without_blanks({"nodeSelector": settings.node_selector})
    metadata = _metadata(job, name, is_queued=True) | without_blanks({"annotations": settings.annotations})
    pod = merged({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, settings.pod)
    _keep_off(pod["spec"], barred, avoided)
    # `kubectl drain` refuses a pod that has no controller, and Kueue may let one that has pass unqueued.
    reference = {"apiVersion": "v1", "kind": "Pod", "name": owner[0], "uid": owner[1]}
    reference_list = [{**reference, "controller": QUEUE_LABEL not in pod["metadata"]["labels"]}]
    identity = {"name": name, "labels": _labels(job, "host"), "ownerReferences": reference_list}
    return merged(pod, {"metadata": identity})


def user_of(pod: KubernetesObject) -> int | None:
    """Return the user that a pod's daemon runs as, unless that is left to its image."""
    spec = pod["spec"]
    contexts = spec.get("securityContext", {}) | spec["containers"][0].get("securityContext", {})
    return contexts.get("runAsUser")


def merged(base: Any, override: Any) -> Any:
    """Tables merge by key, and lists of named items by name. Anything else is replaced. It is a copy."""
    if isinstance(base, dict) and isinstance(override, dict):
        return copy.deepcopy(base) | {key: merged(base.get(key), value) for key, value in override.items()}
    if override and _has_names(base) and _has_names(override):
        by_name = [{item["name"]: item for item in items} for items in (base, override)]
        return list(merged(*by_name).values())
    return copy.deepcopy(override)


def _has_names(items: Any) -> bool:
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
    template = merged({"metadata": {"labels": settings.labels}, "spec": spec}, settings.controller_pod)
    return {
        "podFailurePolicy": {"rules": rules},
        "podReplacementPolicy": "Failed",  # The next controller starts once this one has saved.
        "template": merged(template, {"metadata": {"labels": _labels(job, "controller")}}),
    }


def _pod_spec(
    job: Job, command: list[str], fields: dict[str, str], own: dict[str, KubernetesObject]
) -> KubernetesObject:
    """`fields` are the pod's, by the variable that holds each, and `own` is more volumes by mount path."""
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
    """Adds to the user's own affinity."""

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
    """Kubernetes expands `$(NAME)` in commands and variables, and reads `$$` as `$`."""
    return text.replace("$", "$$")
