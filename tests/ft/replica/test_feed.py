"""A rank's feed with real loaders and the real ledger, in one process that plays every replica in turn."""

import random
from collections import Counter

import pytest
import torch
from msgspec.structs import replace

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.protocol import data_plan
from torchtitan_monarch.ft.protocol.assignments import DataSpec
from torchtitan_monarch.ft.protocol.ledger import Commit, Member
from torchtitan_monarch.ft.protocol.messages import Update
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Schedule
from torchtitan_monarch.ft.protocol.spans import ENDLESS, Span
from torchtitan_monarch.ft.replica.feed import Feed
from torchtitan_monarch.ft.replica.readers import LoaderCache
from torchtitan_monarch.ft.state.cursor import Position
from torchtitan_monarch.ft.state.ledger import DataPosition, Ledger

SAMPLES = range(157)
SAMPLE = ({}, torch.zeros(1, 1, dtype=torch.long))


class OneRank:
    all, gather = bool, staticmethod(lambda value: [value])


class Lagging:
    """As a Hugging Face stream, its state shows a load only once it has been read."""

    def __init__(self, shard, num_shards, bad=None):
        self._own, self._bad = SAMPLES[shard::num_shards], bad
        self._loaded = self._shown = 0

    def __iter__(self):
        for count, sample in enumerate(self._own[self._loaded :], self._loaded + 1):
            self._shown = count
            if sample == self._bad:
                raise ValueError("a bad line")
            yield {}, torch.tensor([[sample]])

    def state_dict(self):
        return {"read": self._shown}

    def load_state_dict(self, state):
        self._loaded = state["read"]


class Stateless(Lagging):
    def state_dict(self):
        return {}


class Shuffled(Lagging):
    """Its order comes from torch's global generator."""

    def __init__(self, shard, num_shards):
        super().__init__(shard, num_shards)
        self._own = [self._own[index] for index in torch.randperm(len(self._own))]


def shuffled_by_torchdata(shard, num_shards):
    from torchdata.stateful_dataloader import StatefulDataLoader  # Only TorchTitan 0.3 brings it.

    rows = [({}, torch.tensor([sample])) for sample in SAMPLES[shard::num_shards]]
    return StatefulDataLoader(rows, batch_size=2, shuffle=True)


class Job:
    def __init__(self, build, size, **data_spec):
        data_spec = DataSpec(num_shards=size, **data_spec)
        self.rules = Rules(
            job="",
            num_replicas=size,
            min_replicas=1,
            total_steps=ENDLESS,
            schedule=Schedule(4, 1, 1),
            data_spec=data_spec,
        )
        self._build, self.num_builds, self.committed = build, 0, []
        members = tuple(Member(slot, 0) for slot in range(size))
        self.ledger = Ledger(data_plan.open_epoch(Commit(members=members), self.rules))
        self.feeds = {slot: self._new_feed(slot) for slot in range(size)}
        self._fed = {slot: [] for slot in self.feeds}

    def _new_feed(self, slot):
        def build(*place):
            self.num_builds += 1
            return self._build(*place)

        torch.manual_seed(0)
        feed = Feed(
            LoaderCache(build, self.rules.data_spec, 0),
            self.rules.data_spec,
            OneRank(),
            SAMPLE,
            is_endless=False,
        )
        torch.manual_seed(slot)
        feed.return_to(self.ledger, slot, Position())
        return feed

    def train(self, slot, num_steps, skips=()):
        feed = self.feeds[slot]
        for _ in range(num_steps):
            feed.plan_step(self.ledger, skips)
            for _ in range(feed.read_step() * self.rules.data_spec.batches_per_pass):
                self._fed[slot] += [label for label in next(feed)[1].flatten().tolist() if label >= 0]

    def commit(self, slots, skips=()):
        """Members train on for a step after their offer."""
        readings, parent = {}, self.ledger.commit
        for slot in sorted(set(slots) & set(self.feeds)):
            self.train(slot, 3, skips)
            readings[slot] = self.feeds[slot].report()
            self.committed, self._fed[slot] = self.committed + self._fed[slot], []
            self.train(slot, 1, skips)
        empty = Update(tokens=(), norms=(), lr_sums=(), usual_norms=())
        updates = {
            slot: replace(empty, data=each.data, missing=each.missing) for slot, each in readings.items()
        }
        sync = self.rules.sync_after(parent)
        commit = replace(parent, step=sync.step, members=tuple(Member(slot, 0) for slot in sorted(slots)))
        data_positions = {slot: DataPosition(b"", each.bookmarks).encode() for slot, each in readings.items()}
        self.ledger = self.ledger.after(
            data_plan.advance(commit, sync, updates, self.rules, ()), {}, data_positions
        )
        for slot, reading in readings.items():
            self.feeds[slot].commit(reading, self.ledger)
        self.feeds = {slot: self.feeds[slot] if slot in readings else self._new_feed(slot) for slot in slots}
        self._fed = {slot: self._fed[slot] if slot in readings else [] for slot in slots}

    @property
    def is_complete(self):
        return self.ledger.commit.data_end_step is not None


@pytest.mark.parametrize(
    "build", [Lagging, Stateless, Shuffled, pytest.param(shuffled_by_torchdata, marks=pytest.mark.titan03)]
)
@pytest.mark.parametrize("seed", range(15))
def test_each_sample_is_committed_once_whoever_comes_and_goes(build, seed):
    r = random.Random(seed)
    job = Job(build, r.randint(1, 4), turn_steps=r.choice([2, 100]), batches_per_pass=r.choice([1, 2]))
    while not job.is_complete:
        job.commit({r.choice(sorted(job.feeds)), *r.sample(range(5), r.randrange(5))})
        assert sum(map(len, job.ledger.bookmarks.values())) <= len(job.ledger.commit.assignment.undone)
    assert Counter(job.committed) == Counter(SAMPLES)


@pytest.mark.parametrize(("num_shards", "size", "num_builds"), [(3, 3, 3), (4, 1, 4 + 3), (1, 3, 3)])
def test_taking_turns_and_sharing_build_no_loader_twice(num_shards, size, num_builds):
    job = Job(Lagging, num_shards, turn_steps=4)
    for _ in range(10 if size > 1 else 30):
        job.commit(range(size))
    assert job.num_builds == num_builds


def test_a_batch_that_cannot_be_read_is_blamed_only_when_it_is_wanted_and_is_never_taken_for_the_end():
    job = Job(lambda *place: Lagging(*place, bad=3), 1)
    job.train(0, 3)
    assert job.feeds[0].report().missing == ()
    with pytest.raises(ValueError, match="a bad line"):
        job.train(0, 1)
    assert job.feeds[0].at_stake == (Span(0, 3, 4),)

    with pytest.raises(ConfigError, match="Batch 3 of shard 0 cannot be skipped"):
        Job(lambda *place: Lagging(*place, bad=3), 1).train(0, 4, skips=(Span(0, 3, 4),))


def test_a_skipped_batch_is_done_and_not_fed():
    job = Job(Lagging, 2, passes=2)
    while not job.is_complete:
        job.commit([1], skips=(Span(0, 5, 6),))
    assert sorted(job.committed) == [sample for sample in SAMPLES if sample != 10]
