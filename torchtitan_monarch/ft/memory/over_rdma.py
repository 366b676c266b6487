"""Moves a part's bytes with `transport/`, on hosts that have RDMA. Only there does a store import torch."""

from collections.abc import Callable, Mapping

import msgspec
import torch

from torchtitan_monarch import transport
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.memory import wire
from torchtitan_monarch.ft.memory.parts import CopyStoreError, HeldPart
from torchtitan_monarch.ft.memory.wire import TransferTerms
from torchtitan_monarch.ft.protocol.memory import RankCopy
from torchtitan_monarch.transport import Block, StateServer, TransferError, blocks

_CPU = torch.device("cpu")


def _settings(terms: TransferTerms) -> FaultToleranceConfig:
    return FaultToleranceConfig(transport=terms.transport, num_streams=terms.num_streams)


def _block(request: wire.ReadBytes, memory: memoryview) -> Block:
    """A block's name is the request for its bytes."""
    return Block(msgspec.json.encode(request).decode(), [[torch.frombuffer(memory, dtype=torch.uint8)]])


class _PartSource:
    """Implements `StateSource` for a store's parts. A reader finds out for itself if one was overwritten."""

    def __init__(self, find: Callable[[RankCopy], HeldPart]) -> None:
        self._find = find

    def manifest(self) -> Mapping[str, object]:
        return {}

    def block(self, name: str) -> Block:
        request = msgspec.json.decode(name, type=wire.ReadBytes)
        try:
            memory = self._find(request.part).memory
        except CopyStoreError as error:
            raise TransferError(str(error)) from error
        return _block(request, memory[request.offset : request.offset + request.num_bytes])

    def before_chunk(self) -> None:
        pass

    def is_due(self) -> bool:
        return False

    def version(self) -> str:
        return ""


def open_server(find: Callable[[RankCopy], HeldPart], host: str, terms: TransferTerms) -> StateServer:
    """Offer the parts that `find` returns. Only a store's own process calls this."""
    torch.set_num_threads(1)  # The host's cores are for training.
    try:
        return transport.open_server(
            _PartSource(find), host=host, token=terms.secret, device=_CPU, settings=_settings(terms)
        )
    except ConfigError as error:
        raise CopyStoreError(str(error)) from error


def fetch(
    server: str,
    part: RankCopy,
    into: memoryview,
    offset: int,
    terms: TransferTerms,
    cancelled: Callable[[], bool],
    on_progress: Callable[[int], None],
) -> str:
    """Do as `transfer.fetch` does, from the state server at that address. Return "rdma" or "tcp"."""
    block = _block(wire.ReadBytes(part, offset, len(into)), into)
    try:
        client = transport.open_client(server, token=terms.secret, device=_CPU, settings=_settings(terms))
        client.fetch(block, set(), cancelled=cancelled, after_chunk=lambda: on_progress(blocks.CHUNK_BYTES))
    except (ConfigError, TransferError) as error:
        raise CopyStoreError(str(error)) from error
    return client.transport
