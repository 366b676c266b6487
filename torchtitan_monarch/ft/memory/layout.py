"""What a memory copy consists of: where each tensor lies in the buffer, its description, and its digest.

A store checks a part with this module, so it does not import torch.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import msgspec
import xxhash
from msgspec import Struct

T = TypeVar("T")

ROW_BYTES = 1 << 17
"""As in `ft/state/digest.py`, whose digests `digest_of` repeats on plain memory."""

_ALIGNMENT = 64
_HASH_BYTES = 8


class Extent(NamedTuple):
    """An extent is the place of one tensor in the buffer."""

    offset: int
    num_bytes: int
    section: str
    """The tensors of a section share a digest. Each part of the shared state is a section of its name."""


class CopyLayout(Struct, frozen=True):
    """A layout depends only on the tensors' order and sizes, so it is the same wherever they live."""

    extents: tuple[Extent, ...]
    num_bytes: int
    id: str
    """A hash that is equal for two layouts only if their tensors mean the same."""


class CopyDescription(Struct, frozen=True, kw_only=True):
    """A description holds all of one rank's part of a memory copy besides the bytes of its tensors."""

    layout: CopyLayout
    digests: dict[str, str]
    """The digest of each section, by its name. A part may have no tensor on this rank, and has one too."""

    shared: tuple[str, ...]
    """The sections that are the commit's parts. Their digests are the ones that a ledger has."""

    record: str
    """An encoded `RankRecord`, with the replica's own work."""

    lr: float
    spill_plan: bytes
    """What a store must know to write the part as a checkpoint's files."""

    extras: dict[str, bytes] = {}
    """The encoded `Extras`."""

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


_DESCRIPTIONS = msgspec.msgpack.Decoder(CopyDescription)


def decode_description(encoded: bytes) -> CopyDescription:
    return _DESCRIPTIONS.decode(encoded)


def lay_out(sizes: Sequence[tuple[str, int]], meaning: object) -> CopyLayout:
    """Give a place to tensors of these sections and sizes in bytes. `meaning` goes into the layout's id.

    Tensors of a row or more come first, and each begins at a whole row. So their rows are rows of the buffer,
    which a GPU can hash in a few large pieces.
    """
    offsets = [0] * len(sizes)
    end = 0
    for number in sorted(range(len(sizes)), key=lambda number: sizes[number][1] < ROW_BYTES):
        num_bytes = sizes[number][1]
        end += -end % (ROW_BYTES if num_bytes >= ROW_BYTES else _ALIGNMENT)
        offsets[number] = end
        end += num_bytes
    extents = tuple(
        Extent(offset, num_bytes, section)
        for offset, (section, num_bytes) in zip(offsets, sizes, strict=True)
    )
    return CopyLayout(extents, end, xxhash.xxh3_64_hexdigest(repr((extents, meaning)).encode()))


def part_digest(description: bytes) -> str:
    """Return a part's digest. The description has the digests of the tensors, so this covers those too."""
    return xxhash.xxh3_64_hexdigest(description)


def verify(memory: memoryview, description: bytes, digest: str) -> bool:
    """Return whether the buffer and the description are the part that has this digest."""
    if part_digest(description) != digest:
        return False
    decoded = decode_description(description)
    if len(memory) < decoded.layout.num_bytes:
        return False
    return digests_in(memory, decoded.layout).items() <= decoded.digests.items()


def digests_in(memory: memoryview, layout: CopyLayout, row_hashes: bytes | None = None) -> dict[str, str]:
    """Return each section's digest. `row_hashes` are those of the buffer's rows, if a GPU has taken them."""
    digests = {}
    for section, extents in by_section(layout.extents, layout.extents).items():
        views = [memory[each.offset : each.offset + each.num_bytes] for each in extents]
        known = None if row_hashes is None else [row_hashes[hashes_of_rows(*each[:2])] for each in extents]
        digests[section] = digest_of(views, known)
    return digests


def hashes_of_rows(start: int, num_bytes: int) -> slice:
    """Return where the hashes of the whole rows among these bytes lie, among those of all the rows."""
    first = start // ROW_BYTES * _HASH_BYTES
    return slice(first, first + num_bytes // ROW_BYTES * _HASH_BYTES)


def by_section(extents: Sequence[Extent], items: Sequence[T]) -> dict[str, list[T]]:
    """Group the items, of which there is one for each extent."""
    groups: dict[str, list[T]] = {}
    for extent, item in zip(extents, items, strict=True):
        groups.setdefault(extent.section, []).append(item)
    return groups


def digest_of(views: Sequence[memoryview], row_hashes: Iterable[bytes] | None = None) -> str:
    """Return what `ft.state.digest.digest` gives for tensors with these bytes."""
    hasher = xxhash.xxh3_64(repr([len(view) for view in views if len(view)]).encode())
    hasher.update(b"".join(map(_hash_rows, views) if row_hashes is None else row_hashes))
    # Each `update` lets go of the GIL, and must then wait for it. So there is one for all the tails.
    hasher.update(b"".join([view[len(view) - len(view) % ROW_BYTES :] for view in views]))
    return hasher.hexdigest()


def _hash_rows(view: memoryview) -> bytes:
    starts = range(0, len(view) - ROW_BYTES + 1, ROW_BYTES)
    return b"".join([xxhash.xxh3_64_digest(view[start : start + ROW_BYTES])[::-1] for start in starts])
