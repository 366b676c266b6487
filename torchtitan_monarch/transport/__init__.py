"""Moves state from a donor to a joiner: raw tensors, checked, straight into place."""

import logging
from collections.abc import Sequence

import torch

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.transport.blocks import Block, StateSource
from torchtitan_monarch.transport.client import StateClient
from torchtitan_monarch.transport.errors import RdmaError, TransferError
from torchtitan_monarch.transport.rdma import RdmaEndpoint, RdmaSender, open_endpoint
from torchtitan_monarch.transport.server import StateServer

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
    try:
        rdma_sender = endpoint if isinstance(endpoint, str) else RdmaSender(endpoint, settings.num_streams)
    except RdmaError as error:
        endpoint = rdma_sender = _without_rdma(str(error), settings)
    if isinstance(endpoint, str):
        logger.info("State is offered over TCP: %s.", endpoint)
    else:
        logger.info("State is offered over RDMA: %s.", endpoint.description)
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
    """A client of the donor at `address`, whose load `helpers` share. It connects when first used."""
    return StateClient(
        address,
        token=token,
        device=device,
        num_streams=settings.num_streams,
        endpoint=_choose_endpoint(device, settings),
        may_fall_back=settings.transport == "auto",
        helpers=helpers,
    )
