"""The data: where each shard really ends, how a replica reads its hand, and rule 4."""

from itertools import pairwise

from simulator.rules import require

from torchtitan_monarch.ft.protocol import spans
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Span


def end_of(w, shard):
    """Shards of a stream differ in length."""
    return w.settings.batches + 3 * shard if w.settings.batches else ENDLESS


def whole(w):
    return tuple(Span(shard, 0, end_of(w, shard)) for shard in range(w.rules.data_spec.num_shards))


def read_step(w, work, ranges, skips):
    """Returns the work with one more step in it, and what that step trains on."""
    taken = []
    while len(taken) < ranges.passes and (unread := spans.without(ranges.spans, work.data + work.missing)):
        batch = Span(unread[0].shard, unread[0].start, unread[0].start + 1)
        is_there, is_last = (end_of(w, batch.shard) > batch.start, end_of(w, batch.shard) == batch.end)
        if (is_last or not is_there) and not w.settings.indexed:
            work = work._replace(missing=(*work.missing, Span(batch.shard, batch.start + is_there, ENDLESS)))
        if not is_there:
            require(not w.settings.indexed, 4, f"{batch} was dealt, and lies past the end")
            continue
        work = work._replace(data=spans.joined((*work.data, batch)))
        if skips and spans.overlap((batch,), skips):
            work = work._replace(num_skipped=work.num_skipped + 1)
        else:
            taken.append(batch)
    return work, tuple(taken)


def on_committed(w, parent, new, works):
    """`done` is the world's own record of what the weights have seen. The ledger must agree with it."""
    amount = spans.size(parent.done) + sum(spans.size(work.data) for work in works)
    require(
        _are_apart(new.done) and spans.size(new.done) == amount, 4, f"data was trained on twice: {new.done}"
    )
    require(new.commit.num_skipped == new.num_skipped, 4, "skipped batches were miscounted")
    require(new.commit.total_tokens + new.num_skipped == amount, 4, "tokens were miscounted")
    everything = spans.joined(sorted(new.done + new.commit.assignment.undone))
    require(_are_apart(everything), 4, f"data is done or dealt, and dealt again: {new.commit.assignment}")
    require(
        not spans.without(whole(w), everything), 4, f"data is neither done nor to do: {new.commit.assignment}"
    )


def on_completed(w, copy):
    commit, settings = copy.commit, w.settings
    if settings.tokens and commit.total_tokens >= settings.tokens:
        return
    left = spans.without(whole(w), copy.done)
    require(commit.step == settings.steps or not left, 4, f"the job completed with {left} to do")


def _are_apart(ordered):
    return all(a.shard != b.shard or a.end <= b.start for a, b in pairwise(ordered))
