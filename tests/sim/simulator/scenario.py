"""A run is a pure function of its scenario: the job's settings, and a list of faults."""

from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import data_plan, pacing
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.hosts.state import HostRules
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Schedule
from torchtitan_monarch.ft.protocol.spans import ENDLESS


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """These are the settings of the simulated job, and of the world that it runs in."""

    replicas: int = 2
    min_replicas: int = 1
    standbys: int = 0
    host: Literal["controller", "torchrun"] = "controller"
    hosts_per_replica: int = 1
    ranks_per_host: int = 1
    spares: int = 0
    """Under the controller, the spare hosts."""

    pool: int = 0
    """The hosts that the controller's scheduler has in all. With 0 there is no limit."""

    queue_seconds: float = 0.3
    """The longest that a request for hosts waits, while there are enough."""

    max_host_failures: int = 3
    racks: int = 0
    copies: bool = False
    """The replicas take memory copies, one in `copy_steps` steps at most."""

    copy_steps: int = 3
    partners: bool = True
    """The stores have room for a partner's copies."""

    steps: int = 1_000_000
    sync_steps: int = 4
    """With 1 the job syncs at every step."""

    fragments: int = 1
    delay: int = 0
    grows: bool = False
    """Early rounds are cut into short ones."""

    step_seconds: float = 0.25
    save_steps: int = 40
    batches: int = 0
    """The length of the first shard. With 0 the data never runs out."""

    shards: int = 0
    """The shards of a stream. With 0 there is one for each replica."""

    indexed: bool = False
    tokens: int = 0
    """The job ends once it has trained on this many batches."""

    keeps_batch: bool | None = None
    """As `enable_constant_global_batch`."""

    shrink_seconds: float = pacing.SHRINK_SECONDS
    passes: int = 1
    """The batches in a replica's step."""

    parts: int = 1
    """The parts into which workers can cut a batch."""

    turn_steps: int = 100
    hang_seconds: float = 20.0
    outage_seconds: float = 900.0
    pulse_seconds: float = 0.5
    max_restarts: int = 5
    max_skipped: int = 0
    quiet_at: float = 60.0
    """Every fault is over by this time."""

    reruns: bool = False
    """A job that stops or fails is started again."""

    seed: int = 0

    @property
    def num_ranks(self):
        return self.hosts_per_replica * self.ranks_per_host

    @property
    def has_fleet(self):
        """The real hosts' machine places the processes."""
        return self.copies and self.host == "controller"

    def host_rules(self):
        return HostRules(
            hosts_per_replica=self.hosts_per_replica,
            procs_per_host=self.ranks_per_host,
            min_replicas=self.min_replicas,
            num_standbys=self.standbys,
            num_spare_hosts=self.spares,
            max_restarts=self.max_restarts,
            max_host_failures=self.max_host_failures,
            outage_seconds=self.outage_seconds,
        )

    def end_of(self, shard):
        """Return where a shard really ends. The shards of a stream differ in length."""
        return self.batches + 3 * shard if self.batches else ENDLESS

    def rules(self):
        rules = Rules(
            job="job",
            num_replicas=self.replicas,
            min_replicas=self.min_replicas,
            total_steps=self.steps,
            schedule=Schedule(self.sync_steps, self.fragments, self.delay),
            may_adapt=self.grows,
            is_per_step=self.sync_steps == 1,
            has_uneven_rounds=self.sync_steps > 1,
            digest_steps=5 if self.sync_steps == 1 else 1,
            save_steps=self.save_steps,
            outage_seconds=self.outage_seconds,
            pulse_seconds=self.pulse_seconds,
            hang_seconds=self.hang_seconds,
            can_restart=self.host == "controller",
            max_restarts=self.max_restarts,
            max_skipped=self.max_skipped,
        )
        data_spec = DataSpec(
            num_shards=1 if self.indexed else self.shards or self.replicas,
            is_indexed=self.indexed,
            samples_per_epoch=self.batches,
            epochs=1 if self.indexed and self.batches else None,
            passes=self.passes,
            global_passes=self.replicas * self.passes,
            turn_steps=self.turn_steps,
            max_tokens=self.tokens or None,
        )
        rules = data_plan.with_data(rules, data_spec, self.keeps_batch)
        if rules.data_spec.shrink_seconds is None:
            return rules
        return replace(rules, data_spec=replace(rules.data_spec, shrink_seconds=self.shrink_seconds))


class Fault(Struct, frozen=True, forbid_unknown_fields=True):
    """A fault is one line of a scenario. docs/simulator.md says what each kind makes of the fields."""

    kind: str
    at: float = 0.0
    slot: int | Literal["any", "all"] = "any"
    phase: str = ""
    """From `at` on, wait until the slot enters this phase, in a sync at `step` or later."""

    step: int = 0
    after: float = 0.0
    seconds: float = 1e9
    peer: int | Literal["all", "roster", "lighthouse", "controller", "world"] = "all"
    way: Literal["both", "out", "in"] = "both"
    number: int = 1


class Scenario(Struct, frozen=True):
    """A scenario decides a whole run. Its text, from `str`, can be parsed again."""

    settings: Settings
    faults: tuple[Fault, ...]

    @classmethod
    def parse(cls, text):
        settings = {}
        faults = []
        for line in text.splitlines():
            words = line.partition("#")[0].split()
            fields = dict(word.split("=") for word in words if "=" in word)
            if words and "=" not in words[0]:
                faults.append(msgspec.convert({"kind": words[0], **fields}, Fault, strict=False))
            else:
                settings |= fields
        return cls(msgspec.convert(settings, Settings, strict=False), tuple(faults))

    def __str__(self):
        lines = [_changed(self.settings), *(f"{fault.kind} {_changed(fault)}" for fault in self.faults)]
        return "\n".join(lines)


def _changed(struct):
    """Return the fields that differ from their defaults, as a scenario's text has them."""
    words = []
    for field in msgspec.structs.fields(struct):
        value = getattr(struct, field.name)
        if not field.required and value != field.default:
            words.append(f"{field.name}={value}")
    return " ".join(words)
