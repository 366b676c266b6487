"""The streams on which a GPU copies to the host beside training, and the spare memory that hides the copy."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

PIECE_BYTES = 1 << 26
"""A copy of the trainer's own, such as that of a norm, waits for about this much of a memory copy."""

# A stall of up to this long leaves copies frequent enough, and is not worth any device memory.
_ALLOWED_STALL_SECONDS = 0.02
# The stash leaves this share of the device's memory free, and at least as much as it takes.
_FREE_SHARE = 0.1

# The hash kernel takes about as long for this much as for one piece, and holds up the trainer's kernels.
_WINDOW_BYTES = 8 * PIECE_BYTES

Move = tuple[torch.Tensor, torch.Tensor]
"""A place in host memory, and the values on the device that are to go there."""


class CopyLanes:
    """The lanes carry one rank's memory copies to the host. They last as long as the rank.

    A GPU's copy engine stays with one stream for as long as that has copies queued, so the trainer's own
    would wait for a whole memory copy. A tiny kernel after each piece makes the engine look at other streams.
    That kernel may wait for the trainer's, so there are two lanes, and each fills the other's gaps.

    If a step's passes are too short to hide the copy, the rest is first copied within the device, which is a
    hundred times as fast. This **stash** takes only memory that training has left free. Between two copies it
    is in the allocator's cache, from which training can take it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._streams = [torch.cuda.Stream(device, priority=-1) for _ in range(2)]
        self._ticks = [torch.zeros(1, device=device).add_(1) for _ in self._streams]
        self._wanted_bytes = 0
        self._stash_bytes = 0
        self._most_bytes = math.inf

    def send(self, moves: Sequence[Move], after: torch.cuda.Event) -> None:
        """Queue the moves, to begin after that event."""
        shares: list[list[Move]] = [[] for _ in self._streams]
        loads = [0] * len(shares)
        for move in moves:
            lane = loads.index(min(loads))
            shares[lane].append(move)
            loads[lane] += move[0].nbytes
        for stream, tick, share in zip(self._streams, self._ticks, shares, strict=True):
            stream.wait_event(after)
            unbroken_bytes = 0
            with torch.cuda.stream(stream):
                for home, values in share:
                    home.copy_(values, non_blocking=True)
                    unbroken_bytes += home.nbytes
                    if unbroken_bytes >= PIECE_BYTES // 2:
                        tick.add_(1)
                        unbroken_bytes = 0
        first, second = self._streams
        first.wait_stream(second)

    def behind_moves(self) -> AbstractContextManager[object]:
        """Return a context whose work on the device follows all the moves so far."""
        return torch.cuda.stream(self._streams[0])

    def begin(self, candidates: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Begin a copy, and return room for as many of the first candidates as the stash takes.

        The caller keeps that room until the moves out of it are over.
        """
        if not self._streams[0].query():  # An urgent copy follows one whose stash may go to the same buffer.
            torch.cuda.current_stream(self.device).wait_stream(self._streams[0])
            return []
        if not self._wanted_bytes:
            return []
        room_bytes = min(self._wanted_bytes, self._spare_bytes())
        stash: list[torch.Tensor] = []
        # The allocator keeps each stream's blocks apart, so the stash splits none that a step needs.
        with torch.cuda.stream(self._streams[0]):
            for values in candidates:
                room_bytes -= values.nbytes
                if room_bytes < 0:
                    break
                try:
                    stash.append(torch.empty_like(values))
                except torch.OutOfMemoryError:  # The process may have a limit of its own.
                    self._most_bytes = sum(each.nbytes for each in stash)
                    break
        self._stash_bytes = sum(each.nbytes for each in stash)
        return stash

    def learn(self, stall_seconds: float, bytes_per_second: float) -> float:
        """Let the stash grow by what the optimizer has waited for. Return the next copy's likely stall."""
        if stall_seconds <= _ALLOWED_STALL_SECONDS or not bytes_per_second:
            return stall_seconds
        late_bytes = int(stall_seconds * bytes_per_second)
        self._wanted_bytes = min(self._stash_bytes + late_bytes, self._spare_bytes())
        return stall_seconds - (self._wanted_bytes - self._stash_bytes) / bytes_per_second

    def _spare_bytes(self) -> int:
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        free_bytes += self._stash_bytes
        return max(0, int(min(self._most_bytes, free_bytes / 2, free_bytes - _FREE_SHARE * total_bytes)))


def hash_rows_on_device(rows: torch.Tensor, device: torch.device) -> bytes:
    """Return the hash of each row of bytes in host memory, which this thread's stream reads in pieces."""
    from torchtitan_monarch.ft.state.digest_kernel import hash_rows

    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    window_bytes = _WINDOW_BYTES if free_bytes > _FREE_SHARE * total_bytes else PIECE_BYTES
    window = torch.empty(min(window_bytes, len(rows)), dtype=torch.uint8, device=device)
    tick = torch.zeros(1, device=device)
    hashes = []
    for table in rows.split(len(window)):
        staged = window[: len(table)]
        for room, piece in zip(staged.split(PIECE_BYTES), table.split(PIECE_BYTES), strict=True):
            room.copy_(piece, non_blocking=True)
            tick.add_(1)
        hashes.append(hash_rows([staged], device).view(torch.uint8))
    joined = torch.cat(hashes)
    # A copy to pageable memory would wait inside the driver, where it can hold up other threads' calls.
    torch.cuda.current_stream(device).synchronize()
    return joined.cpu().numpy().tobytes()
