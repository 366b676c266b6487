"""A rendezvous store that listens on one address, on a port that nothing else can take first."""

import os

from torch.distributed import TCPStore

from torchtitan_monarch import net

_served: list[TCPStore] = []


def serve_store(host: str, port: int, listener: int) -> TCPStore:
    """Serve a store on a socket that is listening already."""
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)


def open_store(host: str) -> TCPStore:
    """Serve a store on a free port of this address."""
    listener = net.listen(host)
    return serve_store(host, listener.getsockname()[1], listener.detach())


def meet_at(address: str, listener: int, rank: int, size: int, local_rank: int) -> None:
    """Do what torchrun would. Rank 0 serves the rendezvous on `listener`, its socket at `address`."""
    host, port = net.split_address(address)
    if rank == 0:
        _served.append(serve_store(host, port, listener))
    else:
        os.close(listener)
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_RANK=str(local_rank),
        MASTER_ADDR=host,
        MASTER_PORT=str(port),
        # Rank 0 then connects to that store, instead of opening one on every interface.
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
