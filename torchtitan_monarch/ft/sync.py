"""One sync, from the quorum to a reduced update. It is retried until it has an outcome, never skipped."""

import contextlib
import dataclasses
import logging
import secrets
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import NoMajorityError
from torchtitan_monarch.ft.protocol.verdict import Ballot, Verdict, current_attempts, decide, slot_bits
from torchtitan_monarch.ft.runtime.group import Group
from torchtitan_monarch.ft.runtime.quorum import QuorumClient
from torchtitan_monarch.ft.runtime.ranks import Ranks
from torchtitan_monarch.ft.runtime.store import open_store
from torchtitan_monarch.ft.runtime.threads import Stopwatch, in_background, result_unless
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.part import Share
from torchtitan_monarch.ft.state.shared import SharedState
from torchtitan_monarch.supervision import Member, Supervisor

logger = logging.getLogger(__name__)

# How long a member that lost its heartbeat, but is not known to be dead, is waited for.
_PATIENCE_SECONDS = 5.0
_ASK_AGAIN_SECONDS = 0.1
# Gradient norms spike in healthy runs, and clipping deals with that.
_GRADIENT_MARGIN = 100
# The same failure among the same live members is no passing fault.
_MAX_RETRIES_WITH_SAME_MEMBERS = 10


@dataclass
class Request:
    ballot: Ballot
    step: int
    fragments: tuple[int, ...] = ()
    updates: dict[str, Any] = field(default_factory=dict)
    """By part. Empty for a joiner."""

    cursor: bytes = b""


@dataclass
class Outcome:
    verdict: Verdict = field(default_factory=lambda: Verdict("wait"))
    reduced: dict[str, Any] = field(default_factory=dict)
    cursors: dict[int, bytes] = field(default_factory=dict)
    retries: int = 0
    quorum: Stopwatch = field(default_factory=Stopwatch)
    regroup: Stopwatch = field(default_factory=Stopwatch)
    reduce: Stopwatch = field(default_factory=Stopwatch)


class Syncer:
    def __init__(
        self,
        supervisor: Supervisor,
        state: SharedState,
        ranks: Ranks,
        settings: FaultToleranceConfig,
        on_verdict: Callable[[Verdict], None],
    ) -> None:
        self._supervisor = supervisor
        self.member = Member(0, 0)
        """Set once the replica has a slot."""
        self._state = state
        self._ranks = ranks
        self._settings = settings
        self._on_verdict = on_verdict
        self._quorum = QuorumClient(supervisor)
        self._store = open_store(supervisor.host) if ranks.rank == 0 else None
        self._stream = None if state.device.type == "cpu" else torch.cuda.Stream(state.device)
        self._excused: dict[int, Member] = {}
        self.group: Group | None = None

    def join(self) -> None:
        self._ranks.from_first(lambda: self._quorum.join(self.member))

    def leave(self) -> None:
        """From now on, nobody waits for this replica."""
        self._quorum.leave()
        self._drop_group()

    def run(self, request: Request) -> Outcome:
        """Changes no state, so it can run beside training. The device must have finished the updates."""
        outcome, failures, members = Outcome(), 0, None
        with self._off_training_stream():
            ballot = self._checked(request)
        self._supervisor.reach("quorum", request.step)
        while True:
            with outcome.quorum:
                verdict = outcome.verdict = self._negotiate(ballot)
            if verdict.action != "reduce" or self.member in verdict.excluded:
                return outcome
            problems = [problem for problem in self._ranks.gather(self._try(request, outcome)) if problem]
            if not problems:
                return outcome
            self._drop_group()
            self._on_verdict(Verdict("wait"))
            outcome.retries += 1
            outcome.reduced = {}
            logger.warning("Retrying the sync at step %d: %s", request.step, problems[0])
            if self._ranks.rank == 0:
                self._supervisor.emit("sync_retried", step=request.step, detail=problems[0])
            previous, members = members, [other.member for other in verdict.members]
            failures = failures + 1 if members == previous else 1
            if failures > _MAX_RETRIES_WITH_SAME_MEMBERS:
                raise RuntimeError(f"The sync at step {request.step} keeps failing: {problems[0]}")

    def _checked(self, request: Request) -> Ballot:
        parts = self._state.parts_of(request.fragments) if request.updates else self._state.parts
        return dataclasses.replace(request.ballot, is_intact=self._ranks.all(self._state.is_intact(parts)))

    def _negotiate(self, ballot: Ballot) -> Verdict:
        patient_since, announced = None, ""
        while True:
            is_leaving = not self._ranks.all(not self._supervisor.is_preempted())
            verdict, lapsed = self._ranks.from_first(lambda: self._ask(ballot, is_leaving, patient_since))  # noqa: B023
            patient_since = (patient_since or time.monotonic()) if lapsed else patient_since
            if verdict.action == "split":
                raise NoMajorityError(verdict.detail)
            self._excuse(verdict)
            self._on_verdict(verdict)
            if verdict.action != "wait" or self.member in verdict.excluded:
                return verdict
            is_first = self._ranks.rank == 0 and verdict.members and verdict.members[0].member == self.member
            if is_first and verdict.detail != announced:
                announced = verdict.detail
                self._supervisor.emit("waiting", detail=verdict.detail)
            time.sleep(_ASK_AGAIN_SECONDS)

    def _excuse(self, verdict: Verdict) -> None:
        """An excluded replica leaves the quorum to heal, so it is not waited for."""
        self._excused |= {member.slot: member for member in verdict.excluded}
        for ballot in verdict.members:
            self._excused.pop(ballot.member.slot, None)

    def _ask(self, ballot: Ballot, is_leaving: bool, patient_since: float | None) -> tuple[Verdict, bool]:
        """Also says whether a member was missed."""
        assert self._store is not None
        self._quorum.join(self.member)
        view, ledger = self._supervisor.view(), self._state.ledger
        is_patient = (
            patient_since is None
            or time.monotonic() - max(patient_since, self._quorum.joined_at) < _PATIENCE_SECONDS
        )
        participants = ledger.participants if ledger and is_patient else ()
        awaited = {m.slot for m in participants if not view.is_dead(m) and m != self._excused.get(m.slot)}
        ballots = self._quorum.ask(
            dataclasses.replace(
                ballot,
                job=self._supervisor.job,
                awaited=slot_bits(awaited),
                written_off=tuple(
                    Member(*over) for over in view.dead_attempts.items() if over[0] not in awaited
                ),
                wants_stop=view.stop,
                is_leaving=is_leaving,
                group=self.group.name if self.group else None,
                nonce=secrets.token_hex(8),
                store=f"{self._store.host}:{self._store.port}",
            )
        )
        if ballots is None:
            return Verdict("wait"), False
        if all(b.member != self.member for b in current_attempts(ballots, self._supervisor.job)):
            self._quorum.leave()  # Nobody may be able to kill it, and its heartbeats hold the others up.
            raise RuntimeError(f"This attempt at slot {self.member.slot} has been written off or replaced.")
        margin = _GRADIENT_MARGIN if self._state.is_per_step else 1
        verdict = decide(
            ballots,
            job=self._supervisor.job,
            min_replicas=self._settings.min_replica_size,
            outlier_factor=self._settings.outlier_factor * margin,
        )
        return verdict, verdict.action == "wait" and not verdict.members

    def _try(self, request: Request, outcome: Outcome) -> str | None:
        """Reduce once. Returns what went wrong, if anything did."""
        verdict, timeout_seconds = outcome.verdict, self._settings.collective_timeout_seconds
        members = [ballot.member for ballot in verdict.members]
        lighthouse = self._supervisor.view().lighthouse
        if self.group is None or self.group.name != verdict.group:
            self._drop_group()
            self.group = Group(verdict.group, self._supervisor.backend, timeout_seconds)
        group, progress_at = self.group, time.monotonic()
        all_have_heard = False  # Of this quorum. A Lighthouse can die having told only some.

        def reason_to_abandon() -> str | None:
            view = self._supervisor.view()
            if dead := [member.slot for member in members if view.is_dead(member)]:
                return f"replica {dead[0]} died"
            if group.name in view.broken_groups:
                return "another replica's collective failed"
            if view.lighthouse != lighthouse and not all_have_heard:
                return "the Lighthouse was replaced"
            if time.monotonic() - progress_at > timeout_seconds:
                return f"no progress for {timeout_seconds:g} s (fault_tolerance.collective_timeout_seconds)"
            return None

        def connect() -> None:
            with self._off_training_stream():
                group.connect(
                    verdict.members[0].store, self._ranks.rank, members.index(self.member), len(members)
                )

        def all_reduce(tensor: torch.Tensor) -> None:
            nonlocal progress_at, all_have_heard
            if len(members) > 1:
                group.all_reduce(tensor)
            progress_at, all_have_heard = time.monotonic(), True

        try:
            self._supervisor.reach("configure", request.step)
            if len(members) > 1:
                with outcome.regroup:
                    result_unless(in_background("connect", connect), reason_to_abandon)
            with outcome.reduce:
                reducing = in_background("reduce", lambda: self._reduce(request, verdict, all_reduce))
                outcome.reduced, outcome.cursors = result_unless(reducing, reason_to_abandon)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as error:  # TorchFT asserts that a group is not aborted.
            group.abort()
            self._supervisor.report_broken(group.name)
            return str(error).partition("\n")[0] or type(error).__name__
        return None

    def _reduce(
        self, request: Request, verdict: Verdict, all_reduce: Callable[[torch.Tensor], None]
    ) -> tuple[dict[str, Any], dict[int, bytes]]:
        reduced = {}
        self._supervisor.reach("reduce", request.step)
        with self._off_training_stream():
            for fragment, weight in zip(request.fragments, verdict.weights(self.member), strict=True):
                share = Share(weight, len(verdict.members), all_reduce)
                for part in self._state.fragments[fragment]:
                    reduced[part.name] = part.reduce(request.updates.get(part.name), share)
            # This goes last. It is tiny, and succeeds only if everything before it did everywhere,
            # so it is rare for one member to commit while another does not.
            return reduced, self._exchange_cursors(request.cursor, verdict, all_reduce)

    def _exchange_cursors(
        self, cursor: bytes, verdict: Verdict, all_reduce: Callable[[torch.Tensor], None]
    ) -> dict[int, bytes]:
        senders = [ballot.member for ballot in verdict.senders]
        table = torch.zeros(len(senders), 8 + max(b.cursor_bytes for b in verdict.senders), dtype=torch.uint8)
        if self.member in senders:
            row = bytearray(struct.pack("!Q", len(cursor)) + cursor)
            table[senders.index(self.member), : len(row)] = torch.frombuffer(row, dtype=torch.uint8)
        table = table.to(self._state.device)
        all_reduce(table)
        rows = [row.tobytes() for row in table.cpu().numpy()]
        return {
            m.slot: row[8 : 8 + struct.unpack("!Q", row[:8])[0]] for m, row in zip(senders, rows, strict=True)
        }

    def _drop_group(self) -> None:
        if self.group is not None:
            self.group.abort()
        self.group = None

    def _off_training_stream(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if self._stream is not None:
            torch.cuda.set_device(self._state.device)
            stack.enter_context(torch.cuda.stream(self._stream))
            stack.callback(tensors.synchronize, self._state.device)
        return stack
