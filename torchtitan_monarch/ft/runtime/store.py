"""A rendezvous store that listens on one address, on a port that nothing else can take first."""

from torch.distributed import TCPStore

from torchtitan_monarch import net


def serve_store(host: str, port: int, listener: int) -> TCPStore:
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)


def open_store(host: str) -> TCPStore:
    listener = net.listen(host)
    return serve_store(host, listener.getsockname()[1], listener.detach())
