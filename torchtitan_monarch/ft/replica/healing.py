"""A joiner's fetch. It runs while the donors go on training."""

import functools
import logging
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import msgspec

from torchtitan_monarch import net
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.protocol.ledger import Commit
from torchtitan_monarch.ft.protocol.messages import Donor, DonorTry
from torchtitan_monarch.ft.protocol.replica.effects import FetchState
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.following import PartialCopy
from torchtitan_monarch.ft.replica.interfaces import RankContext
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.ledger import Ledger
from torchtitan_monarch.ft.state.trainable import TrainingChanges, merge
from torchtitan_monarch.ft.threads import AbandonedError, Stopwatch, in_background, result_unless
from torchtitan_monarch.transport import Block, StateClient, TransferError, open_client

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.005
_MAX_PASSES = 3
_DIGESTS_TIMEOUT_SECONDS = 2.0
_PROBE_SECONDS = 2.0


def _is_reachable(address: str) -> bool:
    """The kernel takes or refuses a connection whatever state the donor is in, so this tests the link."""
    try:
        socket.create_connection(net.split_address(address), _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True


class Fetcher:
    """Serves one heal, over as many donors and passes as that takes."""

    def __init__(
        self,
        context: RankContext,
        state: SharedState,
        ranks: Ranks,
        settings: FaultToleranceConfig,
        reason: str | None,
    ) -> None:
        """With no `reason` it is part of a resume, and no event tells of a rejoin."""
        self._context = context
        self._state = state
        self._ranks = ranks
        self._settings = settings
        # Chunks in place, by block and version. Any donor can supply the rest.
        self._done: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
        self.reason = reason
        # With per-step sync the optimizer is shared state. A replica that only missed a commit keeps its own.
        self._has_inner = state.is_per_step or reason == "stale"
        self._fetching = Stopwatch()
        self._num_bytes = 0
        self._is_reported = reason is None
        self._is_cancelled: Callable[[], bool] = lambda: False
        self._can_follow = True
        self._donors_changes = TrainingChanges()
        self.partial: PartialCopy | None = None
        self.followed: Commit | None = None
        """After a fetch that has left a partial copy, the commit that it is of."""

        self.has_written = False
        self.tries: list[DonorTry] = []
        """Those of the last fetch, less any that was cancelled."""

    def fetch(self, order: FetchState, is_cancelled: Callable[[], bool]) -> str:
        """Try the donors in turn, each helped by the later ones. If none could be read, returns why.

        Success does not promise a whole state: the donor may commit faster than we can follow.
        """
        self._is_cancelled, problem, donors = is_cancelled, "", order.donors
        self.tries = []
        for number, donor in enumerate(donors):
            client = open_client(
                donor.addresses[self._ranks.rank],
                token=self._context.token,
                device=self._state.device,
                settings=self._settings,
                helpers=[helper.addresses[self._ranks.rank] for helper in donors[number + 1 :]],
            )
            try:
                self._fetch_from(client, order)
                problem = ""
            except TransferError as error:
                problem = f"replica {donor.member.slot} could not be read: {error}"
                logger.warning("Healing: %s", problem)
            self._num_bytes += client.bytes_received
            self.has_written |= not self._ranks.all(client.bytes_received == 0)
            if not problem:
                self._report(donor, client)
                self.tries.append(DonorTry(donor.member))
            if not problem or not self._ranks.all(not is_cancelled()):
                break
            is_reached = self._ranks.all(_is_reachable(donor.addresses[self._ranks.rank]))
            self.tries.append(DonorTry(donor.member, problem, is_reached))
        return problem

    def _report(self, donor: Donor, client: StateClient) -> None:
        if self._state.ledger is None or self._is_reported:
            return
        self._is_reported = True
        num_bytes = sum(self._ranks.gather(self._num_bytes))
        if self._ranks.rank == 0:
            self._context.link.emit(
                "replica_rejoined",
                step=self._state.ledger.commit.step,
                donor=donor.member.slot,
                transport=client.transport,
                bytes=num_bytes,
                seconds=self._fetching.seconds,
                reason=self.reason,
            )

    def _fetch_from(self, client: StateClient, order: FetchState) -> None:
        state, self.followed = self._state, None
        self.partial = self.partial if order.follows else None
        if not self._has_inner:
            self._newer_ledger(client, needs_digests=False)  # For the layout of the donor's blocks.
            self._together(lambda: self._read_inner(client))
            if not self._ranks.all(state.inner.is_finite()):  # The donor is about to find out too.
                state.inner.clear()
            self._has_inner = True
        if order.follows and self._can_follow:
            self._follow(client, order.yields)
        if not (order.follows and self._can_follow):
            self._read_whole(client)

    def _read_inner(self, client: StateClient) -> None:
        self._read(client, self._state.inner.block(), "")
        # The block has frozen weights as they are now, and the donor has begun to train some of them.
        for fragment in self._state.unsynced_among(self._donors_changes):
            self._read(client, fragment.block(), "")

    def _follow(self, client: StateClient, yields: bool) -> None:
        """The donor cannot commit without us. Until it knows that, a slice may span a commit, and is lost."""
        state = self._state

        def fetch(block: Block, done: set[int]) -> None:
            with self._fetching:
                client.fetch(
                    block,
                    done,
                    cancelled=self._is_cancelled,
                    after_chunk=self._after_chunk,
                    yields=yields,
                    checks=False,
                )

        ledger = self._newer_ledger(client, needs_digests=False)
        for _ in range(_MAX_PASSES):
            if self.partial is None or not self.partial.is_of(ledger):
                self.partial = PartialCopy(state.parts, ledger)
            partial = self.partial
            if not self._ranks.all(partial.is_whole):
                state.ledger = None
            tensors.synchronize(state.device)
            self._together(functools.partial(partial.read_on, fetch))
            ledger = self._newer_ledger(client, needs_digests=False)
            if set(self._ranks.gather((partial.commit_id, ledger.commit.id))) == {(ledger.commit.id,) * 2}:
                break
        else:
            return
        if not self._ranks.all(partial.is_whole and bool(ledger.digests)):
            if yields:
                self.followed, state.ledger = ledger.commit, None
                return
            ledger = self._newer_ledger(client)
        self.partial = None
        if self._ranks.all(all(part.digest() == ledger.digests[part.name] for part in state.parts)):
            state.ledger = ledger
        else:
            logger.warning(
                "Healing: the copy that followed the commits differs, so it is read again at once."
            )
            self._can_follow, state.ledger = False, None

    def _read_whole(self, client: StateClient) -> None:
        state = self._state
        digests = {part.name: part.digest() for part in state.parts}
        for passes in range(_MAX_PASSES + 1):
            additions = state.additions
            ledger = self._newer_ledger(client)
            if state.additions != additions:
                digests.update({part.name: part.digest() for part in state.parts})
            stale = [part for part in state.parts if digests[part.name] != ledger.digests[part.name]]
            if set(self._ranks.gather((ledger.commit.mark, bool(stale)))) == {(ledger.commit.mark, False)}:
                state.ledger = ledger
                return
            state.ledger = None
            if passes == _MAX_PASSES:
                return

            def read_stale() -> None:
                for part in stale:  # noqa: B023
                    self._read(client, part.block(), ledger.digests[part.name])  # noqa: B023
                    digests[part.name] = part.digest()

            self._together(read_stale)

    def _read(self, client: StateClient, block: Block, digest: str) -> None:
        """The caller checks the block against `digest`. If it is empty, each chunk is checked instead."""
        tensors.synchronize(self._state.device)
        for key in [key for key in self._done if key[0] == block.name and key[1] != digest]:
            del self._done[key]
        with self._fetching:
            client.fetch(
                block,
                self._done[block.name, digest],
                cancelled=self._is_cancelled,
                after_chunk=self._after_chunk,
                checks=not digest,
            )
        del self._done[block.name, digest]

    def _after_chunk(self) -> None:
        self._context.fault_point("heal", 0)

    def _newer_ledger(self, client: StateClient, *, needs_digests: bool = True) -> Ledger:
        ledger, ours = self._together(lambda: self._settled_ledger(client, needs_digests)), self._state.ledger
        if not self._ranks.all(ours is None or ours.commit.mark <= ledger.commit.mark):
            raise TransferError("its state is older than ours")
        self._train_the_same_weights(ledger)
        return ledger

    def _train_the_same_weights(self, ledger: Ledger) -> None:
        """Freeze and unfreeze what the donor has, so that the blocks have its layout."""
        state = self._state
        # The ranks may have asked at different steps, and must not differ in which weights have gradients.
        changes, is_same = zip(
            *self._ranks.gather((self._donors_changes, ledger.additions == state.additions)), strict=True
        )
        if any(changes):
            state.adopt_changes(merge(changes))
        if not all(is_same):
            state.ledger = None
            state.arrange(ledger.additions)
            self._done.clear()

    def _settled_ledger(self, client: StateClient, needs_digests: bool) -> Ledger:
        """The donor's ledger, once no commit is under way that would outdate it."""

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

    def _together(self, call: Callable[[], T]) -> T:
        """If it fails on one rank, it fails on all."""
        try:
            result = call()
        except TransferError as error:
            self._ranks.gather(str(error))
            raise
        if problems := [problem for problem in self._ranks.gather("") if problem]:
            raise TransferError(problems[0])
        return result
