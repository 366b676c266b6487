"""The interface that every scheduler implements."""

from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Placement:
    """How a replica's processes use each of its hosts."""

    devices: tuple[int, ...] | None = None
    """Indices among the GPUs that the host's worker sees. None is all of them."""

    shares_devices: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    """Defaults. The worker's own environment wins."""


@dataclass(eq=False)
class Allocation:
    """The hosts of one replica."""

    name: str
    workers: list[str]
    """The address of each host's Monarch worker."""

    hosts: list[str]
    placement: Placement = field(default_factory=Placement)
    has_notice: bool = False
    """The hosts will soon be taken back, and their ranks have been told. `why_lost` keeps it current."""

    is_surplus: bool = False
    """Set before a release that no `acquire` will follow, so that nothing is kept for one."""


class Scheduler(Protocol):
    def describe(self) -> str:
        """What `acquire` would submit, for `--dry-run`."""

    def start(self) -> str:
        """Check the set-up, and clear what a killed controller left.

        Called once, with the run folder's lock held. Returns the address
        of this host that the replicas can reach.
        """

    def authority_key(self) -> bytes | None:
        """Return the key under which Monarch speaks TLS, or None if it stays on this machine."""

    def acquire(self, name: str) -> Allocation:
        """Get hosts for one replica. Called on a thread of its own, and may wait in a queue for days.

        `name` is unique in the job. Raises `ConfigError` if asking again cannot help.
        """

    def cancel(self, name: str) -> None:
        """Make that `acquire` raise soon, unless it is about to return. It must not block."""

    def capacity(self) -> int | None:
        """The most replicas that there are hosts for, if that is known. It must not block."""

    def why_lost(self, allocation: Allocation) -> str | None:
        """Set once the scheduler knows that the hosts are gone. Called often, so it must not block."""

    def retire(self, host: str, num_allocations: int) -> bool:
        """Allocate this host no more. False, with nothing done, if that many replicas need it."""

    def reinstate(self, host: str) -> None:
        """Undo `retire`."""

    def release(self, allocation: Allocation) -> None:
        """End everything that runs there. Called on a thread of its own."""

    def close(self) -> None:
        """Release all allocations, queued ones too."""
