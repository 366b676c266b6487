"""Checks a finished run's record: equal digests and learning rates, and each sample committed once."""

from collections import Counter, defaultdict
from itertools import islice
from unittest import mock

import numpy
import torch
import xxhash

from torchtitan_monarch import config_registry
from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.ft.protocol.spans import Span


def audit(job, *flags, dp_degree=1):
    """Returns the commits that the final weights descend from, each as its events by replica."""
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.bfloat16):  # Some recipes replace it.
        config = config_registry.load(str(job.config), list(flags))
    commits = lineage(job.events())
    check_samples(commits, Labels(config, dp_degree, job.events("job_started")[0]["num_replicas"]).of)
    return commits


def audit_script(job, per_pass):
    """The same for a launched script, which is given `per_pass` sample numbers for each pass of a replica."""

    def numbers_of(span):
        for start in range(span.start, span.end, per_pass):
            numbers = numpy.arange(start, start + per_pass, dtype=numpy.int64)
            yield numpy.where(numbers < span.end, numbers, -100).tobytes()

    commits = lineage(job.events())
    check_samples(commits, numbers_of)
    return commits


def committed_steps(commits):
    """By slot. A member that dies as a sync ends has no event of its own, so the others' events count it."""
    steps = Counter()
    for commit in commits:
        first = next(iter(commit.values()))
        steps.update(dict(zip(first["participants"], first["participant_steps"], strict=True)))
    return steps


def is_conviction(event):
    """A replica finds its own state corrupt, or the roster does as it compares copies before a rescue."""
    is_outvoted = event["event"] == "replica_failed" and "differs from the majority's" in event["detail"]
    return is_outvoted or event["event"] == "state_corrupt" or event.get("cause") == "no_majority"


def lineage(events):
    """Fails on a fork: two versions of one commit, or a step back that the job did not announce."""
    versions, wrong, last_commit = defaultdict(dict), [], {}
    # Release 1 had no epochs. Its launches and restarts stand in for them, below the real ones.
    restarts, announced = 0, {}
    flipped, parents = set(), {event.get("parent") for event in events if event["event"] == "commit"}
    for event in events:
        if event["event"] in ("job_started", "job_restarted"):
            restarts += 1
        elif event["event"] == "commit":
            epoch = (1, event["epoch"]) if "epoch" in event else (0, restarts)
            announced.setdefault(epoch, restarts)
            by_replica = versions[epoch, event["index"]]
            assert event["replica"] not in by_replica, f"one replica made a commit twice: {event}"
            by_replica[event["replica"]] = last_commit[event["replica"]] = event
            if event["replica"] in flipped and event["digest"] not in parents:
                wrong.append(event)  # It ended before the next vote, and nothing was built on its copy.
        elif event["event"] in ("replica_rejoined", "restored"):
            flipped.discard(event["replica"])
        elif event["event"] == "fault_injected" and event["kind"] == "bit_flip":
            flipped.add(event["replica"])
        elif is_conviction(event):
            # A replica whose state was found corrupt reported its last digest in good faith.
            wrong.append(last_commit.get(event["replica"]))

    history = {}
    for (epoch, index), commit in sorted(versions.items()):
        trusted = [event for event in commit.values() if not any(event is other for other in wrong)]
        digests = {event["digest"] for event in trusted}
        assert len(digests) <= 1, f"digests differ: {trusted}"
        for key in ("id", "participants", "step", "lr", "total_tokens"):
            assert len({str(event.get(key)) for event in commit.values()}) == 1, f"{key} differs: {commit}"
        for later in [other for other in history if other >= index]:
            abandoned, _ = history.pop(later)
            assert announced[epoch] > announced[abandoned], f"commit {later} was abandoned unannounced"
        history[index] = epoch, commit

    commits = [commit for _, commit in history.values()]
    assert commits, "nothing was committed"
    check_memory_copies(events)
    assert all(event["digest"] for event in commits[-1].values()), "the last commit has no digest"
    return commits


def check_memory_copies(events):
    """A state that came from memory is one that was committed, on the branch that the job was on."""
    digests = defaultdict(set)
    for event in events:
        if event["event"] == "commit":
            digests[event["step"]].add(event["digest"])
        elif event["event"] == "restored":
            step = event["step"]
            known = digests[step] - {None}
            if event.get("is_from_memory") and known and event["digest"]:
                assert event["digest"] in known, f"a memory copy is of no commit of this history: {event}"
            for later in [other for other in digests if other > step]:
                del digests[later]


def check_samples(commits, labels_of):
    """No data is committed twice or passed over, and each slot's digest is of what a fresh loader reads."""
    ends, digests, unreported = defaultdict(int), defaultdict(int), set()
    done, readers, previous_index, is_all_reported = [], defaultdict(set), 0, True
    for commit in commits:
        first = next(iter(commit.values()))
        if first["index"] != previous_index + 1:  # Every member died before it could report.
            unreported |= set(ends) | set(first["participants"])
        previous_index = first["index"]
        unreported |= set(first["participants"]) - set(commit)
        is_all_reported &= not unreported
        for slot, event in commit.items():
            start, end = event["batches"]
            assert ends[slot] <= start <= end, f"slot {slot} went back from {ends[slot]} to {start}, {end}"
            assert start == ends[slot] or slot in unreported, f"slot {slot} skipped {ends[slot]} to {start}"
            data = [Span(*span) for span in event.get("data", [[slot, start, end]] if start < end else [])]
            digest = digests[slot]
            for labels in (labels for span in data for labels in labels_of(span)):
                digest = xxhash.xxh3_64_intdigest(labels, seed=digest)
            digests[slot] = int(event["data_digest"], 16)
            is_comparable = start == ends[slot] and not event.get("cut_data")
            assert digests[slot] == digest or not is_comparable, f"slot {slot} read other samples"
            ends[slot], done = end, done + data
            unreported.discard(slot)
            for span in data:
                readers[span.shard].add(slot)

    reached = defaultdict(int)
    for shard, start, end in sorted(done):
        assert reached[shard] <= start, f"shard {shard} was trained on twice at {start}"
        # Where replicas share a shard, one may have been assigned what it had no time left for.
        may_have_gap = not is_all_reported or len(readers[shard]) > 1
        assert reached[shard] == start or may_have_gap, f"shard {shard} was left out from {reached[shard]}"
        reached[shard] = end


class Labels:
    """What a replica's first rank should read, from loaders that the job has not touched."""

    def __init__(self, config, dp_degree, num_shards):
        self._config, self._dp_degree = config, dp_degree
        self._is_indexed = getattr(config.dataloader, "is_indexed", False)
        self._num_shards = 1 if self._is_indexed else num_shards
        self._loaders, self._read = {}, defaultdict(list)
        self._num_rows = (
            as_0_4(config).training.num_tokens_per_microbatch_per_dp_rank
            // as_0_4(config).training.max_context_length
        )

    def of(self, span):
        if span.shard not in self._loaders:
            self._loaders[span.shard] = self._build(span.shard)
        loader, batches = self._loaders[span.shard]
        if self._is_indexed:
            return [self._at_sample(loader, batches, start, span.end) for start in self._starts(span)]
        read = self._read[span.shard]
        read += (labels.numpy().tobytes() for _, labels in islice(batches, max(0, span.end - len(read))))
        return read[span.start : span.end]

    def _starts(self, span):
        return range(span.start, span.end, self._num_rows * self._dp_degree)

    def _at_sample(self, loader, batches, start, end):
        loader.seek_sample(start)
        labels = next(batches)[1].numpy().copy()
        labels[end - start :] = -100
        return labels.tobytes()

    def _build(self, shard):
        from torchtitan_monarch.adapters.titan.data import batches

        config, length = self._config, as_0_4(self._config).training.max_context_length
        shape = {"seq_len": length, "local_batch_size": self._num_rows}
        if is_0_4():
            shape = {"max_context_length": length, "num_tokens_per_microbatch": self._num_rows * length}
        loader = config.dataloader.build(
            dp_world_size=self._num_shards * self._dp_degree,
            dp_rank=shard * self._dp_degree,
            tokenizer=config.tokenizer.build(tokenizer_path=config.hf_assets_path),
            **shape,
        )
        return loader, (batches.to_pair(batch, self._num_rows) for batch in loader)
