"""Feeds that share each step by rows, with the real ledger, in one process that plays every replica."""

import contextlib
import random

import pytest
import torch
from msgspec.structs import replace

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.ledger import Commit, Member
from torchtitan_monarch.ft.protocol.messages import Update
from torchtitan_monarch.ft.protocol.pacing import WorkReport
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Schedule
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Span
from torchtitan_monarch.ft.replica.feed import Feed
from torchtitan_monarch.ft.replica.readers import LoaderCache
from torchtitan_monarch.ft.state.cursor import Position
from torchtitan_monarch.ft.state.ledger import DataPosition, Ledger

ROWS = 4
NUM_SAMPLES = 102 * ROWS
EMPTY = Update(tokens=(), norms=(), lr_sums=(), usual_norms=())


class OneRank:
    all, gather = bool, staticmethod(lambda value: [value])


class RowCutter:
    num_parts = ROWS

    def cut(self, batch, piece):
        return [({}, batch[1][piece.first_part : piece.end_part])]

    def size_of(self, batch):
        return len(batch[1]) / ROWS


class Stream:
    def __init__(self, job, shard, num_shards):
        self._job, self._read = job, 0
        self._batches = torch.arange(NUM_SAMPLES).view(-1, ROWS)[shard::num_shards]

    def __iter__(self):
        for labels in self._batches[self._read :]:
            self._read += 1
            yield self._job.on_read(labels)

    def state_dict(self):
        return {"read": self._read}

    def load_state_dict(self, state):
        self._read = state["read"]


class Indexed:
    def __init__(self, job, shard, num_shards):
        self._job, self.next_sample = job, 0

    def seek_sample(self, sample):
        self.next_sample = sample

    def __iter__(self):
        while True:
            self.next_sample += ROWS
            yield self._job.on_read(torch.arange(self.next_sample - ROWS, self.next_sample))

    def state_dict(self):
        return {"kind": "indexed"}

    def load_state_dict(self, state):
        pass


class Job:
    def __init__(self, loader, size, passes=1, bad=None):
        data_spec = DataSpec(num_shards=size, passes=passes, global_passes=size * passes)
        if loader is Indexed:
            indexed = {"is_indexed": True, "batch_size": ROWS, "samples_per_epoch": NUM_SAMPLES, "epochs": 1}
            data_spec = replace(data_spec, num_shards=1, **indexed)
        rules = Rules(
            job="", num_replicas=size, min_replicas=1, total_steps=ENDLESS, schedule=Schedule(1, 1, 0),
            is_per_step=True,
        )  # fmt: skip
        self.rules = data_plan.with_data(rules, data_spec, True)
        self._loader, self._bad = loader, bad
        self.num_builds = self.num_reads = 0
        self.history = []
        first = Commit(id="0", members=tuple(Member(slot, 0) for slot in range(size)))
        self.ledger = Ledger(data_plan.open_epoch(first, self.rules))
        self.feeds = {slot: self._new_feed(slot) for slot in range(size)}

    def on_read(self, labels):
        self.num_reads += 1
        if self._bad in labels.tolist():
            raise ValueError("a bad line")
        return {}, labels

    def _new_feed(self, slot):
        def build(*place):
            self.num_builds += 1
            return self._loader(self, *place)

        data_spec = self.rules.data_spec
        loaders = LoaderCache(build, data_spec, 0)
        sample = ({}, torch.arange(ROWS))
        feed = Feed(
            loaders, data_spec, OneRank(), sample, is_endless=data_spec.is_indexed, cutter=RowCutter()
        )
        feed.return_to(self.ledger, slot, Position())
        return feed

    def compute(self, skips=()):
        """Have all feeds take the step. Return its commit's parent, its samples, and the feeds' readings."""
        parent = data_plan.share_among(self.ledger.commit, self.feeds, self.rules)
        fed = []
        for feed in self.feeds.values():
            feed.plan_step(replace(self.ledger, commit=parent), skips)
            for _ in range(feed.read_step()):
                fed += next(feed)[1].tolist()
        return parent, sorted(fed), {slot: feed.report() for slot, feed in self.feeds.items()}

    def read_ahead(self):
        for feed in self.feeds.values():
            feed.read_ahead()

    def lose(self, slot):
        del self.feeds[slot]
        for survivor, feed in self.feeds.items():
            feed.return_to(self.ledger, survivor, Position())

    def step(self, joiners=(), skips=(), *, reads_ahead=False):
        parent, fed, readings = self.compute(skips)
        if reads_ahead:
            self.read_ahead()
        self.history.append(fed)
        updates = {
            slot: replace(EMPTY, data=each.data, missing=each.missing, work_report=WorkReport(ROWS))
            for slot, each in readings.items()
        }
        sync = self.rules.sync_after(parent)
        slots = sorted({*self.feeds, *joiners})
        commit = replace(
            parent, id=str(sync.step), step=sync.step, members=tuple(Member(n, 0) for n in slots)
        )
        positions = {slot: DataPosition(b"", each.bookmarks).encode() for slot, each in readings.items()}
        self.ledger = self.ledger.after(
            data_plan.advance(commit, sync, updates, self.rules, ()), {}, positions
        )
        for slot, reading in readings.items():
            self.feeds[slot].commit(reading, self.ledger)
        self.feeds = {slot: self.feeds.get(slot) or self._new_feed(slot) for slot in slots}

    @property
    def is_complete(self):
        return self.ledger.commit.step >= self.ledger.commit.end_step(ENDLESS)


@pytest.mark.parametrize("loader", [Stream, Indexed])
@pytest.mark.parametrize("seed", range(12))
def test_each_step_is_fed_the_samples_of_a_job_with_no_faults(loader, seed):
    r = random.Random(seed)
    size, passes = r.randint(1, 6), r.randint(1, 2)
    skips = (Span(0, 3 * ROWS, 4 * ROWS) if loader is Indexed else Span(3 % size, 3 // size, 3 // size + 1),)
    job = Job(loader, size, passes)
    while not job.is_complete:
        while len(job.feeds) > 1 and r.random() < 0.5:
            job.compute(skips)
            if r.random() < 0.5:
                job.read_ahead()
            job.lose(r.choice(sorted(job.feeds)))
        job.step(r.sample(range(8), r.randrange(3)), skips, reads_ahead=r.random() < 0.7)
    per_step = size * passes * ROWS
    steps = [range(first, min(first + per_step, NUM_SAMPLES)) for first in range(0, NUM_SAMPLES, per_step)]
    assert job.history == [[sample for sample in step if sample // ROWS != 3] for step in steps]


def test_a_loss_costs_each_survivor_one_loader_and_a_return_costs_them_none():
    job = Job(Stream, 3)
    job.step(reads_ahead=True)
    job.compute()
    job.read_ahead()
    job.lose(1)
    for _ in range(5):
        job.step(reads_ahead=True)
    assert job.num_builds == 3 + 2
    job.step(joiners=[1], reads_ahead=True)
    assert job.num_builds == 3 + 2 + 1
    for _ in range(5):
        job.step(reads_ahead=True)
    assert job.num_builds == 3 + 2 + 1
    assert [job.ledger.bookmark_before(shard, ENDLESS)[0] for shard in range(3)] == [12] * 3


def test_ranks_wait_for_each_other_only_after_opening_a_stream_and_as_part_of_the_seek(monkeypatch):
    job = Job(Stream, 2)
    job.step()
    job.lose(1)
    feed = job.feeds[0]
    calls = []

    @contextlib.contextmanager
    def seeking(is_in_step):
        calls.append("seek")
        yield
        calls.append("found")

    def plan_step():
        calls.clear()
        parent = data_plan.share_among(job.ledger.commit, job.feeds, job.rules)
        feed.plan_step(replace(job.ledger, commit=parent), ())
        return calls

    feed.seeking = seeking
    monkeypatch.setattr(OneRank, "gather", staticmethod(lambda value: calls.append("gather") or [value]))
    assert plan_step() == ["seek", "found", "seek", "gather", "found"]
    job.step()
    assert plan_step() == []


def test_a_step_that_reads_more_than_its_share_is_refused_and_not_fed_empty_batches():
    job = Job(Stream, 2)
    job.compute()
    with pytest.raises(ConfigError, match="reads more microbatches"):
        next(job.feeds[0])


def test_batches_that_a_step_leaves_unread_come_once_in_a_later_step(monkeypatch):
    job = Job(Stream, 2)
    job.lose(1)
    feed = job.feeds[0]
    read_step = feed.read_step
    with monkeypatch.context() as patch:
        patch.setattr(feed, "read_step", lambda: read_step() - 1)
        job.step()
    assert feed.has_unfed_share
    while not job.is_complete:
        job.step()
    assert sorted(sample for step in job.history for sample in step) == list(range(NUM_SAMPLES))


def test_one_replica_keeps_every_shard_open():
    job = Job(Stream, 6)
    for slot in range(1, 6):
        job.lose(slot)
    for _ in range(5):
        job.step()
    assert job.num_builds == 6 + 5


@pytest.mark.parametrize("loader", [Stream, Indexed])
def test_a_step_that_was_read_ahead_reads_nothing_and_an_error_waits_for_its_step(loader):
    job = Job(loader, 2, bad=6 * ROWS)
    job.step(reads_ahead=True)
    num_reads = job.num_reads
    for feed in job.feeds.values():
        feed.plan_step(job.ledger, ())
        assert feed.read_step() == 1
    assert job.num_reads == num_reads

    job = Job(loader, 2, bad=6 * ROWS)
    for _ in range(3):
        job.step(reads_ahead=True)
    with pytest.raises(ValueError, match="a bad line"):
        job.step()
    assert job.feeds[0].at_stake == ((Span(0, 24, 28) if loader is Indexed else Span(0, 3, 4)),)
