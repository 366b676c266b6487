"""A heal, on the joiner's side: a replica reads the state that it lacks from peers that go on training.

`Healer.heal` tells the story. The donor's side is `donor.py`, and `transport/` moves the bytes.

A donor takes no lock, so its state may change while the joiner reads it. There are two ways to a whole copy:

- **Read whole.** Read every part, compare the parts with the donor's newest digests, and read again those
  that a commit has changed. This works when commits are far apart.
- **Follow.** Stay in the quorum, so that the donors cannot commit alone. Read a slice between two commits,
  and apply each commit to the chunks that have arrived. The digests check the finished copy.

The replica's machine chooses the way, in its `FetchState` effect, and orders fetches until the copy is whole.
"""

import functools
import logging
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from torchtitan_monarch import net
from torchtitan_monarch.background import in_background
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.part import Part
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.profiling import profiler_span
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.messages import Donor, DonorTry
from torchtitan_monarch.ft.protocol.replica.effects import FetchState
from torchtitan_monarch.ft.protocol.replica.events import Fetched
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.donor import DonorState
from torchtitan_monarch.ft.replica.interfaces import RankContext, TrainerAdapter
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.inner import InnerState
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.ft.state.trainable import TrainingChanges, merge
from torchtitan_monarch.ft.threads import AbandonedError, Stopwatch, result_unless
from torchtitan_monarch.store import events
from torchtitan_monarch.transport import Block, StateClient, TransferError, open_client

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.005
_MAX_PASSES = 3
_DIGESTS_TIMEOUT_SECONDS = 2.0
_PROBE_SECONDS = 2.0


class Healer:
    """Carries out a replica's `FetchState` effects, and remembers an unfinished heal between them.

    Only the training thread calls it, and every rank of the replica makes the same calls.
    """

    def __init__(
        self,
        context: RankContext,
        trainer: TrainerAdapter,
        state: SharedState,
        donor: DonorState,
        ranks: Ranks,
        settings: FaultToleranceConfig,
    ) -> None:
        self._context = context
        self._trainer = trainer
        self._state = state
        self._donor = donor
        self._ranks = ranks
        self._settings = settings
        self._fetcher: Fetcher | None = None

    def heal(self, order: FetchState, is_cancelled: Callable[[], bool]) -> Fetched:
        """Read from the donors that `order` names, and return the event that tells the machine the result."""
        state = self._state

        # 1. The tensors are about to be overwritten, so this replica stops serving other joiners.
        self._donor.withdraw()

        # 2. Go on with the heal that is under way, or begin a new heal.
        if self._fetcher is None or self._fetcher.reason != order.reason:
            self._fetcher = Fetcher(self._context, state, self._ranks, self._settings, order.reason)
            if order.reason == "corrupt":
                state.drop_ledger()
        fetcher = self._fetcher

        # 3. Read the inner optimizer and then the shared state, from the first donor that can be read.
        with profiler_span("ft::heal::fetch"):
            problem = fetcher.fetch(order, is_cancelled)

        # 4. Record the copy's checksums against flipped bits. If it is whole, serve joiners again.
        if not problem:
            with profiler_span("ft::heal::record_checksums"):
                state.record_checksums()
        ledger = state.ledger
        self._donor.offer_if_whole()

        # 5. A partial copy takes part in the next commit, so its optimizer needs that step's learning rate.
        if fetcher.followed is not None:
            self._trainer.go_to_step(fetcher.followed.step)

        # 6. Tell the launcher which commit this rank holds, and then the machine.
        commit = ledger.commit if ledger else None
        if commit is not None:
            self._context.on_taking(commit, self._trainer.checkpointing)
        return Fetched(
            order.task, commit, problem, fetcher.has_written, fetcher.followed, tuple(fetcher.tries)
        )

    @property
    def followed(self) -> Commit | None:
        """The commit at which the last fetch left a partial copy, or None if there is no such copy."""
        return None if self._fetcher is None else self._fetcher.followed

    def follow_commit(self, commit: Commit) -> None:
        """Record that the commit has been applied to the partial copy."""
        assert self._fetcher is not None
        self._fetcher.follow_commit(commit)

    def reset(self) -> None:
        """Forget the heal, because the replica has committed or has begun an epoch."""
        self._fetcher = None


class Fetcher:
    """Reads a peer's state into this rank's tensors, over as many donors and passes as that takes.

    One fetcher serves one heal. It keeps the chunks that have arrived, so any donor can supply the rest.
    """

    def __init__(
        self,
        context: RankContext,
        state: SharedState,
        ranks: Ranks,
        settings: FaultToleranceConfig,
        reason: str | None,
    ) -> None:
        """With no `reason` the fetch is part of a resume, and no event tells of a rejoin."""
        self._context = context
        self._state = state
        self._ranks = ranks
        self._settings = settings
        self.reason = reason
        self.followed: Commit | None = None
        """After a fetch that has left a partial copy, the commit that the copy is of."""

        self.has_written = False
        """Some rank has overwritten some of its tensors."""

        self.tries: list[DonorTry] = []
        """The donors that the last fetch tried, less any try that was cancelled."""

        self._done: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
        """The chunks that are in place, by the block's name and digest."""

        self._unread_optimizers = [] if reason == "stale" else list(state.method.private_state)
        """The optimizer state that no part holds. A replica that only missed a commit keeps its own."""

        self._partial: PartialCopy | None = None
        self._can_follow = True
        self._donors_changes = TrainingChanges()
        self._is_cancelled: Callable[[], bool] = lambda: False
        self._fetching = Stopwatch()
        self._num_bytes = 0
        self._is_reported = reason is None

    def fetch(self, order: FetchState, is_cancelled: Callable[[], bool]) -> str:
        """Try the donors in turn, each helped by the later ones. Return why, if no donor could be read.

        Success does not promise a whole state: the donor may commit faster than the joiner can follow.
        """
        self._is_cancelled = is_cancelled
        self.tries = []
        problem = ""
        for number, donor in enumerate(order.donors):
            client = self._open_client(donor, helpers=order.donors[number + 1 :])
            try:
                self._fetch_from(client, order)
                problem = ""
            except TransferError as error:
                problem = f"replica {donor.member.slot} could not be read: {error}"
                logger.warning("Healing: %s", problem)
            self._num_bytes += client.bytes_received
            if not self._ranks.all(client.bytes_received == 0):
                self.has_written = True
            if not problem:
                self._report_rejoin(donor, client)
                self.tries.append(DonorTry(donor.member))
                break
            if not self._ranks.all(not is_cancelled()):
                break
            is_reachable = self._ranks.all(_is_reachable(donor.addresses[self._ranks.rank]))
            self.tries.append(DonorTry(donor.member, problem, is_reachable))
        return problem

    def follow_commit(self, commit: Commit) -> None:
        """Record that the commit has been applied to the partial copy."""
        assert self._partial is not None
        self._partial.commit_id = commit.id

    def _fetch_from(self, client: StateClient, order: FetchState) -> None:
        self.followed = None
        if not order.follows:
            self._partial = None
        while self._unread_optimizers:
            self._read_inner_optimizer(client, self._unread_optimizers[0])
            del self._unread_optimizers[0]
        if order.follows and self._can_follow:
            self._follow(client, order.yields)
        # This is no `else`: a copy that was followed, and then fails its digests, is read whole at once.
        if not (order.follows and self._can_follow):
            self._read_whole(client)

    @profiler_span("ft::heal::read_inner_optimizer")
    def _read_inner_optimizer(self, client: StateClient, inner: InnerState) -> None:
        """Take the donor's own moments, so that the joiner's first steps do not start from zeros."""
        state = self._state

        def read() -> None:
            self._read_block(client, inner.block(), digest="")
            # The block has frozen weights as they are now, and the donor has begun to train some of them.
            for fragment in state.unsynced_among(self._donors_changes):
                self._read_block(client, fragment.block(), digest="")

        self._ask_for_ledger(client, needs_digests=False)  # This lays our blocks out as the donor's.
        self._on_all_ranks(read)
        if not self._ranks.all(inner.is_finite()):  # The donor is about to find out too.
            inner.clear()

    @profiler_span("ft::heal::read_whole")
    def _read_whole(self, client: StateClient) -> None:
        """Read the parts that differ from the donor's digests, until none does or the passes are used up."""
        state = self._state
        digests = {part.name: part.digest() for part in state.parts}

        def read(parts: list[Part], ledger: Ledger) -> None:
            for part in parts:
                self._read_block(client, part.block(), ledger.digests[part.name])
                digests[part.name] = part.digest()

        for num_passes in range(_MAX_PASSES + 1):
            additions = state.additions
            ledger = self._ask_for_ledger(client)
            if state.additions != additions:
                digests.update({part.name: part.digest() for part in state.parts})
            stale = [part for part in state.parts if digests[part.name] != ledger.digests[part.name]]
            # The ranks ask at different moments, so they may hold different commits.
            results = self._ranks.gather((ledger.commit.commit_index, bool(stale)))
            if set(results) == {(ledger.commit.commit_index, False)}:
                state.adopt_ledger(ledger)
                return
            state.drop_ledger()
            if num_passes < _MAX_PASSES:
                self._on_all_ranks(functools.partial(read, stale, ledger))

    @profiler_span("ft::heal::follow")
    def _follow(self, client: StateClient, yields: bool) -> None:
        """Add a slice to the partial copy, and check the copy once it is whole.

        With `yields` the slice ends when the donor's next commit is due.
        """
        state = self._state
        ledger = self._read_slice(client, yields)
        if ledger is None:
            return
        assert self._partial is not None
        if not self._ranks.all(self._partial.is_whole and bool(ledger.digests)):
            if yields:
                self.followed = ledger.commit
                state.drop_ledger()
                return
            ledger = self._ask_for_ledger(client)
        self._partial = None
        with profiler_span("ft::heal::verify"):
            is_equal = all(part.digest() == ledger.digests[part.name] for part in state.parts)
        if self._ranks.all(is_equal):
            state.adopt_ledger(ledger)
            return
        logger.warning("Healing: the copy that followed the commits differs, so it is read again at once.")
        self._can_follow = False
        state.drop_ledger()

    def _read_slice(self, client: StateClient, yields: bool) -> Ledger | None:
        """Read on, and return the ledger that all the chunks belong to, or None if commits kept intervening.

        The donor cannot commit without a follower. Until the donor knows of the follower, a slice may span
        a commit, and the copy then begins again.
        """
        state = self._state

        def fetch(block: Block, done: set[int]) -> None:
            self._transfer(client, block, done, yields=yields, checks=False)

        ledger = self._ask_for_ledger(client, needs_digests=False)
        for _ in range(_MAX_PASSES):
            if self._partial is None or not self._partial.is_of(ledger):
                self._partial = PartialCopy(state.parts, ledger)
            partial = self._partial
            if not self._ranks.all(partial.is_whole):
                state.drop_ledger()
            tensors.synchronize(state.device)
            self._on_all_ranks(functools.partial(partial.read_on, fetch))
            ledger = self._ask_for_ledger(client, needs_digests=False)
            commit_ids = self._ranks.gather((partial.commit_id, ledger.commit.id))
            if set(commit_ids) == {(ledger.commit.id, ledger.commit.id)}:
                return ledger
        return None

    def _read_block(self, client: StateClient, block: Block, digest: str) -> None:
        """Read a whole block, which the caller checks against `digest`. With none, each chunk is checked."""
        tensors.synchronize(self._state.device)
        for name, other_digest in list(self._done):
            if name == block.name and other_digest != digest:
                del self._done[name, other_digest]
        self._transfer(client, block, self._done[block.name, digest], yields=False, checks=not digest)
        del self._done[block.name, digest]

    def _transfer(
        self, client: StateClient, block: Block, done: set[int], *, yields: bool, checks: bool
    ) -> None:
        with self._fetching, profiler_span("ft::heal::transfer"):
            client.fetch(
                block,
                done,
                cancelled=self._is_cancelled,
                after_chunk=lambda: self._context.fault_point("heal", 0),
                yields=yields,
                checks=checks,
            )

    @profiler_span("ft::heal::ask_for_ledger")
    def _ask_for_ledger(self, client: StateClient, *, needs_digests: bool = True) -> Ledger:
        """Return the donor's ledger, unless it is older than ours, and lay our blocks out as the donor's."""
        ledger = self._on_all_ranks(lambda: self._await_settled_ledger(client, needs_digests))
        ours = self._state.ledger
        if not self._ranks.all(ours is None or ours.commit.commit_index <= ledger.commit.commit_index):
            raise TransferError("its state is older than ours")
        self._train_the_same_weights(ledger)
        return ledger

    def _await_settled_ledger(self, client: StateClient, needs_digests: bool) -> Ledger:
        """Poll the donor until no commit is under way that would outdate its ledger."""

        def reason_to_abandon() -> str | None:
            return "it died or was excused" if self._is_cancelled() else None

        deadline = time.monotonic() + _DIGESTS_TIMEOUT_SECONDS
        while True:
            try:
                manifest = result_unless(in_background("manifest", client.manifest), reason_to_abandon)
            except AbandonedError as error:
                raise TransferError(str(error)) from error
            if "ledger" not in manifest:
                raise TransferError("it is not offering its state")
            ledger = msgspec.convert(manifest["ledger"], Ledger, str_keys=True)
            self._donors_changes = msgspec.convert(manifest["changes"], TrainingChanges)
            if reason := reason_to_abandon():
                raise TransferError(reason)
            if manifest["is_committing"]:
                deadline = time.monotonic() + _DIGESTS_TIMEOUT_SECONDS
            elif ledger.digests or not needs_digests:
                return ledger
            elif time.monotonic() > deadline:
                raise TransferError("it has no digests to check a copy against")
            time.sleep(_POLL_SECONDS)

    def _train_the_same_weights(self, ledger: Ledger) -> None:
        """Freeze and unfreeze what the donor has, so that the blocks have the donor's layout."""
        state = self._state
        # The ranks may have asked at different steps, and must not differ in which weights have gradients.
        answers = self._ranks.gather((self._donors_changes, ledger.additions == state.additions))
        changes, has_same_additions = zip(*answers, strict=True)
        if any(changes):
            state.adopt_changes(merge(changes))
        if not all(has_same_additions):
            state.drop_ledger()
            state.arrange(ledger.additions)
            self._done.clear()

    def _on_all_ranks(self, call: Callable[[], T]) -> T:
        """Make the call. If the transfer fails on any rank of the replica, it fails on all."""
        try:
            result = call()
        except TransferError as error:
            self._ranks.gather(str(error))
            raise
        problems = [problem for problem in self._ranks.gather("") if problem]
        if problems:
            raise TransferError(problems[0])
        return result

    def _open_client(self, donor: Donor, helpers: Sequence[Donor]) -> StateClient:
        """Each rank reads from the donor's rank of the same number, which holds the same shards."""
        rank = self._ranks.rank
        return open_client(
            donor.addresses[rank],
            token=self._context.token,
            device=self._state.device,
            settings=self._settings,
            helpers=[helper.addresses[rank] for helper in helpers],
        )

    def _report_rejoin(self, donor: Donor, client: StateClient) -> None:
        if self._state.ledger is None or self._is_reported:
            return
        assert self.reason is not None
        self._is_reported = True
        num_bytes = sum(self._ranks.gather(self._num_bytes))
        if self._ranks.rank == 0:
            self._context.link.emit(
                events.ReplicaRejoinedEvent(
                    step=self._state.ledger.commit.step,
                    donor=donor.member.slot,
                    transport=client.transport,
                    bytes=num_bytes,
                    seconds=self._fetching.seconds,
                    reason=self.reason,
                )
            )


class PartialCopy:
    """A follower's copy, which is read a slice at a time and has each commit applied to it meanwhile.

    The optimizers in common use, and the outer step, treat each element by itself. So whatever they make of
    the tensors' unread parts does no harm to the rest.
    """

    def __init__(self, parts: list[Part], ledger: Ledger) -> None:
        """Parts that already match the ledger's digests are not read."""
        self.commit_id = ledger.commit.id
        """The commit that all the chunks in place belong to."""

        self._additions = ledger.additions
        stale = [part for part in parts if not ledger.digests or part.digest() != ledger.digests[part.name]]
        # The buffers are the last part, and are read first: an EMA of them, in the first part, needs them.
        self._blocks = [(part.paired_block(), set[int]()) for part in reversed(stale)]

    def is_of(self, ledger: Ledger) -> bool:
        """Say whether the copy can go on. A commit that has added weights has changed the blocks' layout."""
        return self.commit_id == ledger.commit.id and self._additions == ledger.additions

    @property
    def is_whole(self) -> bool:
        return all(len(done) == block.num_chunks for block, done in self._blocks)

    def read_on(self, fetch: Callable[[Block, set[int]], None]) -> None:
        """Fetch the blocks in order, until `fetch` leaves a block unfinished."""
        for block, done in self._blocks:
            fetch(block, done)
            if 0 not in done:
                # The first chunk holds the optimizer's step counts, without which the rest would go wrong.
                done.clear()
            if len(done) < block.num_chunks:
                return


def _is_reachable(address: str) -> bool:
    """Test the link. The kernel takes or refuses a connection whatever state the donor is in."""
    try:
        socket.create_connection(net.split_address(address), _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True
