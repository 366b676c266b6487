"""Moves state from a donor to a joiner: raw tensors, checked, straight into place."""

import torch

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.transport.blocks import Block, Source, TransferError
from torchtitan_monarch.transport.client import StateClient
from torchtitan_monarch.transport.server import StateServer

__all__ = ["Block", "Source", "StateClient", "StateServer", "TransferError", "open_client", "open_server"]


def open_server(
    source: Source, *, host: str, token: str, device: torch.device, settings: FaultToleranceConfig
) -> StateServer:
    """Offer `source` on a free port of `host`, to clients that hold `token`."""
    return StateServer(source, host=host, token=token, device=device, num_streams=settings.num_streams)


def open_client(
    address: str, *, token: str, device: torch.device, settings: FaultToleranceConfig
) -> StateClient:
    """A client of the donor at `address`. It connects when first used."""
    return StateClient(address, token=token, device=device, num_streams=settings.num_streams)
