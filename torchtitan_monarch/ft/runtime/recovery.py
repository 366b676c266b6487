"""A joiner's fetch. It runs while the donors go on training, and they never wait for it."""

import functools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.protocol.ledger import Ledger
from torchtitan_monarch.ft.runtime.ranks import Ranks
from torchtitan_monarch.ft.runtime.threads import AbandonedError, Stopwatch, in_background, result_unless
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.shared import SharedState
from torchtitan_monarch.supervision import Donor, Supervisor
from torchtitan_monarch.transport import Block, StateClient, TransferError, open_client

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.02
_MAX_PASSES = 3
_DIGESTS_TIMEOUT_SECONDS = 2.0


class Fetcher:
    """Serves one rejoin, over as many donors and passes as that takes."""

    def __init__(
        self,
        supervisor: Supervisor,
        state: SharedState,
        ranks: Ranks,
        settings: FaultToleranceConfig,
        reason: str,
    ) -> None:
        self._supervisor = supervisor
        self._state = state
        self._ranks = ranks
        self._settings = settings
        # Chunks in place, by block and version. Any donor can supply the rest.
        self._done: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
        self._reason = reason
        # With per-step sync the optimizer is shared state. A replica that only missed a commit keeps its own.
        self._has_inner = state.is_per_step or reason == "stale"
        self._fetching = Stopwatch()
        self._num_bytes = 0
        self._is_reported = False
        self.num_fetches = 0
        self.has_written = reason != "restart"
        """The tensors are no longer as the seed made them."""

    def fetch(self, donors: Sequence[Donor]) -> bool:
        """Try the donors in turn. False if none of them could be read.

        True does not promise a whole state: the donor may commit faster than we can follow.
        """
        for donor in donors:
            client = open_client(
                donor.addresses[self._ranks.rank],
                token=self._supervisor.token,
                device=self._state.device,
                settings=self._settings,
            )
            try:
                self._fetch_from(donor, client)
            except TransferError as error:
                logger.warning("Could not heal from replica %d: %s", donor.member.slot, error)
                continue
            finally:
                self._num_bytes += client.bytes_received
                self.has_written |= not self._ranks.all(client.bytes_received == 0)
            self.num_fetches += 1
            self._report(donor, client)
            return True
        return False

    def _report(self, donor: Donor, client: StateClient) -> None:
        if self._state.ledger is None or self._is_reported:
            return
        self._is_reported = True
        num_bytes = sum(self._ranks.gather(self._num_bytes))
        if self._ranks.rank == 0:
            self._supervisor.emit(
                "replica_rejoined",
                step=self._state.ledger.step,
                donor=donor.member.slot,
                transport=client.transport,
                bytes=num_bytes,
                seconds=self._fetching.seconds,
                reason=self._reason,
            )

    def _fetch_from(self, donor: Donor, client: StateClient) -> None:
        state = self._state
        if not self._has_inner:
            self._together(lambda: self._read(donor, client, state.inner.block(), ""))
            if not self._ranks.all(state.inner.is_finite()):  # The donor is about to find out too.
                state.inner.clear()
            self._has_inner = True
        digests = {part.name: part.digest() for part in state.parts}
        for passes in range(_MAX_PASSES + 1):
            ledger = self._together(functools.partial(self._settled_ledger, donor, client))
            if not self._ranks.all(state.ledger is None or state.ledger.index <= ledger.index):
                raise TransferError("its state is older than ours")
            stale = [part for part in state.parts if digests[part.name] != ledger.digests[part.name]]
            if set(self._ranks.gather((ledger.index, bool(stale)))) == {(ledger.index, False)}:
                state.ledger = ledger
                return
            state.ledger = None
            if passes == _MAX_PASSES:
                return

            def read_stale() -> None:
                for part in stale:  # noqa: B023
                    self._read(donor, client, part.block(), ledger.digests[part.name])  # noqa: B023
                    digests[part.name] = part.digest()

            self._together(read_stale)

    def _read(self, donor: Donor, client: StateClient, block: Block, version: str) -> None:
        tensors.synchronize(self._state.device)
        for key in [key for key in self._done if key[0] == block.name and key[1] != version]:
            del self._done[key]
        with self._fetching:
            client.fetch(
                block,
                self._done[block.name, version],
                cancelled=lambda: self._supervisor.view().is_dead(donor.member),
                after_chunk=lambda: self._supervisor.reach("heal", 0),
            )
        del self._done[block.name, version]

    def _settled_ledger(self, donor: Donor, client: StateClient) -> Ledger:
        """The donor's ledger, once no commit is under way that would outdate it."""

        def is_dead() -> str | None:
            return "it died" if self._supervisor.view().is_dead(donor.member) else None

        deadline = time.monotonic() + _DIGESTS_TIMEOUT_SECONDS
        while True:
            try:
                manifest = result_unless(in_background("manifest", client.manifest), is_dead)
            except AbandonedError as error:
                raise TransferError(str(error)) from error
            ledger = Ledger.from_json(manifest["ledger"])
            if manifest["is_committing"]:
                deadline = time.monotonic() + _DIGESTS_TIMEOUT_SECONDS
            elif ledger.digests:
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
