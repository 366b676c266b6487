"""The small messages that the workers of a step exchange on their hosts, with no part for the GPU."""

import hmac
import struct
from collections.abc import Callable

import torch

from torchtitan_monarch.access.handshake import SIGNATURE_BYTES, sign
from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Workers
from torchtitan_monarch.ft.replica.group import ReplicaGroup
from torchtitan_monarch.ft.threads import AbandonedError

# A signature, and the length of the message that follows.
_HEADER = struct.Struct(f"!{SIGNATURE_BYTES}sQ")
_FIRST_WIDTH = 256


class WorkersGroup:
    """The workers' group carries token counts, ballots and norms, between the same rank of each worker.

    An exchange completes on one worker only after all have entered it, so it is a barrier too. Each message
    is signed for its place in the group's history, since anyone could have connected through the store.

    The training thread makes all calls, and any thread may abort `group`.
    """

    def __init__(self, workers: Workers, member: Member, secret: str, timeout_seconds: float) -> None:
        self.group = ReplicaGroup(workers.group, "gloo", timeout_seconds)
        self._workers = workers
        self._place = workers.members.index(member)
        self._secret = secret
        self._num_exchanges = 0
        self._widths: dict[str, int] = {}
        """The room for each kind of message. Every worker has seen the same lengths, and so has the same."""

    def connect(self, channel: int) -> None:
        self.group.connect(self._workers.store, channel, self._place, len(self._workers.members))

    def exchange(self, kind: str, own: bytes, check: Callable[[], None], *, about: str = "") -> list[bytes]:
        """Return every worker's message. All must give the same `kind` and `about`, or this raises."""
        self._num_exchanges += 1
        subject = f"{self.group.name} {self._num_exchanges} {kind} {about}"

        def signature_of(place: int, message: bytes) -> bytes:
            return sign(self._secret, "workers", subject, str(place), message)[:SIGNATURE_BYTES]

        sent = _HEADER.pack(signature_of(self._place, own), len(own)) + own
        width = self._widths.get(kind, _FIRST_WIDTH)
        rows = self._gather(sent, width, check)
        needed = _HEADER.size + max(_HEADER.unpack_from(row)[1] for row in rows)
        self._widths[kind] = needed + needed // 4
        if needed > width:
            rows = self._gather(sent, needed, check)

        messages = []
        for place, row in enumerate(rows):
            signature, size = _HEADER.unpack_from(row)
            message = row[_HEADER.size : _HEADER.size + size]
            if not hmac.compare_digest(signature, signature_of(place, message)):
                slot = self._workers.members[place].slot
                raise AbandonedError(f"replica {slot} is in another sync, or computes another model")
            messages.append(message)
        return messages

    def _gather(self, sent: bytes, width: int, check: Callable[[], None]) -> list[bytes]:
        row = torch.frombuffer(bytearray(sent[:width].ljust(width, b"\0")), dtype=torch.uint8)
        return [each.tobytes() for each in self.group.gather_rows(row, check).numpy()]
