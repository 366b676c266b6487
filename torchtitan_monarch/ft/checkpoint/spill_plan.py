"""What a rank tells its host's copy store, which can then write a memory copy to disk without the rank.

The store may run without torch, so this module must not need it.
"""

import msgspec
from msgspec import Struct

from torchtitan_monarch.store.schemas import Manifest
from torchtitan_monarch.store.settings import CheckpointSettings


class SpillPlan(Struct, frozen=True, kw_only=True):
    """A plan says how one rank's buffer becomes that rank's files in a checkpoint of raw blocks.

    It holds for every commit that has the same layout. It lives only in memory, within one job.
    """

    config: CheckpointSettings
    """Its paths are absolute, since the store has another working directory."""

    hold: str
    """The rank's `run_folder.describe_hold`."""

    manifest: Manifest
    """All but what differs between commits."""

    header: bytes
    extents: list[tuple[int, int]]
    """The offset and the length of each stretch of the buffer, in the order of the file."""

    index: bytes

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "SpillPlan":
        return msgspec.msgpack.decode(data, type=cls)
