"""The speed of a state transfer between idle processes, beside that of bare sockets.

The baseline moves the same chunks from device to device over as many connections, and checks nothing.
The inner optimizer travels with checksums. The rest travels without, since a digest checks it afterwards.
The default size is that of Llama 3 1B's state. `recovery.py` measures a donor that trains meanwhile.
"""

import argparse
import multiprocessing
import socket
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import torch
from runs import print_table

from torchtitan_monarch import net
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.transport import Block, open_client, open_server
from torchtitan_monarch.transport.blocks import chunk_bytes, staging_pool

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
NUM_WEIGHTS = 150


def make_block(gigabytes: float, fill: Callable[..., torch.Tensor]) -> Block:
    """Shaped as AdamW's moments are."""
    length = int(gigabytes * 1e9 / NUM_WEIGHTS / 8)
    groups = []
    for _ in range(NUM_WEIGHTS):
        groups += [[fill(length, device=DEVICE), fill(length, device=DEVICE)], [fill(1, device=DEVICE)]]
    return Block("state", groups, torch.zeros((), dtype=torch.int64, device=DEVICE))


class Donor:
    def __init__(self, block: Block) -> None:
        self._block = block

    def manifest(self) -> dict[str, Any]:
        return {}

    def block(self, name: str) -> Block:
        return self._block

    def before_chunk(self) -> None:
        pass

    def is_due(self) -> bool:
        return False

    def version(self) -> str:
        return ""


def donate(gigabytes: float, num_streams: int, pipe: Connection) -> None:
    block = make_block(gigabytes, torch.rand)
    settings = FaultToleranceConfig(num_streams=num_streams)
    server = open_server(Donor(block), host=net.LOOPBACK, token="", device=DEVICE, settings=settings)
    listener = net.listen(net.LOOPBACK)
    pipe.send((server.address, listener.getsockname()[1]))

    def send_bare(sock: socket.socket) -> None:
        with sock, staging_pool(DEVICE).borrow() as staging:
            for index in range(sock.recv(1)[0], block.num_chunks, sock.recv(1)[0]):
                staging.read(chunk := block.chunk(index), None)
                sock.sendall(staging.memory[: chunk_bytes(chunk)])

    while True:
        threading.Thread(target=send_bare, args=(listener.accept()[0],), daemon=True).start()


def fetch_bare(block: Block, port: int, num_streams: int) -> None:
    def receive(first: int) -> None:
        with socket.create_connection((net.LOOPBACK, port)) as sock, staging_pool(DEVICE).borrow() as staging:
            sock.sendall(bytes([first, num_streams]))
            for index in range(first, block.num_chunks, num_streams):
                memory = staging.memory[: chunk_bytes(chunk := block.chunk(index))]
                while memory:
                    memory = memory[sock.recv_into(memory, 0, socket.MSG_WAITALL) or len(memory) :]
                staging.write(chunk)

    with ThreadPoolExecutor(num_streams) as pool:
        list(pool.map(receive, range(num_streams)))


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--gigabytes", type=float, default=19.8)
    arguments.add_argument("--streams", type=int, nargs="+", default=[8])
    arguments.add_argument("--donors", type=int, default=2)
    arguments.add_argument("--turns", type=int, default=3)
    options = arguments.parse_args()
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    for _ in range(options.donors):
        context.Process(
            target=donate, args=(options.gigabytes, max(options.streams), theirs), daemon=True
        ).start()
    block = make_block(options.gigabytes, torch.zeros)
    staging_pool(DEVICE).reserve(max(options.streams))  # As a replica's own server has.
    (address, port), *others = (ours.recv() for _ in range(options.donors))

    def fetch(num_streams: int, helpers: list[str], checks: bool = False) -> None:
        settings = FaultToleranceConfig(num_streams=num_streams)
        open_client(address, token="", device=DEVICE, settings=settings, helpers=helpers).fetch(
            block, set(), checks=checks
        )

    ways: dict[str, Callable[[int], None]] = {
        "With checksums": lambda count: fetch(count, [], checks=True),
        "Without": lambda count: fetch(count, []),
        f"Without, {options.donors} donors": lambda count: fetch(count, [each for each, _ in others]),
        "Bare sockets": lambda count: fetch_bare(block, port, count),
    }
    rates: dict[tuple[str, int], list[float]] = {}
    for count in options.streams:
        for _ in range(options.turns):
            for name, way in ways.items():
                started = time.monotonic()
                way(count)
                rates.setdefault((name, count), []).append(options.gigabytes / (time.monotonic() - started))

    def describe(values: list[float]) -> str:
        return f"{statistics.median(values):.1f} GB/s ({min(values):.1f} to {max(values):.1f})"

    print_table({way: {f"{n} streams": describe(rates[way, n]) for n in options.streams} for way in ways})


if __name__ == "__main__":
    main()
