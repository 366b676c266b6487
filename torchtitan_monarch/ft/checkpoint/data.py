"""The place in the data that a resume goes on from."""

from msgspec.structs import replace

from torchtitan_monarch.ft.checkpoint.context import Context
from torchtitan_monarch.ft.protocol import assignments, data_plan
from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex, DataProgress
from torchtitan_monarch.ft.protocol.spans import Spans
from torchtitan_monarch.ft.replica.readers import bookmark_of
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.store.schemas import JobLayout


def from_the_start(c: Context, ledger: Ledger) -> Ledger:
    commit = replace(
        ledger.commit, assignment=data_plan.new_assignment(c.context.rules.data_spec), data_end_step=None
    )
    return replace(ledger, commit=commit, cursors={}, bookmarks={})


def skip(c: Context, data: Spans) -> None:
    """Never train on this data. Every rank calls it, once a checkpoint is loaded."""
    ledger = c.state.ledger
    assert ledger is not None
    assignment = ledger.commit.assignment
    known = tuple(span for span in data if span.shard < len(assignment.free))
    assignment = assignments.retire(assignment, dict.fromkeys(assignment.by_slot, ()), known)
    c.state.ledger = replace(ledger, commit=replace(ledger.commit, assignment=assignment))
    c.state.weights_to_anchors()  # The writer's own steps were on data that is now left out.
    c.progress.return_to(c.state.ledger)


def of_framework(c: Context, source: str | None) -> Ledger:
    """A plain checkpoint has a loader's state for each of its ranks. Those become the shards."""
    step, data_spec = c.trainer.step, c.context.rules.data_spec
    # It has no count of tokens, and a bound must not start its learning rate's schedule again.
    tokens = step * data_spec.global_passes * data_spec.pass_tokens if data_spec.max_tokens else 0
    commit = Commit(
        commit_index=CommitIndex(0, 0), step=step, data_progress=DataProgress(step), total_tokens=tokens
    )
    places = c.trainer.saved_places(source) if source and step else []
    if not places:
        return from_the_start(c, Ledger(commit))
    assignment = assignments.starting_at([start for start, _ in places], data_spec.samples_per_epoch)
    bookmarks = {shard: {start: bookmark_of(state, start)} for shard, (start, state) in enumerate(places)}
    cursors = {c.progress.slot: c.trainer.cursor().encode()}
    return Ledger(replace(commit, assignment=assignment), cursors=cursors, bookmarks=bookmarks)


def inexact_resume(ledger: Ledger, old: JobLayout, new: JobLayout) -> str:
    """A stream is counted in batches, so only a place with a bookmark survives a change of their size."""
    undone = ledger.commit.assignment.undone
    has_holes = len({span.shard for span in undone}) < len(undone)
    is_marked = all(ledger.bookmark_before(span.shard, span.start)[0] == span.start for span in undone)
    if new.is_indexed or old.batch_tokens in (None, new.batch_tokens) or (is_marked and not has_holes):
        return ""
    return (
        "The batch has another size than in the checkpoint, in which replicas shared a shard of a stream. "
        "Up to a round of each replica's data may be left out or trained on again."
    )
