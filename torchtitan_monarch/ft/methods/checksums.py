"""A replica's own check that no bit of its weights or optimizer has flipped between two steps."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

_WORDS = 1 << 32


class BitChecksums:
    """Checksums find a flipped bit, by summing the tensors' bits after a commit and again before the next.

    With a sync at every step there are no anchors, and digests are too slow for every step. Two replicas
    whose digests differ cannot tell which is right, so each must be able to find its own flip.

    A recipe may change its weights between two steps, as when it clamps them. So only the trace of a flip
    fails the check: one tensor's sum has moved by a power of two, and nothing has changed that tensor before.
    Any other difference is left to the digests.

    The tensors are read twice a step. On a GPU that runs on a stream of its own, beside the step's work. The
    training thread, or a rescue in its place, makes all calls. Any thread may call `finish_comparison`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None if device.type == "cpu" else torch.cuda.Stream(device)
        self._step: int | None = None
        self._words: list[torch.Tensor] = []
        self._pieces = torch.empty(0)
        """On a GPU, the table from which one kernel sums all the tensors."""

        self._sums = torch.empty(0)
        self._edited: set[int] = set()
        """The addresses of the tensors that the recipe has been seen to change."""

        if self._stream is not None:  # This compiles the kernel, which no peer should have to wait for.
            self.cover([torch.zeros(2, device=device)])
            self.record(0)
            self.cover([])

    @property
    def is_empty(self) -> bool:
        return not self._words

    def cover(self, flats: Sequence[torch.Tensor]) -> None:
        """Name the flat tensors that `record` sums from now on."""
        if self._stream is not None:  # The last tensors may be freed now.
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        on_device = (flat for flat in flats if flat.device.type == self._device.type)
        self._words = [words for words in map(_as_words, on_device) if words is not None]
        self._step = None
        if self._words and self._stream is not None:
            from torchtitan_monarch.ft.methods import checksum_kernel

            with self._on_stream():
                self._pieces = checksum_kernel.pieces_of(self._words, self._device)

    def record(self, step: int) -> None:
        """Sum the tensors, and keep the sums as the record of `step`."""
        if not self._words:
            return
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self._sums = self._add_up()
        self._step = step

    def begin_comparison(self, step: int) -> torch.Tensor | None:
        """Return the sums' differences from their record, or None if that step has no record."""
        if step != self._step:
            return None
        sums = self._add_up()
        with self._on_stream():
            return sums - self._sums

    def finish_comparison(self, differences: torch.Tensor | None) -> bool:
        """Return False if the differences show a flipped bit. On a GPU this waits for them."""
        if differences is None:
            return True
        with self._on_stream():
            values = differences.tolist()
        changes = {
            words.data_ptr(): value
            for words, value in zip(self._words, values, strict=True)
            if value and words.data_ptr() not in self._edited
        }
        if len(changes) == 1 and all(map(_is_one_bit, changes.values())):
            return False
        self._edited |= changes.keys()
        return True

    def _add_up(self) -> torch.Tensor:
        if self._stream is None:
            return torch.stack([words.sum(dtype=torch.int32) for words in self._words])
        from torchtitan_monarch.ft.methods import checksum_kernel

        with self._on_stream():
            return checksum_kernel.add_up(self._pieces, len(self._words))

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            yield


def _as_words(flat: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor's whole 32-bit words. A counter or a scalar has none: it may change by one bit."""
    if not flat.is_floating_point() or len(flat) < 2:
        return None
    raw = flat.view(torch.uint8)
    start = -raw.storage_offset() % 4
    count = (len(raw) - start) // 4
    return raw[start : start + 4 * count].view(torch.int32) if count > 0 else None


def _is_one_bit(difference: int) -> bool:
    return (difference % _WORDS).bit_count() == 1 or (-difference % _WORDS).bit_count() == 1
