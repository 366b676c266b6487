"""These functions find the memory copies that are whole among the stores' parts, and who reads which part.

With a sync at every step all replicas have the same state, so the parts of different replicas combine. In
rounds each replica has an inner optimizer of its own, and a whole copy must be one replica's.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torchtitan_monarch.ft.protocol.ledger import CommitIndex
from torchtitan_monarch.ft.protocol.memory import CopyPlace, MemorySource
from torchtitan_monarch.ft.protocol.roster.state import ReplicaEntry
from torchtitan_monarch.ft.protocol.verdict import find_majority

# Each founder is sent its places, so with no limit the traffic would be quadratic in the job's size.
_MAX_OTHER_PLACES = 3


def find_whole_copies(places: Iterable[CopyPlace], *, may_combine: bool) -> tuple[MemorySource, ...]:
    """Return each commit of which these places have every rank's part, newest first.

    A replica whose part differs from the majority's is left out, at that commit and for the rest of that
    epoch. With no majority, all are.
    """
    by_commit: defaultdict[CommitIndex, list[CopyPlace]] = defaultdict(list)
    for place in places:
        by_commit[place.part.name.commit_index].append(place)

    whole = []
    suspects_by_epoch: defaultdict[int, set[int]] = defaultdict(set)
    for commit_index in sorted(by_commit):
        suspects = suspects_by_epoch[commit_index.epoch]
        suspects |= _find_dissenters(_without_slots(by_commit[commit_index], suspects))
        sound = _without_slots(by_commit[commit_index], suspects)
        if not may_combine:
            sound = [place for own in _by_slot(sound).values() if _is_whole(own) for place in own]
        if _is_whole(sound):
            whole.append(MemorySource(commit_index, sound[0].part.name.step, _by_rank(sound)))
    return tuple(reversed(whole))


def sources_by_founder(
    source: MemorySource, founders: Sequence[ReplicaEntry], host_of: dict[str, str], *, may_combine: bool
) -> dict[str, MemorySource]:
    """Return the places that each founder reads: its own slot's, its own hosts', and a few others.

    `host_of` gives each store's host.
    """
    all_places = [place for places in source.places for place in places]
    by_slot = _by_slot(all_places)
    slots = sorted(by_slot)
    by_host: defaultdict[str, list[CopyPlace]] = defaultdict(list)
    for place in all_places:
        by_host[host_of[place.store]].append(place)

    sources = {}
    for number, entry in enumerate(founders):
        near = list(by_slot.get(entry.member.slot, ())) if entry.member else []
        for host in dict.fromkeys(entry.hosts):
            near += by_host[host]
        if may_combine:
            others = [place for places in source.places for place in _in_turn(places, number)]
            chosen = list(dict.fromkeys(near + others))
        else:
            chosen = by_slot[near[0].part.name.slot if near else slots[number % len(slots)]]
        sources[entry.name] = source._replace(places=_by_rank(chosen))
    return sources


def _in_turn(places: tuple[CopyPlace, ...], number: int) -> list[CopyPlace]:
    """Founders begin at different places, to share the load."""
    count = min(len(places), _MAX_OTHER_PLACES)
    return [places[(number + offset) % len(places)] for offset in range(count)]


def _find_dissenters(places: Sequence[CopyPlace]) -> set[int]:
    """Return the slots whose part of one commit is not the majority's, for any rank."""
    digests_by_rank: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for place in places:
        digests_by_rank[place.part.rank][place.part.name.slot] = place.part.shared_digest
    dissenters = set()
    for digests in digests_by_rank.values():
        if len(set(digests.values())) > 1:
            majority = find_majority([(digest, True) for digest in digests.values()])
            dissenters |= {slot for slot, digest in digests.items() if digest != majority}
    return dissenters


def _without_slots(places: list[CopyPlace], slots: set[int]) -> list[CopyPlace]:
    return [place for place in places if place.part.name.slot not in slots] if slots else places


def _is_whole(places: Sequence[CopyPlace]) -> bool:
    ranks = {place.part.rank for place in places}
    return {place.part.num_ranks for place in places} == {len(ranks)}


def _by_slot(places: Iterable[CopyPlace]) -> dict[int, list[CopyPlace]]:
    by_slot: dict[int, list[CopyPlace]] = {}
    for place in places:
        by_slot.setdefault(place.part.name.slot, []).append(place)
    return by_slot


def _by_rank(places: Sequence[CopyPlace]) -> tuple[tuple[CopyPlace, ...], ...]:
    by_rank: list[list[CopyPlace]] = [[] for _ in range(places[0].part.num_ranks)]
    for place in places:
        by_rank[place.part.rank].append(place)
    return tuple(map(tuple, by_rank))
