"""Finds the data that a run has trained on since a step, from the run's events."""

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.events import integer, items, read_events, schema_of
from torchtitan_monarch.store.events import CommitEvent
from torchtitan_monarch.store.files import note_progress


def data_after(run_dir: str, step: int) -> list[tuple[int, int, int]]:
    """Return what `rollback --skip-data` leaves out, as a shard, a start and an end for each range.

    That is each shard up to the furthest that the present history has read it since that step.
    """
    present_epoch = 0
    commits: list[tuple[int, list[list[int]]]] = []
    for event in read_events(run_dir):
        note_progress()
        event_epoch = integer(event, CommitEvent.epoch) or 0
        event_step = integer(event, CommitEvent.step) or 0
        if schema_of(event) is not CommitEvent or event_epoch < present_epoch:
            continue
        if event_epoch > present_epoch:  # The new epoch has abandoned the commits from its step on.
            present_epoch = event_epoch
            commits = [(earlier_step, data) for earlier_step, data in commits if earlier_step < event_step]
        if event_step > step:
            commits.append((event_step, items(event, CommitEvent.data)))
    ends: dict[int, int] = {}
    for _, data in commits:
        for shard, _, end in data:
            ends[shard] = max(end, ends.get(shard, 0))
    if not ends:
        raise ConfigError(f"The run's events name no data after step {step}; leave out --skip-data.")
    return [(shard, 0, end) for shard, end in sorted(ends.items())]
