"""Exact mode's constant batch, by itself: each step's data, who computes it, and when the batch shrinks."""

import itertools
import random
from collections import Counter
from fractions import Fraction

import pytest
from msgspec.structs import replace

from torchtitan_monarch.ft.protocol import data_plan, spans
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.ledger import Commit, Member
from torchtitan_monarch.ft.protocol.messages import Update
from torchtitan_monarch.ft.protocol.pacing import WorkReport
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Schedule
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Span
from torchtitan_monarch.store import events

EMPTY = Update(tokens=(), norms=(), lr_sums=(), usual_norms=())


class Run:
    """A job in which a pass takes a second, unless a slot has a factor in `slowdowns`."""

    def __init__(self, size, *, num_parts=1, is_constant=None, ends=(), **data_spec):
        rules = Rules(
            job="", num_replicas=size, min_replicas=1, total_steps=ENDLESS, schedule=Schedule(1, 1, 0),
            is_per_step=True,
        )  # fmt: skip
        data_spec = DataSpec(**{"num_shards": size, "global_passes": size, **data_spec})
        self.rules = data_plan.with_data(rules, data_spec, is_constant)
        self.size, self.num_parts, self.ends = size, num_parts, ends
        self.slowdowns, self.other_seconds, self.seconds = {}, 0.0, 0.0
        self.head = Commit()
        self.resume(range(size))
        self.history, self.news = [], []

    def resume(self, slots):
        self.head = data_plan.open_epoch(replace(self.head, members=members_of(slots)), self.rules)

    @property
    def is_complete(self):
        return self.head.step >= self.head.end_step(ENDLESS)

    def step(self, workers, joiners=()):
        """Take a step. Return the passes' worth that each worker has computed."""
        parent = data_plan.share_among(self.head, workers, self.rules)
        pass_size = self.rules.data_spec.pass_size
        trained, work, missing = Counter(), {}, {}
        for slot, ranges in parent.assignment.by_slot.items():
            work[slot], missing[slot] = Fraction(0), ()
            for (shard, start, end), first, last, num_parts in ranges.pieces:
                length = self.ends[shard] if self.ends else ENDLESS
                missing[slot] += (Span(shard, length, ENDLESS),) if end >= length else ()
                work[slot] += Fraction(last - first, num_parts) * -((start - end) // pass_size)
                for place in range(start, min(end, length)):
                    trained[shard, place] += Fraction(last - first, num_parts)
        assert set(trained.values()) <= {1}
        seconds = {slot: float(work[slot]) * self.slowdowns.get(slot, 1) for slot in work}
        step_seconds = max(seconds.values()) + self.other_seconds
        updates = {
            slot: replace(
                EMPTY,
                data=spans.without(ranges.spans, missing[slot]),
                missing=missing[slot],
                job_size=self.size,
                work_report=WorkReport(self.num_parts, float(work[slot]), seconds[slot], step_seconds),
            )
            for slot, ranges in parent.assignment.by_slot.items()
        }
        reported = [(each.shard, n) for u in updates.values() for each in u.data for n in range(*each[1:])]
        assert sorted(reported) == sorted(trained)
        sync = self.rules.sync_after(parent)
        commit = replace(parent, step=sync.step, members=members_of({*workers, *joiners}))
        self.head = data_plan.advance(commit, sync, updates, self.rules, (Span(0, 0, ENDLESS),))
        self.history.append(sorted(trained))
        self.seconds += step_seconds
        self.news += data_plan.news_of_batch(parent, self.head, self.rules.data_spec)
        return work

    def train_for(self, seconds, workers):
        until = self.seconds + seconds
        while self.seconds < until:
            work = self.step(workers)
        return work


def members_of(slots):
    return tuple(Member(slot, 0) for slot in sorted(slots))


def test_a_whole_job_reads_as_plain_data_parallelism_does_and_cuts_nothing():
    stream = Run(3, passes=2, global_passes=6, num_parts=8)
    indexed = Run(3, passes=2, global_passes=6, num_parts=8, num_shards=1, is_indexed=True, batch_size=4)
    for step in range(250):
        for slot in range(3):
            [own] = stream.head.assignment.by_slot[slot].pieces
            assert own.is_whole and own.span == (slot, 2 * step, 2 * step + 2)
            [own] = indexed.head.assignment.by_slot[slot].pieces
            assert own.is_whole and own.span == (0, 24 * step + 8 * slot, 24 * step + 8 * slot + 8)
        stream.step(range(3))
        indexed.step(range(3))


@pytest.mark.parametrize("seed", range(60))
def test_each_step_has_the_same_data_in_even_shares_whoever_comes_and_goes(seed):
    r = random.Random(seed)
    size = r.randint(1, 6)
    options = {"global_passes": r.choice([size, 2 * size, r.randint(1, 9)]), "turn_steps": 3}
    if r.random() < 0.7:
        options["num_parts"] = r.choice([2, 8, 48])
    else:
        options["batches_per_pass"] = r.choice([1, 4])
    if r.random() < 0.5:
        options |= {
            "num_shards": 1,
            "is_indexed": True,
            "batch_size": 4,
            "samples_per_epoch": 301,
            "epochs": 1.5,
        }
        everything = [(0, sample) for sample in range(452)]
    else:
        options["ends"] = [r.randint(0, 40) for _ in range(size)]
        everything = [(shard, n) for shard, end in enumerate(options["ends"]) for n in range(end)]
    calm, run = Run(size, is_constant=True, **options), Run(size, is_constant=True, **options)
    while not calm.is_complete:
        calm.step(range(size))
    while not run.is_complete:
        if r.random() < 0.1:
            run.resume(r.sample(range(12), r.randint(1, 12)))
        members = [member.slot for member in run.head.members]
        part = Fraction(1, run.head.assignment.pacing.num_parts)
        work = run.step(r.sample(members, r.randint(1, len(members))), r.sample(range(12), r.randrange(5)))
        assert max(work.values()) - min(work.values()) <= part
    assert run.history == calm.history
    assert sorted(place for step in run.history for place in step) == everything


def test_with_one_of_eight_away_no_survivor_has_more_than_ten_rows_and_the_batch_stays():
    run = Run(8, num_parts=8)
    run.step(range(8))
    work = run.train_for(1000, range(1, 8))
    assert sorted(8 * passes for passes in work.values()) == [9] * 6 + [10]
    assert not run.news


def test_a_replicas_whole_step_can_be_kept_together():
    run = Run(3, num_shards=1, is_indexed=True, passes=4, global_passes=12, keeps_steps_whole=True)
    assert run.step([0, 2]) == {0: 8, 2: 4}


def test_a_batch_that_does_not_divide_among_the_shards_reads_them_evenly_and_seldom_moves():
    run = Run(3, num_shards=4)
    for _ in range(800):
        run.step(range(3))
    assert Counter(shard for step in run.history for shard, _ in step) == dict.fromkeys(range(4), 600)
    shards = [{shard for shard, _ in step} for step in run.history]
    assert sum(before != after for before, after in itertools.pairwise(shards)) == 7


@pytest.mark.parametrize("num_parts", [1, 8])
def test_the_batch_shrinks_after_five_slow_minutes_and_is_whole_once_the_replica_is_back(num_parts):
    run = Run(4, num_parts=num_parts)
    run.train_for(10, range(4))
    run.train_for(295, [0, 1, 3])
    assert {len(step) for step in run.history} == {4} and not run.news
    assert set(run.train_for(1000, [0, 1, 3]).values()) == {1}
    [shrunk] = run.news
    assert shrunk.percent == 75 and {len(step) for step in run.history[shrunk.step :]} == {3}

    run.step([0, 1, 3], joiners=[2])
    assert run.news[1:] == [events.BatchRestoredEvent(step=run.head.step)]
    assert run.step(range(4)) == dict.fromkeys(range(4), 1)
    done = spans.joined(sorted(Span(shard, n, n + 1) for step in run.history for shard, n in step))
    assert [span[:2] for span in done] == [(shard, 0) for shard in range(4)]


@pytest.mark.parametrize("why", ["lifted", "scaled down", "scaled up", "the reduce is the cost", "paused"])
def test_the_batch_does_not_shrink(why):
    run = Run(4, is_constant=True if why == "lifted" else None)
    run.train_for(10, range(4))
    run.size = {"scaled down": 2, "scaled up": 8}.get(why, 4)
    if why == "paused":
        run.slowdowns = {0: 1000}
        run.step([0, 1])
        run.slowdowns = {}
    run.other_seconds = 4.0 if why == "the reduce is the cost" else 0.0
    run.train_for(200 if why == "paused" else 1000, range(4) if why == "scaled up" else [0, 1])
    assert {len(step) for step in run.history} == {4} and not run.news


def test_a_slow_replicas_rows_are_shared_until_it_recovers():
    run = Run(8, num_parts=8)
    run.slowdowns = {5: 2}
    assert set(run.train_for(50, range(8)).values()) == {1}
    work = run.train_for(400, range(8))
    assert work[5] == Fraction(4, 8) and max(work.values()) == Fraction(9, 8)
    assert [event.detail.split(" of")[0] for event in run.news] == ["Replica 5 runs at 50%"]
    run.slowdowns = {}
    assert set(run.train_for(40, range(8)).values()) == {1}
    assert {len(step) for step in run.history} == {8}


def test_a_replica_so_slow_that_it_has_no_rows_shrinks_the_batch_and_gets_a_second_chance():
    run = Run(2)
    run.slowdowns = {1: 5}
    assert run.train_for(500, [0, 1]) == {0: 1, 1: 0}
    run.slowdowns = {}
    assert run.train_for(300, [0, 1]) == {0: 1, 1: 1}
    assert [events.name_of(type(each)) for each in run.news] == ["note", "batch_shrunk", "batch_restored"]


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_host_leaves_the_shares_even(seed):
    r = random.Random(seed)
    run = Run(2, num_parts=8)
    for _ in range(60):
        victim = r.randrange(2)
        for number in range(25):
            run.slowdowns = {slot: r.lognormvariate(0, 0.4) for slot in range(2)}
            run.slowdowns[victim] *= 4 if number < 8 else 1
            assert run.step([0, 1]) == {0: 1, 1: 1}
