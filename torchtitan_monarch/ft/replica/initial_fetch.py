"""Lets a large job start without every replica reading the storage.

Only a few replicas, the readers, load the checkpoint, the recipe's initial checkpoint or the pretrained
model. The others wait for a reader, and then fetch its state as a joiner would.
"""

import time
from collections.abc import Sequence
from typing import Literal

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.protocol.messages import Donor, Start
from torchtitan_monarch.ft.protocol.replica.effects import FetchState
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.donor import IDLE_SECONDS
from torchtitan_monarch.ft.replica.healing import Fetcher
from torchtitan_monarch.ft.replica.interfaces import RankContext
from torchtitan_monarch.ft.replica.progress import Progress
from torchtitan_monarch.transport import StateClient, TransferError, open_client

_POLL_SECONDS = 0.2
_NUM_DONORS = 3


class InitialFetch:
    """Takes an epoch's first state from the readers, when a restore asks for that on the training thread."""

    def __init__(
        self, context: RankContext, state: SharedState, progress: Progress, settings: FaultToleranceConfig
    ) -> None:
        self._context = context
        self._state = state
        self._progress = progress
        self._settings = settings

    def take_from_readers(self, ranks: Ranks, start: Start, *, with_optimizer: bool) -> bool:
        """Fetch the state that the readers load. Return False if this replica has to load it itself."""
        state = self._state
        slot = self._progress.slot
        if not start.readers or any(reader.member.slot == slot for reader in start.readers):
            return False
        first = slot % len(start.readers)
        readers = start.readers[first:] + start.readers[:first]

        def client_of(reader: Donor) -> StateClient:
            address = reader.addresses[ranks.rank]
            return open_client(
                address, token=self._context.token, device=state.device, settings=self._settings
            )

        clients = [client_of(reader) for reader in readers]
        ready = await_reader(clients, ranks, self._settings.outage_timeout_seconds)
        if ready is None:
            return False
        fetch = FetchState(0, readers[ready:][:_NUM_DONORS], "restart")
        Fetcher(self._context, state, ranks, self._settings, None).fetch(fetch, lambda: False)
        ledger = state.ledger
        if ledger is None or ledger.commit.id != start.id:
            state.drop_ledger()
            state.inner.clear()
            return False
        state.restore_committed_weights()
        if not with_optimizer:  # The reader may have taken steps since.
            state.inner.clear()
            state.inner.averages.restart()
        self._progress.return_to(ledger)
        return True


def await_reader(clients: Sequence[StateClient], ranks: Ranks, patience_seconds: float) -> int | None:
    """Wait for the readers in turn, and return the index of the first that has loaded the state.

    A reader is waited for as long as any of its ranks keeps reading. It is passed over when it cannot be
    reached, or has read nothing for `patience_seconds`.
    """
    began = time.monotonic()

    def ask(client: StateClient) -> Literal["loaded", "reading", "idle", "unreachable"]:
        try:
            manifest = client.manifest()
        except TransferError:
            return "unreachable"
        reported = manifest.get(IDLE_SECONDS)
        if not isinstance(reported, int | float):
            return "loaded"
        # A reader may have stood idle for long before the job could start.
        idle_seconds = min(reported, time.monotonic() - began)
        return "reading" if idle_seconds < patience_seconds else "idle"

    for index, client in enumerate(clients):
        while True:
            answers = set(ranks.gather(ask(client)))
            if answers == {"loaded"}:
                return index
            if "unreachable" in answers or "reading" not in answers:
                break
            time.sleep(_POLL_SECONDS)
    return None
