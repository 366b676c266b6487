"""Says how much memory a copy store may take. Copies save time, so they must never get the job killed."""

from collections.abc import Callable
from typing import NamedTuple

from torchtitan_monarch.ft.state.memory_limits import MemoryLimit, memory_limits

_HEADROOM_SHARE = 0.1
_MIN_HEADROOM_BYTES = 256 << 20


class Room(NamedTuple):
    """This is what the tightest limit leaves to a store."""

    limit: MemoryLimit
    num_bytes: int
    """The most that the store may hold, with what it holds already."""

    headroom_bytes: int
    overdrawn_bytes: int
    """How much of the headroom others have taken, which must be made up before there is any room."""

    is_pressed: bool
    """Others have used up most of some limit's headroom, so the store must give memory back."""


def _headroom(limit: MemoryLimit, unused_bytes: int) -> int:
    """Leave a tenth of the limit. On a host that is nearly full, small copies may take half of the rest."""
    return min(int(_HEADROOM_SHARE * limit.total_bytes), max(_MIN_HEADROOM_BYTES, unused_bytes // 2))


class MemoryBudget:
    """The budget is read anew for each question, so it counts every other process, and every other store."""

    def __init__(self, read_limits: Callable[[], list[MemoryLimit]] = memory_limits) -> None:
        self._read_limits = read_limits

    def room(self, held_bytes: int) -> Room:
        """Return the room of a store that has allocated so much."""
        rooms = []
        for limit in self._read_limits():
            unused_bytes = limit.free_bytes + held_bytes
            headroom = _headroom(limit, unused_bytes)
            is_pressed = limit.free_bytes < headroom // 3
            left = unused_bytes - headroom
            rooms.append(Room(limit, max(0, left), headroom, max(0, -left), is_pressed))
        tightest = min(rooms, key=lambda room: room.num_bytes)
        return tightest._replace(is_pressed=any(room.is_pressed for room in rooms))


def in_units(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"


def _fix(limit: MemoryLimit, more: str) -> str:
    if limit.name == "the host":
        return f"Use hosts with {more} memory, or spread the replica over more hosts"
    return f"Give the job {more} memory on each host (the pod's limit, or SLURM's --mem)"


def describe_shortage(host: str, purpose: str, wanted_bytes: int, training_bytes: int, room: Room) -> str:
    """Say that the store would hold `wanted_bytes`, and that training is to take `training_bytes` more."""
    limit = room.limit
    missing = in_units(max(wanted_bytes + training_bytes + room.overdrawn_bytes - room.num_bytes, 1_000_000))
    return (
        f"{host} has too little memory for {purpose}: they take {in_units(wanted_bytes)}, and "
        f"{in_units(room.headroom_bytes + training_bytes)} must stay free for training. Of the "
        f"{in_units(limit.total_bytes)} that {limit.name} allows, "
        f"{in_units(limit.total_bytes - limit.free_bytes)} is in use, {in_units(limit.shared_bytes)} of it "
        f"as shared memory. {_fix(limit, f'at least {missing} more')}, or set "
        "fault_tolerance.enable_memory_copies = false."
    )


def describe_pressure(host: str, purpose: str, freed_bytes: int, room: Room) -> str:
    limit = room.limit
    return (
        f"{host} gives up {purpose}, {in_units(freed_bytes)}, since only {in_units(limit.free_bytes)} is "
        f"left of the {in_units(limit.total_bytes)} that {limit.name} allows. {_fix(limit, 'more')}."
    )
