"""TorchFT's quorum rules, with min_replicas = 1 and a join timeout that never passes."""

import math

from msgspec import Struct


class Lighthouse(Struct):
    name: str
    address: str
    """Its end of a link."""

    timeout: float
    paused_until: float = 0.0
    healthy_until: dict[str, float] = {}
    ballots: dict[str, object] = {}
    calls: tuple[tuple[str, object, object], ...] = ()
    """The id, ballot and caller of each request that has no answer yet."""

    last_quorum: frozenset[str] | None = None

    def start_heartbeats(self, id):
        self.healthy_until = self.healthy_until | {id: math.inf}

    def stop_heartbeats(self, id, now):
        self.healthy_until = self.healthy_until | {id: now + self.timeout}

    def ask(self, id, ballot, caller, now):
        """A request counts as a heartbeat, and replaces an earlier ballot under the same id."""
        if self.healthy_until.get(id, 0.0) < now + self.timeout:
            self.stop_heartbeats(id, now)
        self.ballots = self.ballots | {id: ballot}
        self.calls = (*self.calls, (id, ballot, caller))

    def form_quorum(self, now):
        """The ballots of a new quorum and the callers that get them, or nothing."""
        healthy = {id for id, until in self.healthy_until.items() if until > now}
        present = healthy & self.ballots.keys()
        is_as_before = self.last_quorum is not None and self.last_quorum <= present
        if not present or not (is_as_before or present == healthy):
            return (), ()
        ballots = tuple(self.ballots[id] for id in sorted(present))
        callers = tuple(caller for id, _, caller in self.calls if id in present)
        self.calls = tuple(call for call in self.calls if call[0] not in present)
        self.ballots = {id: ballot for id, ballot, _ in self.calls}
        self.healthy_until = {id: self.healthy_until[id] for id in sorted(healthy)}
        self.last_quorum = frozenset(present)
        return ballots, callers
