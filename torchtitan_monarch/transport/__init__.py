"""Moves state from a donor to a joiner, as raw tensors that are checked and written straight into place.

| File | Holds |
|---|---|
| `blocks.py` | What is sent: blocks, their chunks, and the host buffer that a chunk passes through |
| `client.py`, `server.py` | The joiner's end and the donor's end |
| `wire.py` | The TCP connection between them, and the errors of a transfer |
| `rdma.py`, `verbs.py` | The optional RDMA path for the chunks' bytes |
"""

import logging
from collections.abc import Sequence

import torch

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.transport.blocks import Block, StateSource
from torchtitan_monarch.transport.client import StateClient
from torchtitan_monarch.transport.rdma import RdmaEndpoint, RdmaSender, open_endpoint
from torchtitan_monarch.transport.server import StateServer
from torchtitan_monarch.transport.wire import RdmaError, TransferError

__all__ = [
    "Block",
    "StateClient",
    "StateServer",
    "StateSource",
    "TransferError",
    "open_client",
    "open_server",
]

logger = logging.getLogger(__name__)


def _without_rdma(reason: str, settings: FaultToleranceConfig) -> str:
    """Return the reason for using TCP, unless the settings demand RDMA."""
    if settings.transport == "rdma":
        raise ConfigError(f'fault_tolerance.transport is "rdma", but {reason}. "auto" falls back to TCP.')
    return reason


def _choose_endpoint(device: torch.device, settings: FaultToleranceConfig) -> RdmaEndpoint | str:
    if settings.transport == "tcp":
        return 'fault_tolerance.transport is "tcp"'
    endpoint = open_endpoint(device)
    return _without_rdma(endpoint, settings) if isinstance(endpoint, str) else endpoint


def open_server(
    source: StateSource, *, host: str, token: str, device: torch.device, settings: FaultToleranceConfig
) -> StateServer:
    """Offer `source` on a free port of `host`, to clients that hold `token`."""
    endpoint = _choose_endpoint(device, settings)
    rdma_sender: RdmaSender | str
    if isinstance(endpoint, str):
        rdma_sender = endpoint
    else:
        try:
            rdma_sender = RdmaSender(endpoint, settings.num_streams)
            logger.info("State is offered over RDMA: %s.", endpoint.description)
        except RdmaError as error:
            rdma_sender = _without_rdma(str(error), settings)
    if isinstance(rdma_sender, str):
        logger.info("State is offered over TCP: %s.", rdma_sender)
    return StateServer(
        source,
        host=host,
        token=token,
        device=device,
        num_streams=settings.num_streams,
        rdma_sender=rdma_sender,
    )


def open_client(
    address: str,
    *,
    token: str,
    device: torch.device,
    settings: FaultToleranceConfig,
    helpers: Sequence[str] = (),
) -> StateClient:
    """Make a client of the donor at `address`, whose load `helpers` share. It connects when first used."""
    return StateClient(
        address,
        token=token,
        device=device,
        num_streams=settings.num_streams,
        endpoint=_choose_endpoint(device, settings),
        may_fall_back=settings.transport == "auto",
        helpers=helpers,
    )
