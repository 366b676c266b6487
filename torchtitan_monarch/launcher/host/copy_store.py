"""Under a controller, a host's copy store runs in its Monarch worker, which lives as long as the lease."""

import os
import socket
from typing import TYPE_CHECKING

from torchtitan_monarch import background
from torchtitan_monarch.ft.memory import client
from torchtitan_monarch.ft.memory.client import CopyStoreClient
from torchtitan_monarch.ft.memory.server import CopyStoreServer
from torchtitan_monarch.ft.memory.wire import RankPlace, StoreTerms, TransferTerms
from torchtitan_monarch.launcher.host.pid_folder import PidFolder

if TYPE_CHECKING:
    from torchtitan_monarch.launcher.job import Job
    from torchtitan_monarch.launcher.schedulers.base import LeasedHost


def _socket_path() -> str:
    return str(PidFolder.of(os.environ).folder / "copies")


def serve() -> CopyStoreServer:
    """In the worker, listen in the host's private folder."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(_socket_path())
    listener.listen(socket.SOMAXCONN)
    server = CopyStoreServer(listener)
    background.on_warning = server.warn
    return server


def store_name(lease: str) -> str:
    """Return the name by which the roster knows the store of a leased host."""
    return f"{lease}-store"


def terms_of(job: "Job", leased: "LeasedHost", controller: str) -> StoreTerms:
    """In the controller, return what a host's agent passes to `introduce`."""
    settings = job.fault_tolerance
    return StoreTerms(
        job=job.id,
        name=store_name(leased.name),
        host=leased.host,
        rack=leased.rack or "",
        roster=controller,
        roster_secret=job.token,
        transfers=TransferTerms.of(job.token, settings),
        interface=settings.interface,
    )


def introduce(terms: StoreTerms) -> None:
    """In an agent, tell the store which job it serves. That does not wait, and can be repeated."""
    client.introduce(_socket_path(), terms)


def attach(job: "Job", rank: int) -> CopyStoreClient:
    """In a rank, connect to its host's store."""
    monarch = job.monarch
    num_on_machine = monarch.procs_per_host
    if monarch.scheduler == "local":
        num_on_machine = job.num_allocations * job.num_ranks
    place = RankPlace(rank, rank % monarch.procs_per_host, monarch.procs_per_host, num_on_machine)
    return CopyStoreClient(_socket_path(), place, TransferTerms.of(job.token, job.fault_tolerance))
