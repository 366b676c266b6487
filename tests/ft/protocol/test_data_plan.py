"""The assignment of data, by itself: members come and go, and each trains on the first of its ranges."""

import itertools
import math
import random

import pytest
from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import data_plan, spans
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.ledger import Commit, Member
from torchtitan_monarch.ft.protocol.messages import Update
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Schedule
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Span

ROUND = 20


class Run:
    def __init__(self, size, *, steps=ENDLESS, delay=2, **data_spec):
        data_spec = DataSpec(**{"num_shards": size, "global_passes": size, **data_spec})
        schedule = Schedule(ROUND, 1, delay)
        self.rules = Rules(
            job="",
            num_replicas=size,
            min_replicas=1,
            total_steps=steps,
            schedule=schedule,
            data_spec=data_spec,
        )
        self.head = data_plan.open_epoch(Commit(members=self._members(range(size))), self.rules)
        self.read_to = dict.fromkeys(range(size), 0)
        self.history = []

    def _members(self, slots):
        return tuple(Member(slot, 0) for slot in sorted(slots))

    @property
    def is_complete(self):
        return self.head.step >= self.head.end_step(self.rules.total_steps)

    def commit(self, slots, *, kept=1.0, suspects=()):
        """`kept` is the share of labels that are not ignored."""
        head, data_spec, updates = self.head, self.rules.data_spec, {}
        sync = self.rules.sync_after(head)
        for slot in sorted(set(slots) & set(self.read_to)):
            ranges = head.assignment.by_slot[slot]
            data = spans.first(
                ranges.spans, (sync.start - self.read_to[slot]) * ranges.passes * data_spec.pass_size
            )
            tokens = round(kept * spans.size(data) * data_spec.pass_tokens / data_spec.pass_size)
            updates[slot] = Update(
                tokens=(), norms=(), lr_sums=(), usual_norms=(), data=data, new_tokens=tokens
            )
        total = head.total_tokens + sum(update.new_tokens for update in updates.values())
        commit = replace(head, step=sync.step, members=self._members(slots), total_tokens=total)
        self.head = data_plan.advance(commit, sync, updates, self.rules, suspects)
        self.read_to = {slot: sync.start if slot in updates else sync.step for slot in slots}
        self.history.append({slot: update.data for slot, update in updates.items()})

    def done(self, slot=None):
        return spans.joined(sorted(self.in_order(slot)))

    def in_order(self, slot=None):
        return [
            span for each in self.history for n, data in each.items() if slot in (n, None) for span in data
        ]

    def num_moves(self, slot):
        return sum(a.shard != b.shard for a, b in itertools.pairwise(self.in_order(slot)))


@pytest.mark.parametrize("seed", range(20))
def test_span_arithmetic_is_that_of_sets(seed):
    r = random.Random(seed)

    def some():
        cuts = [sorted(r.sample(range(30), 6)) for _ in range(2)]
        found = [Span(shard, *each[n : n + 2]) for shard, each in enumerate(cuts) for n in (0, 2, 4)]
        return tuple(r.sample(found, 4))

    def items(found):
        return [(shard, n) for shard, start, end in found for n in range(start, end)]

    a, b = some(), some()
    assert items(spans.without(a, b)) == [item for item in items(a) if item not in items(b)]
    assert items(spans.overlap(a, b)) == [item for item in items(a) if item in items(b)]
    assert items(spans.first(a, 7)) == items(a)[:7] and spans.size(a) == len(items(a))
    assert spans.joined(Span(shard, n, n + 1) for shard, n in items(a)) == a


def test_in_a_whole_job_each_slot_reads_its_own_shard_and_a_short_absence_moves_nobody():
    run = Run(3)
    for slots in [[0, 1, 2]] * 30 + [[0, 2]] * 3 + [[0, 1, 2]] * 30:
        run.commit(slots)
    assert [run.done(slot) for slot in range(3)] == [(span,) for span in run.done()]


@pytest.mark.parametrize(("num_shards", "size"), [(4, 1), (2, 4), (2, 3), (8, 7), (5, 2), (3, 64)])
def test_any_number_of_replicas_reads_all_shards_evenly_and_moves_seldom(num_shards, size):
    run = Run(size, num_shards=num_shards)
    for _ in range(200):
        run.commit(range(size))
        fronts = [shard[-1].start for shard in run.head.assignment.free]
        assert max(fronts) - min(fronts) <= 100 + 2 * ROUND * math.ceil(size / num_shards)
    assert spans.size(run.done()) == size * (200 * ROUND - 2)
    assert sum(map(run.num_moves, range(size))) / size <= 200 * ROUND / 100


def test_a_hole_in_indexed_data_is_assigned_first_unless_it_is_a_suspect():
    for suspects in ((), (Span(0, 30, 31),)):
        run = Run(2, num_shards=1, is_indexed=True)
        run.commit([0], suspects=suspects)
        run.commit([0], suspects=suspects)
        assert run.done() == (spans.without([Span(0, 0, 39)], suspects) if suspects else (Span(0, 0, 38),))


@pytest.mark.parametrize("seed", range(30))
def test_indexed_data_is_tiled_whoever_comes_and_goes(seed):
    r = random.Random(seed)
    data_spec = {"batch_size": r.choice([1, 6]), "keeps_global_batch": r.random() < 0.5}
    run = Run(4, num_shards=1, is_indexed=True, samples_per_epoch=1001, epochs=1.5, **data_spec)
    slots = [0, 1, 2, 3]
    while not run.is_complete:
        slots = {r.choice(sorted(slots)), *r.sample(range(6), r.randrange(5))}
        run.commit(slots, suspects=(Span(0, 7, 9),))
    assert run.done() == (Span(0, 0, 1502),)


def test_a_constant_global_batch_is_shared_among_those_present():
    run = Run(4, passes=2, global_passes=8, keeps_global_batch=True)
    for slots, passes in (([0, 1, 3], [3, 3, 2]), ([1], [8]), (range(9), [1] * 9)):
        run.commit(slots)
        assert [ranges.passes for ranges in run.head.assignment.by_slot.values()] == passes


@pytest.mark.parametrize(
    "bound",
    [{"max_tokens": 2 * 64 * 110}, {"num_shards": 1, "samples_per_epoch": 440, "epochs": 2, "batch_size": 4}],
)
def test_a_bounded_job_that_keeps_its_size_is_the_job_of_as_many_steps(bound):
    run = Run(2, pass_tokens=64, **bound)
    assert data_plan.planned_steps(run.rules.data_spec) == 110
    while not run.is_complete:
        assert run.head.end_step(ENDLESS) == 110
        assert data_plan.planned_step(run.head, run.head.step + 3, run.rules.data_spec) == run.head.step + 3
        run.commit([0, 1])
    assert (run.head.step, run.head.total_tokens) == (110, 2 * 64 * 110)


@pytest.mark.parametrize("kept", [1.0, 0.25])
@pytest.mark.parametrize("seed", range(10))
def test_a_job_ends_within_a_step_of_its_tokens_however_its_size_changes(seed, kept):
    r, run, slots = random.Random(seed), Run(2, pass_tokens=64, max_tokens=50_000), {0}
    while not run.is_complete:
        slots = {r.choice(sorted(slots)), *r.sample(range(4), r.randrange(4))}
        run.commit(slots, kept=kept)
        at_commit = data_plan.planned_step(run.head, run.head.data_progress.step, run.rules.data_spec)
        assert at_commit == pytest.approx(run.head.total_tokens / 128)
    assert 50_000 <= run.head.total_tokens <= 50_000 + 3 * 4 * 64
