"""These are the tables that this plugin adds to a TorchTitan config.

The string under each field is its row in docs/configuration.md.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from torchtitan_monarch.config.alerts import AlertsConfig
from torchtitan_monarch.config.clusters import HostsConfig, KubernetesConfig, SkyPilotConfig, SlurmConfig
from torchtitan_monarch.config.sync_methods import (
    AS_IN_EXACT_MODE,
    EXACT_MODE,
    OUTER_KEYS,
    ROUND_KEYS,
    SyncMethodName,
)
from torchtitan_monarch.errors import ConfigError

FaultKind = Literal[
    "kill", "segfault", "exception", "oom", "comm_abort", "hang",
    "freeze", "slow", "nan", "bit_flip", "host_loss", "lighthouse",
    "pause", "partition", "storage_stall", "full_disk", "controller_loss",
    "spare_loss", "corrupt_copy",
]  # fmt: skip
FaultPhase = Literal[
    "startup", "compute", "quorum", "configure", "reduce", "confirm", "commit", "heal", "donate", "save",
    "copy", "restore",
]  # fmt: skip
DeltaDtype = Literal["float32", "bfloat16", "int8"]

KINDS_NEEDING_A_MODEL = ("comm_abort", "nan", "bit_flip", "corrupt_copy")

# Deltas are summed as 8-bit integers, so each replica gets a share of 127 levels.
MAX_INT8_REPLICAS = 32


def require_at_least(table: str, config: object, **bounds: float) -> None:
    """Refuse any of the named fields that is set and below its bound, or not a number."""
    for key, bound in bounds.items():
        value = getattr(config, key)
        if value is not None and not bound <= value < float("inf"):
            raise ConfigError(f"{table}.{key} is {value}; set it to {bound} or more.")


def require_positive(table: str, config: object, *keys: str) -> None:
    """Refuse any of the named fields that is set and is not a finite number above 0."""
    for key in keys:
        if (value := getattr(config, key)) is not None and not 0 < value < float("inf"):
            raise ConfigError(f"{table}.{key} is {value}; set it to a finite number above 0.")


@dataclass(kw_only=True, slots=True)
class MonarchConfig:
    """`[monarch]` says where the replicas run, and how the controller supervises them."""

    enable: bool = False
    """Make this process the controller, which launches and supervises the replicas.
    It implies `fault_tolerance.enable`."""

    scheduler: Literal["local", "slurm", "kubernetes", "skypilot", "hosts"] = "local"
    """Where the replicas run. See [clusters.md](clusters.md)."""

    hosts_per_replica: int = 1
    """Hosts that one replica spans."""

    procs_per_host: int = 1
    """Ranks of one replica on each of its hosts, one per GPU."""

    num_standbys: int = 0
    """Spare replicas, built and compiled ahead, that take the slot of a failed one."""

    num_spare_hosts: int = 0
    """Idle hosts that take a lost or drained host's place in any replica, and hold a lone replica's
    memory copies."""

    max_restarts: int = 5
    """Restarts of one slot in a row, with no healthy stretch between them, before it is given up."""

    restart_backoff_seconds: float = 1.0
    """Wait before the second restart in a row. It doubles each time, up to a minute."""

    max_host_failures: int = 3
    """Failures on one host within an hour that retire the host."""

    startup_timeout_seconds: float = 1800.0
    """Time that a replica may take to import, build and compile."""

    prometheus_bind: str | None = None
    """Serve metrics for Prometheus at this `HOST:PORT`, such as `127.0.0.1:9464`. Unset, nothing listens."""

    alerts: AlertsConfig = field(default_factory=AlertsConfig)
    """Whom to tell when the job fails, stalls, cannot save or stays below its size."""

    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    """For the `slurm` scheduler."""

    kubernetes: KubernetesConfig = field(default_factory=KubernetesConfig)
    """For the `kubernetes` scheduler."""

    skypilot: SkyPilotConfig = field(default_factory=SkyPilotConfig)
    """For the `skypilot` scheduler."""

    hosts: HostsConfig = field(default_factory=HostsConfig)
    """For the `hosts` scheduler."""

    def __post_init__(self) -> None:
        require_at_least(
            "monarch", self, hosts_per_replica=1, procs_per_host=1, num_standbys=0, max_restarts=0,
            num_spare_hosts=0, restart_backoff_seconds=0, max_host_failures=1, startup_timeout_seconds=1,
        )  # fmt: skip
        num_spare_nodes = self.skypilot.num_spare_nodes if self.scheduler == "skypilot" else 0
        if num_spare_nodes and self.num_spare_hosts not in (0, num_spare_nodes):
            raise ConfigError(
                f"monarch.num_spare_hosts is {self.num_spare_hosts} and monarch.skypilot.num_spare_nodes is "
                f"{num_spare_nodes}, but they are the same setting; remove one."
            )


class Rounds(NamedTuple):
    """The settings of a round as a job uses them. The defaults are for keys that are unset."""

    sync_steps: int = 20
    num_fragments: int = 1
    delta_dtype: DeltaDtype = "bfloat16"
    enable_uneven_rounds: bool = True


@dataclass(kw_only=True, slots=True)
class FaultToleranceConfig:
    """`[fault_tolerance]` says how the replicas sync, heal and share the data."""

    enable: bool = False
    """Train as one of several replicas that survive each other's failures."""

    num_replicas: int = 2
    """The most replicas that the job runs with. `scale` changes it while the job runs. A new run cuts
    a stream into as many shards."""

    min_replica_size: int = 1
    """Replicas needed for a commit. With fewer, the job waits."""

    replica_id: int = 0
    """This replica's slot under torchrun. The controller assigns slots itself."""

    semi_sync_method: SyncMethodName | None = None
    """`none` is exact mode, which averages the replicas' gradients at every step. `diloco` steps an outer
    optimizer on their average change, and `local_sgd` averages their weights. Unset, it is exact mode,
    or DiLoCo if a key of a round is set, and a stored run [keeps its own](#the-sync-method)."""

    sync_steps: int | None = None
    """Steps in a round; 20 if unset. Each fragment is synced once a round. Under the adaptive rule the
    first rounds are shorter. With `none`, steps between digests."""

    num_fragments: int | None = None
    """Parts of the model, balanced by bytes, that sync at evenly spaced steps of a round; 1 if unset."""

    sync_delay_steps: int | None = None
    """Steps that run while a sync is in flight; 0 waits for it. Unset, it is a tenth of the
    steps between two syncs, rounded down. More hides a slower network, and costs some loss."""

    enable_uneven_rounds: bool | None = None
    """Let a slow replica [cut its round short](sync-methods.md#uneven-rounds), and the others train
    on while a commit is late; true if unset. Turned off, all wait for the slowest."""

    enable_sharded_overlap: bool = True
    """In exact mode with NCCL or RCCL, a replica of several GPUs reduces its gradients during the backward
    pass, as a replica of one does. With false it reduces them after the pass."""

    delta_dtype: DeltaDtype | None = None
    """What the deltas travel as; `bfloat16` if unset. The rounding error is fed back into the next round.
    Among more than 16 replicas, `bfloat16` deltas are summed in float32, which doubles the traffic."""

    outer_lr: float | None = None
    """Learning rate of DiLoCo's outer SGD. With all three outer keys unset, the rule is
    [adaptive](sync-methods.md#dilocos-outer-rule). Setting any of them fixes the rule and the
    rounds. This is 0.7 if only another is set."""

    outer_momentum: float | None = None
    """Momentum of the outer SGD; 0.9 if only another outer key is set. 0 saves its buffer."""

    outer_nesterov: bool | None = None
    """Use Nesterov momentum in the outer SGD; true if only another outer key is set."""

    enable_host_offload: bool | None = None
    """Keep anchors, outer momentum and deltas [in host memory](sync-methods.md#memory). Unset, a large model
    does, with up to 4 bytes a parameter on the GPU to hide the copies. True saves those, and is slower."""

    enable_memory_copies: bool | None = None
    """Keep [copies of the committed state](memory-copies.md) in host memory, to go on from when no replica
    holds it. Unset, they are on wherever a host has the memory. With true, a job that has too little does not
    start."""

    outlier_factor: float = 10.0
    """An update is left out when its norm is this many times both the other replicas' and the last
    round's. Gradients (`none`) get 100 times this margin. 0 leaves out only non-finite updates."""

    process_group: Literal["auto", "gloo", "nccl", "rccl"] = "auto"
    """Library for the all-reduce between replicas. `auto` is NCCL or RCCL on GPUs, else Gloo."""

    collective_timeout_seconds: float = 120.0
    """Time after which connecting a group, or one all-reduce, is aborted and the sync retried."""

    transport: Literal["auto", "tcp", "rdma"] = "auto"
    """How state moves from a donor to a joiner. `auto` is RDMA when both have it, else TCP."""

    interface: str | None = None
    """Network interface for traffic between replicas, such as `eth1`. Unset, local jobs use
    loopback and others the interface that reaches the Lighthouse."""

    num_streams: int = 8
    """Parallel connections of a state transfer. Each stages 32 MiB on both ends."""

    hang_timeout_seconds: float | None = None
    """Time without progress after which a replica is killed. Unset, it is learned from the run."""

    outage_timeout_seconds: float = 900.0
    """Time that the job waits for its controller, its network or its storage before it saves what it
    can and ends."""

    max_tokens: int | None = None
    """End once this many tokens are committed, in place of `training.steps`. The learning rate follows
    the tokens. See [data-ownership.md](data-ownership.md#ending-by-tokens-or-epochs)."""

    max_epochs: float | None = None
    """The same, for passes over the data of an indexed dataloader."""

    enable_constant_global_batch: bool | None = None
    """[Share the global batch](data-ownership.md#the-same-samples-whoever-is-present) among the replicas
    that are present. Unset, it is on in exact mode, until steps have been over a quarter slower for five
    minutes. True lifts that bound. With false, the global batch follows the number of replicas."""

    shard_turn_steps: int = 100
    """Steps' worth of data by which a shard of a stream may fall behind before a replica moves to it.
    A move may build a dataloader."""

    max_skipped_batches: int = 0
    """Steps' worth of data that the job may skip over the whole run, each after it has crashed a replica
    twice or, in exact mode, has twice given bad gradients. With none left the job saves and exits with
    status 1, naming the batch."""

    fallback_checkpoint_folder: str | None = None
    """Where a checkpoint goes when the checkpoint folder is unusable. A resume looks in both."""

    sync_note: str = field(default="", init=False, repr=False, compare=False)
    """What the job says of its method as it starts. The launcher sets this, and no config can."""

    @property
    def round_keys_set(self) -> list[str]:
        return [key for key in ROUND_KEYS if getattr(self, key) is not None]

    @property
    def method(self) -> str:
        """The sync method that these settings name or imply."""
        if self.semi_sync_method is not None:
            return self.semi_sync_method
        return "diloco" if self.round_keys_set else EXACT_MODE

    @property
    def is_exact(self) -> bool:
        return self.method == EXACT_MODE

    @property
    def rounds(self) -> Rounds:
        """The settings of a round, with a default for each that is unset."""
        return Rounds(**{key: getattr(self, key) for key in self.round_keys_set if key in Rounds._fields})

    def with_defaults(self) -> "FaultToleranceConfig":
        """Return the same settings, with the method and those of `rounds` that it uses spelled out."""
        if self.is_exact:
            return replace(self, semi_sync_method=self.method, sync_steps=self.rounds.sync_steps)
        return replace(self, semi_sync_method=self.method, **self.rounds._asdict())

    @property
    def keeps_global_batch(self) -> bool:
        if self.enable_constant_global_batch is None:
            return self.is_exact
        return self.enable_constant_global_batch

    @property
    def is_bounded_by_data(self) -> bool:
        return self.max_tokens is not None or self.max_epochs is not None

    @property
    def sets_outer_key(self) -> bool:
        return (self.outer_lr, self.outer_momentum, self.outer_nesterov) != (None, None, None)

    def __post_init__(self) -> None:
        require_at_least(
            "fault_tolerance", self, num_replicas=1, min_replica_size=1, replica_id=0, sync_steps=1,
            num_fragments=1, sync_delay_steps=0, outer_momentum=0, outlier_factor=0, max_skipped_batches=0,
            collective_timeout_seconds=1, num_streams=1, hang_timeout_seconds=1, outage_timeout_seconds=1,
            max_tokens=1, shard_turn_steps=1,
        )  # fmt: skip
        require_positive("fault_tolerance", self, "outer_lr", "max_epochs")
        if self.max_tokens is not None and self.max_epochs is not None:
            raise ConfigError("fault_tolerance.max_tokens and max_epochs are both set; unset one of them.")
        if 0 < self.outlier_factor <= 1:
            raise ConfigError(
                f"fault_tolerance.outlier_factor is {self.outlier_factor}, which leaves out sound updates; "
                "set it above 1, or to 0 to leave out only non-finite ones."
            )
        if self.fallback_checkpoint_folder is not None and not self.fallback_checkpoint_folder.strip():
            raise ConfigError("fault_tolerance.fallback_checkpoint_folder is empty; name one, or unset it.")
        if "://" in (self.fallback_checkpoint_folder or ""):
            raise ConfigError("fault_tolerance.fallback_checkpoint_folder is remote; mount it.")
        self._refuse_keys_of_other_methods()
        rounds = self.rounds
        interval = rounds.sync_steps // rounds.num_fragments
        for key, limit, reason in (
            ("min_replica_size", self.num_replicas, "num_replicas"),
            ("num_fragments", rounds.sync_steps, "sync_steps"),
            ("sync_delay_steps", interval - 1, "one less than sync_steps / num_fragments"),
            ("outer_momentum", 0.999, "beyond that the outer step diverges"),
        ):
            value = getattr(self, key)
            if value is not None and value > limit:
                raise ConfigError(f"fault_tolerance.{key} is {value}; set it to {limit} ({reason}) or less.")
        if self.delta_dtype == "int8" and self.num_replicas > MAX_INT8_REPLICAS:
            raise ConfigError(
                f'fault_tolerance.delta_dtype "int8" is too coarse for more than {MAX_INT8_REPLICAS} '
                'replicas; use "bfloat16".'
            )

    def _refuse_keys_of_other_methods(self) -> None:
        if self.is_exact:
            keys = [key for key in self.round_keys_set if key != "sync_steps"]
            keys = [key for key in keys if getattr(self, key) != AS_IN_EXACT_MODE.get(key)]
            lack = 'Exact mode (semi_sync_method = "none") has no rounds'
        elif self.method == "local_sgd":
            keys = [key for key in self.round_keys_set if key in OUTER_KEYS]
            lack = "Local SGD has no outer optimizer"
        else:
            return
        if keys:
            names = " and ".join(f"fault_tolerance.{key}" for key in keys)
            raise ConfigError(
                f"{lack}, so it cannot honour {names}; unset {'it' if len(keys) == 1 else 'them'}, or set "
                'semi_sync_method = "diloco".'
            )


@dataclass(kw_only=True, slots=True)
class Fault:
    """Each `[[chaos.faults]]` table is one fault, at a named step and phase."""

    kind: FaultKind
    """What goes wrong."""

    replica: int = 0
    """The slot that it strikes."""

    step: int = 0
    """It strikes once, the first time that the replica is in `phase` at this step or a later one."""

    phase: FaultPhase = "compute"
    """Where in the protocol it strikes. `confirm` is the barrier that ends a sync, `heal` is a joiner's
    fetch and `donate` the donor's side. `copy` and `restore` are the taking and loading of a memory copy."""

    def __post_init__(self) -> None:
        if self.phase == "startup" and self.kind in KINDS_NEEDING_A_MODEL:
            raise ConfigError(
                f"A {self.kind} fault has nothing to strike during startup; name a later phase."
            )


@dataclass(kw_only=True, slots=True)
class ChaosConfig:
    """`[chaos]` injects faults, at random or as listed."""

    enable: bool = False
    """Inject faults, to rehearse recovery. It needs `monarch.enable`."""

    interval_seconds: float | None = None
    """Strike a random replica this often. Unset, it is 180, or never if `faults` lists any."""

    kinds: list[FaultKind] = field(default_factory=lambda: ["kill"])
    """The kinds that the interval draws from."""

    phases: list[FaultPhase] = field(default_factory=lambda: ["compute"])
    """The phases that the interval draws from."""

    seed: int = 0
    """Seeds the choice of replica, kind and phase."""

    max_faults: int | None = None
    """End the interval after this many faults."""

    slow_seconds: float = 5.0
    """How long a `slow` fault lasts. Steps take about four times as long meanwhile."""

    outage_seconds: float = 15.0
    """How long a `pause`, `partition`, `storage_stall`, `full_disk` or `controller_loss` lasts."""

    faults: list[Fault] = field(default_factory=list)
    """Faults at named steps and phases, as `[[chaos.faults]]` tables."""

    def __post_init__(self) -> None:
        require_at_least("chaos", self, interval_seconds=0.1, max_faults=0, slow_seconds=0, outage_seconds=0)
        for key in ("kinds", "phases"):
            if not getattr(self, key):
                raise ConfigError(f"chaos.{key} is empty; name at least one, or leave it out.")

    def check_targets(self, num_replicas: int, monarch: MonarchConfig) -> None:
        """Refuse a fault whose replica or spare host the job does not have."""
        if not self.enable:
            return
        has_spares = monarch.num_spare_hosts or monarch.skypilot.num_spare_nodes
        if "spare_loss" in (*self.kinds, *(fault.kind for fault in self.faults)) and not has_spares:
            raise ConfigError("A spare_loss fault has nothing to strike; set monarch.num_spare_hosts.")
        for fault in self.faults:
            if not 0 <= fault.replica < num_replicas:
                raise ConfigError(f"chaos.faults names replica {fault.replica}; use 0 to {num_replicas - 1}.")
