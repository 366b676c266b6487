"""These tables under `[monarch]` describe a cluster. Only the chosen scheduler's is used."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from torchtitan_monarch.errors import ConfigError

SchedulerTable = dict[str, Any]
"""A table that goes to Kubernetes or SkyPilot as it is written, so the scheduler decides its shape."""

DAEMON_PORT = 26700

_ADDRESS = re.compile(r"([A-Za-z0-9][\w.-]*)(?::([0-9]{1,5}))?", re.ASCII)
_LABEL = re.compile(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_TIME_LIMIT = re.compile(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})")
_OWN_SBATCH_OPTIONS = {
    "--job-name": "-J", "--nodes": "-N", "--ntasks": "-n", "--ntasks-per-node": None, "--array": "-a",
    "--output": "-o", "--signal": None, "--requeue": None, "--wait": "-W", "--wrap": None, "--clusters": "-M",
}  # fmt: skip


def split_host(address: str) -> tuple[str, int]:
    """Return the host and the port of `HOST` or `HOST:PORT`."""
    found = _ADDRESS.fullmatch(address)
    if found is None or not 0 < int(found[2] or DAEMON_PORT) < 1 << 16:
        raise ConfigError(f"{address!r} is not an address; write HOST or HOST:PORT, by name or IPv4 address.")
    return found[1], int(found[2] or DAEMON_PORT)


def limit_seconds(time_limit: str) -> int:
    """Read a time as `sbatch --time` does."""
    if (found := _TIME_LIMIT.fullmatch(time_limit)) is None:
        raise ConfigError(f'monarch.slurm.time_limit is {time_limit!r}; write it as "12:00:00" or "2-00".')
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _check_names(table: str, name: str | None, environment: dict[str, str]) -> None:
    if name is not None and not _LABEL.fullmatch(name):
        raise ConfigError(
            f"monarch.{table}.name is {name!r}; use up to 40 lowercase letters, digits and dashes, "
            "starting with a letter."
        )
    for variable in environment:
        if not _VARIABLE.fullmatch(variable):
            raise ConfigError(f"monarch.{table}.environment names {variable!r}; use letters, digits and _.")


@dataclass(kw_only=True, slots=True)
class HostsConfig:
    """`[monarch.hosts]` lists hosts whose daemons the user has started."""

    addresses: list[str] = field(default_factory=list)
    """Where the hosts' daemons listen, each `HOST` or `HOST:PORT`. Those beyond the replicas', the
    standbys' and `monarch.num_spare_hosts` are leased only when the job needs another host."""

    def __post_init__(self) -> None:
        seen = set()
        for address in self.addresses:
            try:
                host = split_host(address)
            except ConfigError as error:
                raise ConfigError(f"monarch.hosts.addresses: {error}") from None
            if host in seen:
                raise ConfigError(f"monarch.hosts.addresses names {address} twice; remove one.")
            seen.add(host)


@dataclass(kw_only=True, slots=True)
class SlurmConfig:
    """`[monarch.slurm]` describes the SLURM job that each replica runs in."""

    partition: str | None = None
    """The partition of each replica's job."""

    account: str | None = None
    """The account to charge."""

    qos: str | None = None
    """The quality of service."""

    time_limit: str | None = None
    """Of each replica's job, such as `12:00:00`. A job that reaches it is replaced."""

    notice_seconds: int = 300
    """A replica is told to leave this long before its time limit. Allow a round and a save. 0 tells none."""

    gpus_per_node: int | None = None
    """Unset, it is `monarch.procs_per_host`. 0 asks for no GPU."""

    gpu_type: str | None = None
    """The type in the cluster's GRES, such as `mi300x`."""

    exclusive: bool = True
    """Take whole nodes, with all their memory."""

    cpus_per_node: int | None = None
    """Cores to ask for. Set it when `exclusive` is off."""

    extra_args: list[str] = field(default_factory=list)
    """More options for `sbatch`, each one word, such as `--constraint=ib`."""

    setup: str = ""
    """Bash that each job runs first, as written, such as `module load rocm`."""

    controller_address: str | None = None
    """This host's IPv4 address as the nodes see it. Unset, it is that of `fault_tolerance.interface`
    if this host has it, or else the one that reaches the nodes."""

    def __post_init__(self) -> None:
        for key, least in (("gpus_per_node", 0), ("cpus_per_node", 1), ("notice_seconds", 0)):
            if (value := getattr(self, key)) is not None and not least <= value < 1 << 16:
                raise ConfigError(f"monarch.slurm.{key} is {value}; set it from {least} to 65535.")
        # SLURM may send the notice up to a minute early.
        if self.time_limit is not None and 0 < limit_seconds(self.time_limit) <= self.notice_seconds + 60:
            raise ConfigError(
                f"monarch.slurm.time_limit ({self.time_limit}) leaves no time to train; make it more "
                f"than a minute longer than notice_seconds ({self.notice_seconds})."
            )
        for word in self.extra_args:
            if not word.startswith("-"):
                raise ConfigError(f"monarch.slurm.extra_args has {word!r}; write each as --option=value.")
            for option, short in _OWN_SBATCH_OPTIONS.items():
                if word.partition("=")[0] == option or word[:2] == short:
                    raise ConfigError(f"monarch.slurm.extra_args has {word}, which the controller decides.")


@dataclass(kw_only=True, slots=True)
class Volume:
    """Each `[[monarch.kubernetes.volumes]]` table is mounted in every pod."""

    mount_path: str
    """Where every pod sees it."""

    source: SchedulerTable
    """Kubernetes' own words for it, such as `{persistentVolumeClaim = {claimName = "runs"}}`."""

    read_only: bool = False
    """Mount it for reading only."""

    def __post_init__(self) -> None:
        if not self.mount_path.startswith("/") or len(self.source) != 1:
            raise ConfigError(
                f"The volume at {self.mount_path!r} needs an absolute mount_path and one source, such as "
                '{persistentVolumeClaim = {claimName = "runs"}}.'
            )


@dataclass(kw_only=True, slots=True)
class KubernetesConfig:
    """`[monarch.kubernetes]` describes the controller's Job and the replicas' pods."""

    image: str = ""
    """An image with this package installed, for the controller and the replicas."""

    namespace: str = "default"
    """It must exist."""

    name: str | None = None
    """Of the Job and everything else that the run makes. Unset, it comes from `dump_folder`."""

    python: str = "python3"
    """The interpreter in the image."""

    working_dir: str | None = None
    """Where relative paths start in the pods. Unset, it is the image's."""

    gpu_resource: Literal["amd.com/gpu", "nvidia.com/gpu"] | None = "amd.com/gpu"
    """Each replica's pod asks for `monarch.procs_per_host` of it. `none` asks for no GPU."""

    resources: dict[str, str | int] = field(default_factory=dict)
    """Other limits of each replica's pod, such as `{memory = "1Ti", "rdma/hca" = 1}`."""

    requests: dict[str, str | int] = field(default_factory=dict)
    """What each replica's pod requests, such as `{cpu = 96, memory = "512Gi"}`. A limit is also a request."""

    controller_resources: dict[str, str | int] = field(default_factory=lambda: {"cpu": 1, "memory": "4Gi"})
    """What the controller's pod requests."""

    shared_memory: str = "16Gi"
    """The size of `/dev/shm` in each replica's pod."""

    capabilities: list[str] = field(default_factory=list)
    """Added to each replica's container. RDMA needs `IPC_LOCK`."""

    volumes: list[Volume] = field(default_factory=list)
    """One that all nodes can write must hold `dump_folder`."""

    environment: dict[str, str] = field(default_factory=dict)
    """Variables for every pod."""

    secrets: list[str] = field(default_factory=list)
    """Secrets whose keys become variables in every pod. To have one as files, add it to `volumes`."""

    labels: dict[str, str] = field(default_factory=dict)
    """On every object that the run makes."""

    queue: str | None = None
    """Kueue's LocalQueue, for the controller's Job and for each replica's pod."""

    host_network: bool = False
    """Put every pod on its node's network, as RoCE needs unless there is a second network. A node
    then holds one replica's pod at most, and the NetworkPolicy protects nothing."""

    tolerations: list[SchedulerTable] = field(default_factory=list)
    """For every pod, in Kubernetes' own words."""

    node_selector: dict[str, str] = field(default_factory=dict)
    """Labels of the nodes that may hold a replica."""

    annotations: dict[str, str] = field(default_factory=dict)
    """On each replica's pod, such as those that attach a second network."""

    image_pull_secrets: list[str] = field(default_factory=list)
    """Secrets for a private registry."""

    grace_seconds: int = 300
    """How long a deleted pod has to commit and save."""

    pod: SchedulerTable = field(default_factory=dict)
    """Laid over each replica's pod, in Kubernetes' own words, such as `{spec = {priorityClassName =
    "high"}}`. Tables merge, and so do items of a list that have a `name`. The container is `main`."""

    controller_pod: SchedulerTable = field(default_factory=dict)
    """The same for the controller's pod."""

    def __post_init__(self) -> None:
        _check_names("kubernetes", self.name, self.environment)
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", self.namespace):
            raise ConfigError(
                f"monarch.kubernetes.namespace is {self.namespace!r}; use lowercase letters, digits, dashes."
            )
        for key in ("pod", "controller_pod"):
            for name, part in getattr(self, key).items():
                if name not in ("metadata", "spec") or not isinstance(part, dict):
                    raise ConfigError(
                        f"monarch.kubernetes.{key} has {name!r}; it takes the tables metadata and spec."
                    )
        if self.grace_seconds < 1:
            raise ConfigError(f"monarch.kubernetes.grace_seconds is {self.grace_seconds}; use 1 or more.")


@dataclass(kw_only=True, slots=True)
class SkyPilotConfig:
    """`[monarch.skypilot]` describes the SkyPilot task that holds the whole job."""

    name: str | None = None
    """Of the task and its cluster. Unset, it comes from `dump_folder`."""

    resources: SchedulerTable = field(default_factory=dict)
    """Each node's, in SkyPilot's own words, such as `{infra = "aws", accelerators = "H100:8"}`."""

    setup: str = ""
    """Bash that installs this package on each node, as written."""

    python: str = "python3"
    """The interpreter that `setup` installs into."""

    file_mounts: SchedulerTable = field(default_factory=dict)
    """The task's, in SkyPilot's own words."""

    volumes: dict[str, str] = field(default_factory=dict)
    """SkyPilot volumes by mount path."""

    environment: dict[str, str] = field(default_factory=dict)
    """Variables for every node."""

    num_spare_nodes: int = 0
    """Another name for `monarch.num_spare_hosts`."""

    def __post_init__(self) -> None:
        _check_names("skypilot", self.name, self.environment)
        if self.num_spare_nodes < 0:
            raise ConfigError(f"monarch.skypilot.num_spare_nodes is {self.num_spare_nodes}; use 0 or more.")
