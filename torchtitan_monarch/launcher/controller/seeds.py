"""Replicas that begin from different weights can never agree, and a restart would not help."""

from torchtitan_monarch.store import events

_DETAIL = (
    "The replicas began with different weights. Build the model from the same seed in every process, "
    "and not from the time, the host or the pid."
)


class SeedWatch:
    def __init__(self) -> None:
        self._digests: set[object] = set()

    def on_event(self, event: events.RunEvent) -> str | None:
        """Why the job must stop, if it must. With a majority, the others heal from it instead."""
        if isinstance(event, events.RestoredEvent) and event.path is None:
            self._digests.add(event.digest)
        elif isinstance(event, events.CommitEvent):
            self._digests.clear()
        has_no_majority = isinstance(event, events.ReplicaFailedEvent) and event.cause == "no_majority"
        return _DETAIL if has_no_majority and len(self._digests) > 1 else None
