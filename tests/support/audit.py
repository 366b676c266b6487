"""Checks a finished run's record: equal digests and learning rates, and each sample committed once."""

from collections import defaultdict

import xxhash

from torchtitan_monarch import config_registry


def audit(job, *flags, dp_degree=1):
    """Returns the commits that the final weights descend from, each as its events by replica."""
    config = config_registry.load(str(job.config), list(flags))
    commits = lineage(job.events())
    check_samples(commits, lambda slot: shard_digests(config, slot, dp_degree))
    return commits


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
        elif event["event"] == "replica_rejoined":
            flipped.discard(event["replica"])
        elif event["event"] == "fault_injected" and event["kind"] == "bit_flip":
            flipped.add(event["replica"])
        elif event["event"] == "state_corrupt" or event.get("cause") == "no_majority":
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
    assert all(event["digest"] for event in commits[-1].values()), "the last commit has no digest"
    return commits


def check_samples(commits, digests_of):
    """Each slot's commits must tile the start of its shard, and hash to what a fresh loader reads."""
    ends, unreported = defaultdict(int), set()
    streams, digests, previous_index = {}, defaultdict(lambda: [0]), 0
    for commit in commits:
        first = next(iter(commit.values()))
        if first["index"] != previous_index + 1:  # Every member died before it could report.
            unreported |= set(ends) | set(first["participants"])
        previous_index = first["index"]
        for slot in first["participants"]:
            if slot not in commit:
                unreported.add(slot)
                continue
            start, end = commit[slot]["batches"]
            assert ends[slot] <= start <= end, f"slot {slot} went back from {ends[slot]} to {start}, {end}"
            assert start == ends[slot] or slot in unreported, f"slot {slot} skipped {ends[slot]} to {start}"
            stream = streams.setdefault(slot, digests_of(slot))
            while len(digests[slot]) <= end:
                digests[slot].append(next(stream))
            assert commit[slot]["data_digest"] == f"{digests[slot][end]:016x}", (
                f"slot {slot} read other samples"
            )
            ends[slot] = end
            unreported.discard(slot)


def shard_digests(config, slot, dp_degree):
    """The running hash of the labels that the slot's first rank should read."""
    parallelism = config.parallelism
    is_pipelined = parallelism.pipeline_parallel_degree > 1
    loader = config.dataloader.build(
        dp_world_size=config.fault_tolerance.num_replicas * dp_degree,
        dp_rank=slot * dp_degree,
        tokenizer=config.tokenizer.build(tokenizer_path=config.hf_assets_path),
        seq_len=config.training.seq_len,
        local_batch_size=parallelism.pipeline_parallel_microbatch_size
        if is_pipelined
        else config.training.local_batch_size,
    )
    digest = 0
    for _, labels in loader:
        digest = xxhash.xxh3_64_intdigest(labels.numpy().tobytes(), seed=digest)
        yield digest
