"""The schema of each record that a run stores as JSON.

A struct that is both the program's state and the file format cannot be refactored safely: after a field is
renamed, the old key is ignored and the new field takes its default, so a resume goes on from the wrong place.
The structs here are therefore only the format. No field has a default, so a missing or renamed key is an
error that names the key. The code that runs a job has structs of its own, and converts.

A field's name is its key on disk, unless `field(name=...)` gives the key. A `NamedTuple` is stored as an
array. To add a key, add a required field here, and have `upgrade.py` supply it for older records.

`identity.json` has its schema in `run_folder.py`, which cannot import msgspec. A rank's record is decoded in
`cursors.py`, because its upgrade needs torch.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct, field

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.store import upgrade

T = TypeVar("T")

CHECKPOINT_FORMAT = 3
MANIFEST = "manifest.json"

Form = Literal["dcp", "blocks"]
"""A checkpoint is in torch's DCP layout, or is raw blocks that were rescued without the trainer's help."""


class SchemaError(ConfigError):
    """A stored record is valid JSON, but lacks a key of its schema or has a value of the wrong type."""

    def __init__(self, source: str, problem: str) -> None:
        super().__init__(source, problem)  # A replica's ranks send errors to each other, which pickles these.
        self.source = source
        self.problem = problem

    def __str__(self) -> str:
        return (
            f"{self.source} is not as this version stores it ({self.problem}). Restore it from a backup, or "
            "use the version of torchtitan-monarch that wrote it."
        )


def decode(
    data: bytes | str,
    schema: type[T],
    source: str | os.PathLike[str],
    upgraded: Callable[[upgrade.Fields], upgrade.Fields] | None = None,
    *,
    strict: bool = True,
) -> T:
    """Parse a record, bring it up to date with `upgraded`, and check it against its schema.

    Raises `msgspec.DecodeError` if it is not JSON, and else `SchemaError`, whose message names `source`.
    Without `strict`, a value may have another type that converts exactly, such as 1000.0 for an integer.
    """
    fields = msgspec.json.decode(data)
    try:
        if upgraded is not None and isinstance(fields, dict):
            fields = upgraded(fields)
    except msgspec.ValidationError as error:
        raise SchemaError(str(source), str(error)) from None
    return convert(fields, schema, source, strict=strict)


def convert(fields: object, schema: type[T], source: str | os.PathLike[str], *, strict: bool = True) -> T:
    """Check JSON that is parsed already against its schema, as `decode` does."""
    try:
        return msgspec.convert(fields, schema, str_keys=True, strict=strict)
    except msgspec.ValidationError as error:
        raise SchemaError(str(source), str(error)) from None


# A checkpoint's manifest.json


class JobLayout(Struct, frozen=True, kw_only=True):
    """The shape of the job that wrote a checkpoint. A field is None if the checkpoint did not record it."""

    num_ranks: int
    num_replicas: int
    semi_sync_method: str
    sync_steps: int
    num_fragments: int
    data_ranks: tuple[int, ...] | None
    """For each rank, which of its replica's data shards it reads."""

    model: str | None
    """A hash of the weights' names and shapes."""

    sharding: str | None
    """A hash of which rank holds what."""

    is_indexed: bool
    batch_tokens: int | None
    """The tokens in one batch of a replica."""

    def shards_like(self, other: "JobLayout") -> bool:
        """Return whether each rank of the other job holds the same part of the state."""
        return self.num_ranks == other.num_ranks and self.sharding in (None, other.sharding)


class Manifest(Struct, frozen=True, kw_only=True):
    """The file that marks a checkpoint as ours, and says what the checkpoint holds."""

    format: int
    """The format of the checkpoint's other files, which an upgrade leaves as they are."""

    step: int
    epoch: int
    form: Form
    job: str
    run: str
    """The id of the run that wrote the checkpoint. It is empty if that run had no id."""

    load_step: int
    """The writer's `checkpoint.load_step`, or -1."""

    digest: str | None
    digest_version: int
    writer: int
    """The slot of the replica that wrote the checkpoint."""

    layout: JobLayout
    lr: float | None
    files: dict[str, str]
    """The checksum of each other file."""

    settings: dict[str, str]
    """The writer's config, by dotted keys."""

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1)


class _AnyManifest(Struct):
    """The keys by which a manifest of any format is told from another program's file."""

    format: int
    files: object


def decode_manifest(checkpoint: Path, data: bytes) -> Manifest | None:
    """Return None if the data is torn, or is another program's file.

    Raises `SchemaError` if a key is wrong, and `ConfigError` if this version cannot read the format.
    """
    try:
        format = msgspec.json.decode(data, type=_AnyManifest).format
        if format > CHECKPOINT_FORMAT:
            raise ConfigError(
                f"{checkpoint} has format {format}, and this version reads up to {CHECKPOINT_FORMAT}; "
                "upgrade torchtitan-monarch."
            )
        return decode(data, Manifest, checkpoint / MANIFEST, upgrade.manifest)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


# Each rank's record: all that a checkpoint holds for the rank besides tensors


def rank_key(rank: int, name: str) -> str:
    """Return the DCP key for a value that differs between ranks. DCP keeps one rank's copy of each key."""
    return f"outer.rank{rank}.{name}"


class StoredRange(NamedTuple):
    """A stretch of one shard of the data, in samples if the loader is indexed, and else in batches."""

    shard: int
    start: int
    end: int


StoredRanges = tuple[StoredRange, ...]


class StoredCommitIndex(NamedTuple):
    """A commit's place in the job's history."""

    epoch: int
    number: int


class StoredMember(NamedTuple):
    """One replica that helped to make a commit."""

    slot: int
    attempt: int
    turn: int


class StoredAssignedRanges(NamedTuple):
    """The data that one member trains on next."""

    shard: int
    passes: int
    ranges: StoredRanges


class StoredDataAssignment(Struct, frozen=True, kw_only=True):
    """All the data that has not been trained on."""

    free: tuple[StoredRanges, ...]
    """For each shard, what is assigned to nobody."""

    assigned: dict[int, StoredAssignedRanges] = field(name="hands")
    """For each slot, the data that the slot trains on next."""

    samples_per_epoch: int


class StoredDataProgress(NamedTuple):
    """The step by which the committed data had been read, and the tokens in a batch or a sample of it."""

    step: int
    tokens_per_unit: float


class StoredReferenceNorm(NamedTuple):
    """The norm of an accepted update, and the sum of the learning rates of the steps behind it."""

    norm: float
    lr_sum: float


class StoredOuterStep(NamedTuple):
    """The outer optimizer's settings for a commit."""

    lr: float
    momentum: float
    nesterov: bool


class StoredOuterMemory(NamedTuple):
    """Whether the run keeps the adaptive rule with a short memory, and the commit's `OuterSGD.lookahead`."""

    is_short: bool
    lookahead: float | None


class StoredCommit(Struct, frozen=True, kw_only=True):
    """What every member knew of the commit that was saved. `Commit` explains each field."""

    index: StoredCommitIndex = field(name="mark")
    id: str
    step: int
    members: tuple[StoredMember, ...]
    member_steps: tuple[int, ...]
    digest: str | None
    data_end_step: int | None
    bound_step: int | None
    is_winding_up: bool
    stops: bool
    data: StoredDataAssignment = field(name="deal")
    read_by: StoredDataProgress = field(name="pace")
    total_tokens: int
    num_skipped: int
    reference_norms: dict[int, StoredReferenceNorm] = field(name="yardsticks")
    outer: StoredOuterStep
    keeps_fixed_outer_rule: bool = field(name=upgrade.FIXED_OUTER_RULE_KEY)
    """The run goes on with a fixed outer rule, even if its config allows the adaptive rule."""

    outer_memory: StoredOuterMemory
    lighthouse: str | None


class StoredAdditions(Struct, frozen=True, kw_only=True):
    """The weights that have joined the synced state, or the optimizer's state, since the run began."""

    synced: tuple[str, ...]
    optimized: tuple[str, ...]


class StoredLedger(Struct, frozen=True, kw_only=True):
    """What one rank held of the commit. Each cursor and bookmark is an encoded `cursors.StoredCursor`."""

    commit: StoredCommit
    digests: dict[str, str]
    """The digest of each part of the shared state, by the part's name."""

    cursors: dict[int, bytes]
    """For each slot, how much the slot has been fed."""

    bookmarks: dict[int, dict[int, bytes]]
    """For each shard, the states that a loader had in it, by their places in the shard."""

    additions: StoredAdditions


class StoredProgress(Struct, frozen=True, kw_only=True):
    """How far the writer had trained beyond the commit. The lists have an entry for each fragment."""

    cursor: bytes
    synced_tokens: list[int]
    unsynced_lr_sums: list[float] = field(name="unsynced_efforts")
    num_steps: int
    data: StoredRanges


class StoredSwitch(NamedTuple):
    """The last change of a weight's `requires_grad`."""

    step: int
    requires_grad: bool


class StoredGroupChange(Struct, frozen=True, kw_only=True):
    """Weights that were put into one parameter group of an optimizer in mid-run."""

    optimizer: int
    index: int | None
    names: tuple[str, ...]
    options: dict[str, object]


class StoredTrainingChanges(Struct, frozen=True, kw_only=True):
    """The weights that were frozen, unfrozen or given to an optimizer since the run began."""

    switches: dict[str, StoredSwitch]
    groups: tuple[StoredGroupChange, ...]


class StoredRecord(Struct, frozen=True, kw_only=True):
    """One rank's record. It is the DCP key `outer.rankN.record`, or the file `rank-N.json` of raw blocks."""

    ledger: StoredLedger
    progress: StoredProgress | None
    changes: StoredTrainingChanges | None

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


# The files of the form "blocks"


def blocks_file(rank: int) -> str:
    """Return the name of a rank's tensors: a line that describes their layout, and then their bytes."""
    return f"rank-{rank}.blocks"


def record_file(rank: int) -> str:
    return f"rank-{rank}.json"


def block_index_file(rank: int) -> str:
    """Return the name of the file that has a `StoredShard` for each weight, by the weight's name."""
    return f"rank-{rank}.index.json"


class StoredExtent(Struct, frozen=True, kw_only=True):
    """Consecutive bytes of a rank's blocks."""

    offset: int
    num_bytes: int
    dtype: str


class StoredShard(Struct, frozen=True, kw_only=True):
    """Where one rank's shard of a global weight lies in the rank's blocks."""

    size: tuple[int, ...]
    """The shape of the whole weight."""

    dtype: str
    starts: tuple[int, ...]
    lengths: tuple[int, ...]
    extents: list[StoredExtent] = field(name="runs")


# checkpoint/.lineage/


class RollbackOrder(Struct, frozen=True, kw_only=True):
    """An operator's order to the next start from disk. It has been carried out once a fork names it."""

    id: str
    step: int
    skipped: StoredRanges
    """Data that the run leaves out whenever it starts from that step."""

    after_epoch: int
    """The last epoch claimed before the order. That epoch ignores the order: it may have begun to load."""


class Fork(Struct, frozen=True, kw_only=True):
    """Where an epoch began. A fork is written before anything is moved, and only the latest fork counts."""

    epoch: int
    step: int
    load_step: int | None
    """The last `checkpoint.load_step` that was obeyed."""

    rollback: RollbackOrder | None
    """The last order that was carried out."""

    abandoned: frozenset[str]
    """The ids of the checkpoints that this epoch does not descend from."""

    adopted: frozenset[str]
    """The ids of the checkpoints that this epoch does descend from, although another run wrote them."""


# Exports, and the descriptions of models for them


class StoredNaming(Struct, frozen=True, kw_only=True):
    """`model-config/epoch-E/naming.json`. `descriptions.Naming` explains each field."""

    scheme: Literal["transformers", "torchtitan"]
    prefix: str
    is_interleaved: bool
    refusal: str


class ExportReceipt(Struct, frozen=True, kw_only=True):
    """`.export.json`, which marks a folder as the output of the `export` command."""

    origin: str
    """Identifies the checkpoint and the description that were exported."""

    step: int
    files: dict[str, str]
    """The checksum of each other file."""


class FinalExportReceipt(Struct, frozen=True, kw_only=True):
    """`checkpoint/export/step-N/.exported.json`, which says what a job's final export is of."""

    step: int
    digest: str | None
    form: str | None


# Copies of a run's inputs


class StoredOrigin(Struct, frozen=True, kw_only=True):
    """`pretrained/*/origin.json`, which says where the run's copy of a model's small files came from."""

    name: str
    """The value of `base.hf_model`."""

    revision: str | None
    """The commit on the Hub, or None if the model came from a folder."""


class StoredDocumentCounts(Struct, frozen=True, kw_only=True):
    """What became of a file's documents when they were tokenized. `DocumentCounts` explains each field."""

    num_documents: int
    num_too_long: int
    num_unanswered: int
    skipped: list[tuple[int, str]]


class StoredPreparedSummary(Struct, frozen=True, kw_only=True):
    """The record that follows the tokens in `prepared/*.prepared`."""

    num_tokens: int
    digest: str
    counts: StoredDocumentCounts = field(name="tally")


# control/


class StoredSize(Struct, frozen=True, kw_only=True):
    """`size.json`: the size that `scale` last asked for, and the config's `num_replicas` at that time."""

    configured: int
    asked: int


class StoredCheckpointSettings(Struct, frozen=True, kw_only=True):
    """`checkpointing.json`, for commands that have no config. `CheckpointSettings` explains each field."""

    run_dir: str
    folder: str
    is_enabled: bool
    is_load_only: bool
    interval: int
    saves_first_commit: bool
    num_kept: int
    load_step: int | None
    excluded: tuple[str, ...]
    fallback_folder: str | None
    initial_path: str | None
    is_initial_model_only: bool
    export_form: str | None
    settings: dict[str, str]
    fixed_keys: tuple[str, ...]


# local_hosts.json


class StoredOwner(Struct, frozen=True, kw_only=True):
    """The run that owns the processes in `local_hosts.json`. People copy that file with the run folder."""

    machine: str
    """A pid means something only on one boot of one machine, in one namespace."""

    run: str | None
    folder: tuple[int, int]
    """The run folder's device and inode, which a move keeps and a copy does not."""


class StoredProcess(Struct, frozen=True, kw_only=True):
    """A pid, with the start time that tells the process from a later process with that pid."""

    pid: int
    started: float


class StoredLocalHosts(Struct, frozen=True, kw_only=True):
    """`local_hosts.json`, from which a later command finds the processes that a killed controller left."""

    owner: StoredOwner
    controller: StoredProcess
    sockets: str
    """The controller's private folder."""


# Under torchrun: replicas/replica-SLOT.ATTEMPT.json


class StoredPeer(Struct, frozen=True, kw_only=True, tag="Peer"):
    """The file of one attempt at a slot, from which a later roster finds out whether the attempt lives."""

    name: str
    slot: int
    beacon: str
    """The address of a port that is open for as long as the process lives."""

    run: str
    """The id of the process's run. A copy of the run folder has another id, and so ignores the process."""
