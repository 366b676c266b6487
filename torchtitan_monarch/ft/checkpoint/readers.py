"""Only a few replicas read what a job starts from. The others take it from them.

That is a checkpoint, the recipe's initial one, or a pretrained model.
"""

import time
from collections.abc import Sequence
from typing import Literal

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.ft.checkpoint.context import Context
from torchtitan_monarch.ft.protocol.messages import Donor, Start
from torchtitan_monarch.ft.protocol.replica.effects import FetchState
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.ft.replica.donor import IDLE_SECONDS
from torchtitan_monarch.ft.replica.healing import Fetcher
from torchtitan_monarch.transport import StateClient, TransferError, open_client

_POLL_SECONDS = 0.2
_NUM_DONORS = 3


def take_from_readers(
    c: Context, ranks: Ranks, start: Start, settings: FaultToleranceConfig, *, with_optimizer: bool = True
) -> bool:
    """Fetch the state that the readers load. Return False if this replica has to load it itself."""
    slot = c.progress.slot
    if not start.readers or any(reader.member.slot == slot for reader in start.readers):
        return False
    first = slot % len(start.readers)
    readers = start.readers[first:] + start.readers[:first]

    def client_of(reader: Donor) -> StateClient:
        address = reader.addresses[ranks.rank]
        return open_client(address, token=c.context.token, device=c.state.device, settings=settings)

    ready = await_reader([client_of(reader) for reader in readers], ranks, settings.outage_timeout_seconds)
    if ready is None:
        return False
    fetch = FetchState(0, readers[ready:][:_NUM_DONORS], "restart")
    Fetcher(c.context, c.state, ranks, settings, None).fetch(fetch, lambda: False)
    ledger = c.state.ledger
    if ledger is None or ledger.commit.id != start.id:
        c.state.ledger = None
        c.state.inner.clear()
        return False
    if not with_optimizer:  # The reader may have taken steps since.
        c.state.inner.clear()
    c.state.weights_to_anchors()
    c.progress.return_to(ledger)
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
        if IDLE_SECONDS not in manifest:
            return "loaded"
        # A reader may have stood idle for long before the job could start.
        idle_seconds = min(manifest[IDLE_SECONDS], time.monotonic() - began)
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
