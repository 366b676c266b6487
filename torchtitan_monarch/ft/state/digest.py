"""A digest of tensors' bits that is the same on every device, and runs at the speed of its memory."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash

from torchtitan_monarch.ft.protocol.hashing import NOT_FINITE
from torchtitan_monarch.ft.state.tensors import HostCopy

DIGEST_VERSION = 2
"""Digests of different versions cannot be compared. Version 1 summed rows, and so missed a swap."""

ROW_BYTES = 1 << 17
"""Each row is hashed by itself with XXH3, so that a GPU or many threads can share the work."""

# Enough work to pay for a thread.
_ROWS_PER_TASK = 64


def digest(tensors: Iterable[torch.Tensor], device: torch.device) -> str:
    """Return a hash of contiguous tensors, computed on `device`. It guards against faults, not attackers.

    It depends on every bit, on its position, and on where each tensor ends. Empty tensors do not count.
    On a CPU it takes the GIL again after each row, so it is slow beside a thread that runs only Python.
    """
    return PendingDigest(tensors, device).result()


class PendingDigest:
    """A `digest` whose work on a GPU is only queued. Work that is queued later may change the tensors."""

    def __init__(self, tensors: Iterable[torch.Tensor], device: torch.device) -> None:
        raws = [tensor.detach().view(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]
        tables = [raw[: len(raw) - len(raw) % ROW_BYTES] for raw in raws if len(raw) >= ROW_BYTES]
        self._tails = [raw[len(raw) - len(raw) % ROW_BYTES :] for raw in raws if len(raw) % ROW_BYTES]
        self._hasher = xxhash.xxh3_64(repr([len(raw) for raw in raws]).encode())
        self._from_gpu: HostCopy | None = None
        if device.type == "cpu":
            self._hasher.update(hash_rows_on_host([table.cpu() for table in tables]))
            self._tails = _to_host(self._tails)
            return
        from torchtitan_monarch.ft.state.digest_kernel import hash_rows

        row_hashes = hash_rows(tables, device).view(torch.uint8)
        self._from_gpu = HostCopy(torch.cat([row_hashes, *(tail for tail in self._tails if not tail.is_cpu)]))

    def result(self) -> str:
        """Wait for the GPU's part. Tensors in host memory must not have changed before this call."""
        hasher = self._hasher.copy()
        tails = self._tails
        if self._from_gpu is not None:
            # This also waits for any copy from the GPU into an offloaded tensor, whose tail is read next.
            copied = self._from_gpu.tensor()
            sizes = [len(tail) for tail in tails if not tail.is_cpu]
            pieces = iter(copied.split([len(copied) - sum(sizes), *sizes]))
            hasher.update(next(pieces).numpy().data)
            tails = [tail if tail.is_cpu else next(pieces) for tail in tails]
        for tail in tails:
            hasher.update(tail.numpy().data)
        return hasher.hexdigest()


class PendingMarkedDigest(PendingDigest):
    """This digest begins with `NOT_FINITE` if any of `weights` is not finite."""

    def __init__(
        self, tensors: Iterable[torch.Tensor], device: torch.device, weights: Iterable[torch.Tensor]
    ) -> None:
        super().__init__(tensors, device)
        floats = [weight.detach() for weight in weights if weight.numel() and weight.is_floating_point()]
        self._largest = HostCopy(torch.nn.utils.get_total_norm(floats, math.inf))

    def result(self) -> str:
        mark = "" if math.isfinite(self._largest.value()) else NOT_FINITE
        return mark + super().result()


class PiecewiseDigest:
    """Computes the `digest` that some tensors will have, from new contents that are never all in memory."""

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        self._device = device
        self._sizes = [tensor.nbytes for tensor in tensors]
        self._row_hashes: dict[int, list[torch.Tensor]] = {id(tensor): [] for tensor in tensors}
        self._tails: dict[int, torch.Tensor] = {}

    def add(self, tensors: Sequence[torch.Tensor], pieces: Sequence[torch.Tensor]) -> None:
        """Take the next piece of each of these tensors. Only a tensor's last piece may end within a row."""
        for tensor, piece in zip(tensors, pieces, strict=True):
            raw = piece.view(torch.uint8)
            table, tail = raw.tensor_split([len(raw) - len(raw) % ROW_BYTES])
            if len(table):
                self._row_hashes[id(tensor)].append(self._hash_rows(table))
            if len(tail):
                self._tails[id(tensor)] = tail.clone()

    def hexdigest(self) -> str:
        row_hashes = [hashes for pieces in self._row_hashes.values() for hashes in pieces]
        tails = [self._tails[key] for key in self._row_hashes if key in self._tails]
        hasher = xxhash.xxh3_64(repr(self._sizes).encode())
        for raw in _to_host([*row_hashes, *tails]):
            hasher.update(raw.numpy().data)
        return hasher.hexdigest()

    def _hash_rows(self, table: torch.Tensor) -> torch.Tensor:
        if self._device.type == "cpu":
            return torch.frombuffer(bytearray(hash_rows_on_host([table])), dtype=torch.uint8)
        from torchtitan_monarch.ft.state.digest_kernel import hash_rows

        return hash_rows([table], self._device).view(torch.uint8)


def hash_rows_on_host(tables: Sequence[torch.Tensor]) -> bytes:
    """Return each row's XXH3, as 8 little-endian bytes. A table is the bytes of a whole number of rows."""
    views = [table.numpy().data for table in tables]
    step = _ROWS_PER_TASK * ROW_BYTES
    tasks = [view[start : start + step] for view in views for start in range(0, len(view), step)]
    num_threads = min(torch.get_num_threads(), sum(map(len, views)) // step)
    if num_threads < 2:
        return b"".join(map(_hash_each_row, tasks))
    with ThreadPoolExecutor(num_threads, "digest") as pool:
        return b"".join(pool.map(_hash_each_row, tasks))


def _hash_each_row(rows: memoryview) -> bytes:
    starts = range(0, len(rows), ROW_BYTES)
    return b"".join(xxhash.xxh3_64_digest(rows[start : start + ROW_BYTES])[::-1] for start in starts)


def _to_host(tails: list[torch.Tensor]) -> list[torch.Tensor]:
    """Make one copy for all the tails that are on the GPU, since each copy waits for the GPU."""
    on_gpu = [tail for tail in tails if not tail.is_cpu]
    copies = iter(torch.cat(on_gpu).cpu().split([len(tail) for tail in on_gpu]) if on_gpu else ())
    return [tail if tail.is_cpu else next(copies) for tail in tails]
