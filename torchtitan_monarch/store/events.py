"""The schema of `events.jsonl`: one class for each event that docs/events.md lists.

Users' scripts read this file, and so do later releases. So a tag or a field is never renamed, and its meaning
never changes. To add an event, add a class here and a row to docs/events.md; a test compares the two.

A field that has a default is left out of the line while it holds that default. Writers build these classes,
so mypy checks them. Readers must tolerate lines that fit no class, and use the accessors in `observe.events`.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypedDict

import msgspec
from msgspec import UNSET, Struct, UnsetType

EVENTS_FORMAT = 1
EVENTS_FILE = "events.jsonl"

RawEvent = dict[str, Any]
"""One line of the log as a JSON object, with `time`, `event` and whatever other fields its writer gave it."""

JobEnding = Literal["completed", "stopped", "failed"]

Fallback = Literal["replica", "memory", "checkpoint", "nothing"]
"""What a job goes on from after a fault, from the cheapest to the dearest."""


class RunEvent(Struct, kw_only=True, omit_defaults=True, tag_field="event"):
    """Something happened in a run. A subclass's tag is the event's name in the log."""

    __struct_config__: ClassVar[msgspec.structs.StructConfig]

    time: float | None = None
    """Unix seconds. The first process that handles the event fills it in."""

    replica: int | None = None
    attempt: int | None = None
    """A rank's link fills in these two for each event that the rank emits."""


EventSink = Callable[[RunEvent], None]
"""Takes an event on its way to the log."""


class ProcessFields(TypedDict, total=False):
    """Says where a replica or standby runs. Several events have these fields."""

    pids: list[int]
    hosts: list[str]
    log: str


class MemberFields(TypedDict):
    """Says which replica an event of the roster is about."""

    replica: int
    attempt: int


# The job


class JobStartedEvent(RunEvent, tag="job_started"):
    """A launch begins. Under torchrun there is no controller, and so no `pid` or `host`."""

    format: int
    version: str
    step: int
    num_replicas: int
    platform: str | None
    total_steps: int | None
    sync_steps: int
    save_steps: int
    job: str
    run: str | None
    pid: int | None = None
    host: str | None = None
    stall_seconds: float | None = None
    short_seconds: float | None = None
    sync_settings: dict[str, str | int | float | bool] | None = None
    sync_note: str | None = None


class FaultCostEvent(RunEvent, tag="fault_cost"):
    """The job says what it would go on from after each kind of fault, and what to change if that is dear."""

    killed_rank: Fallback
    lost_host: Fallback
    all_replicas: Fallback
    detail: str


class JobResizedEvent(RunEvent, tag="job_resized"):
    """The `scale` command has changed the number of replicas."""

    num_replicas: int
    previous: int
    detail: str = ""


class BatchShrunkEvent(RunEvent, tag="batch_shrunk"):
    """Steps have long been too slow, so those after this step train on a part of the global batch."""

    step: int
    percent: int


class BatchRestoredEvent(RunEvent, tag="batch_restored"):
    """The steps after this step train on the whole global batch again."""

    step: int


class SaveRequestedEvent(RunEvent, tag="save_requested"):
    """The `save` command was given after the commit of `step`."""

    step: int


class RollbackEvent(RunEvent, tag="rollback"):
    """The run goes back to the checkpoint of `step`."""

    step: int
    skip_data: bool
    id: str


class AlertEvent(RunEvent, tag="alert"):
    """An alert is sent to the user's webhook or command."""

    kind: str
    step: int
    detail: str


class LighthouseStartedEvent(RunEvent, tag="lighthouse_started"):
    """The quorum server is listening."""

    pid: int
    address: str


class LighthouseFailedEvent(RunEvent, tag="lighthouse_failed"):
    """The quorum server has died."""

    detail: str


class WaitingEvent(RunEvent, tag="waiting"):
    """The job cannot commit. The next commit ends the wait."""

    detail: str


class QueuedEvent(RunEvent, tag="queued"):
    """A replica or standby has no hosts yet."""

    detail: str


class WarningEvent(RunEvent, tag="warning"):
    """A person should look at something. The job goes on."""

    detail: str


class NoteEvent(RunEvent, tag="note"):
    """A person should know something, and need not act."""

    detail: str


class ConfigChangedEvent(RunEvent, tag="config_changed"):
    """A setting differs from that of the checkpoint that is resumed."""

    key: str
    old: str
    new: str
    detail: str


class EventsDroppedEvent(RunEvent, tag="events_dropped"):
    """Events did not fit in memory while the run folder could not be written."""

    count: int
    detail: str


class JobRestartedEvent(RunEvent, tag="job_restarted"):
    """All replicas go back: to a joiner's copy or a memory copy of `step`, or without `step` to the disk."""

    detail: str
    step: int | None = None
    is_from_memory: bool = False


class StopRequestedEvent(RunEvent, tag="stop_requested"):
    """The job was asked to stop."""

    detail: str


class JobFinishedEvent(RunEvent, tag="job_finished"):
    """A launch ends."""

    status: JobEnding
    step: int
    detail: str | None = None


# Training


class StepEvent(RunEvent, tag="step"):
    """A replica reports the metrics of a training step."""

    step: int
    loss: float
    tokens: int | None
    lr: float | None
    grad_norm: float | None
    peak_memory_bytes: int | None
    loss_tokens: int | None = None
    tokens_per_second: float | None = None
    scalars: dict[str, float] | None = None


class ValidationEvent(RunEvent, tag="validation"):
    """A replica reports a held-out loss."""

    step: int
    loss: float
    scalars: dict[str, float] | None = None


class ScalarsEvent(RunEvent, tag="scalars"):
    """A replica's recipe has logged scalars apart from any loss."""

    step: int
    scalars: dict[str, float]


class CommitEvent(RunEvent, tag="commit"):
    """A participant reports a sync that has committed."""

    step: int
    epoch: int
    index: int
    id: str
    digest: str | None
    parent: str | None
    fragments: list[int]
    steps: int
    spare_steps: int
    tokens: int
    total_tokens: int
    batches: list[int]
    data: list[list[int]]
    cut_data: list[list[int]]
    end_step: int
    data_digest: str
    regroup_seconds: float
    reduce_seconds: float
    outer_seconds: float
    overlapped: bool
    retries: int
    peak_memory_bytes: int | None
    lr: float | None
    blocked_seconds: float
    quorum_seconds: float
    participants: list[int] | UnsetType = UNSET
    participant_steps: list[int] | UnsetType = UNSET
    """In a large job in exact mode, only the first participant repeats these two lists at every step."""


class SyncRetriedEvent(RunEvent, tag="sync_retried"):
    """A sync has failed, and runs again with a new quorum."""

    step: int
    detail: str


class UpdateRejectedEvent(RunEvent, tag="update_rejected"):
    """A replica's update was left out of a sync."""

    step: int
    detail: str


class StateCorruptEvent(RunEvent, tag="state_corrupt"):
    """A replica's shared state no longer has the digest of the last commit."""

    step: int
    detail: str


class BadBatchEvent(RunEvent, tag="bad_batch"):
    """A place in the data has crashed a replica twice, or has twice given bad gradients."""

    replica: int
    shard: int
    batch: int
    detail: str


class BatchSkippedEvent(RunEvent, tag="batch_skipped"):
    """Nobody trained on a `[from, to]` range of a shard."""

    shard: int
    batches: list[int]


class LineSkippedEvent(RunEvent, tag="line_skipped"):
    """The text loader has left out a bad line."""

    detail: str


class MemoryCopyEvent(RunEvent, tag="memory_copy"):
    """This is the newest memory copy that is whole. Only some copies get an event."""

    step: int


class CheckpointEvent(RunEvent, tag="checkpoint"):
    """A checkpoint is complete. With `is_spill`, the hosts wrote it from a memory copy."""

    step: int
    path: str
    is_rescue: bool
    is_spill: bool = False
    is_from_memory: bool = False
    blocked_seconds: float | None = None


class CheckpointFailedEvent(RunEvent, tag="checkpoint_failed"):
    """A checkpoint could not be written. With `is_skipped`, the one before was still being written."""

    step: int
    detail: str
    traceback: str | UnsetType | None = UNSET
    is_skipped: bool = False


class CheckpointSkippedEvent(RunEvent, tag="checkpoint_skipped"):
    """A checkpoint could not be loaded, so an older one is tried."""

    path: str
    detail: str


class CheckpointSetAsideEvent(RunEvent, tag="checkpoint_set_aside"):
    """A checkpoint was moved, or written, to where no resume looks."""

    path: str
    detail: str


class ExportedEvent(RunEvent, tag="exported"):
    """The final export is complete."""

    step: int
    path: str


# Replicas and hosts


class ReplicaStartedEvent(RunEvent, tag="replica_started"):
    """New processes, or a standby, take a slot."""

    replica: int
    attempt: int
    standby: bool
    pids: list[int] | None = None
    hosts: list[str] | None = None
    log: str | None = None


class ReplicaReadyEvent(RunEvent, tag="replica_ready"):
    """A replica is built and compiled."""

    replica: int
    attempt: int


class RestoredEvent(RunEvent, tag="restored"):
    """A replica has loaded the checkpoint at `path` or a memory copy, or else has started from the seed."""

    step: int
    path: str | None
    digest: str | None
    is_from_peers: bool = False
    is_from_memory: bool = False
    remote_bytes: int = 0
    seconds: float | None = None


class ReplicaRejoinedEvent(RunEvent, tag="replica_rejoined"):
    """A replica has fetched state from a donor."""

    step: int
    donor: int
    transport: str
    bytes: int
    seconds: float
    reason: str


class ReplicaFailedEvent(RunEvent, tag="replica_failed"):
    """A replica's processes have ended, or will end once the others have committed."""

    replica: int
    attempt: int
    cause: str
    detail: str
    pids: list[int] | None = None
    hosts: list[str] | None = None
    log: str | None = None
    step: int | None = None
    batch: int | None = None
    shard: int | None = None


class DonorFailingEvent(RunEvent, tag="donor_failing"):
    """A replica trains on, but has failed several joiners in a row."""

    replica: int
    attempt: int
    detail: str
    hosts: list[str]


class ReplicaExcusedEvent(RunEvent, tag="replica_excused"):
    """The others go on without a replica that lives. It has `name` if the roster has yet to admit it."""

    detail: str
    name: str | None = None


class ReplicaReadmittedEvent(RunEvent, tag="replica_readmitted"):
    """An excused replica may join again."""

    replica: int
    attempt: int


class ReplicaGivenUpEvent(RunEvent, tag="replica_given_up"):
    """A slot has used up its restarts."""

    replica: int
    detail: str


class ReplicaDrainingEvent(RunEvent, tag="replica_draining"):
    """A replica is to be replaced."""

    replica: int
    attempt: int
    reason: Literal["drain", "slow"]
    detail: str


class ReplicaLeftEvent(RunEvent, tag="replica_left"):
    """A replica has gone by plan, after the commit of `step`."""

    replica: int
    attempt: int
    reason: Literal["scale", "drain", "slow"]
    step: int
    pids: list[int] | None = None
    hosts: list[str] | None = None
    log: str | None = None


class StragglerEvent(RunEvent, tag="straggler"):
    """A replica is slower than the others."""

    replica: int
    detail: str


class StandbyReadyEvent(RunEvent, tag="standby_ready"):
    """A spare replica is built and compiled."""

    name: str
    pids: list[int] | None = None
    hosts: list[str] | None = None
    log: str | None = None


class StandbyFailedEvent(RunEvent, tag="standby_failed"):
    """Processes that held no slot have died."""

    name: str
    cause: str
    detail: str
    pids: list[int] | None = None
    hosts: list[str] | None = None
    log: str | None = None
    step: int | None = None
    batch: int | None = None
    shard: int | None = None


class HostsCheckedEvent(RunEvent, tag="hosts_checked"):
    """The first host of a cluster has passed its checks."""

    host: str
    platform: str
    detail: str


class SpareHostsEvent(RunEvent, tag="spare_hosts"):
    """The spare hosts that are ready have changed. `hosts` lists them all."""

    hosts: list[str]
    num_wanted: int


class HostLostEvent(RunEvent, tag="host_lost"):
    """A replica's host or a spare is gone, and its memory copies with it."""

    host: str
    detail: str


class HostReplacedEvent(RunEvent, tag="host_replaced"):
    """A replica keeps its other hosts, and `replacement` takes the place of `host`."""

    host: str
    replacement: str
    was_spare: bool


class HostRetiredEvent(RunEvent, tag="host_retired"):
    """A host gets no replicas for `seconds`."""

    host: str
    detail: str
    seconds: float


class HostReinstatedEvent(RunEvent, tag="host_reinstated"):
    """A host's retirement is over."""

    host: str


class HostDrainedEvent(RunEvent, tag="host_drained"):
    """An operator has drained a host."""

    host: str


class HostReleasedEvent(RunEvent, tag="host_released"):
    """The job has given back a drained host, or a host of a drained replica."""

    host: str


class FaultInjectedEvent(RunEvent, tag="fault_injected"):
    """A fault of the `[chaos]` table strikes."""

    kind: str
    phase: str
    step: int


def name_of(schema: type[RunEvent]) -> str:
    """Return the name that events of this class have in the log."""
    return str(schema.__struct_config__.tag)


SCHEMAS: dict[str, type[RunEvent]] = {name_of(schema): schema for schema in RunEvent.__subclasses__()}
"""Each event's class, by the event's name."""


def to_raw(event: RunEvent) -> RawEvent:
    """Return the JSON object for an event. It begins with `time`, which tells a line from all others."""
    fields = msgspec.to_builtins(event, enc_hook=_to_builtin)
    head = {key: fields[key] for key in ("time", "event", "replica", "attempt") if key in fields}
    return head | fields


def from_raw(raw: RawEvent) -> RunEvent:
    """Undo `to_raw` for an event that another process of this job has sent. No value is checked."""
    fields = dict(raw)
    return SCHEMAS[fields.pop("event")](**fields)


def _to_builtin(value: object) -> object:
    """A recipe may give a NumPy or torch scalar where a number is wanted."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
