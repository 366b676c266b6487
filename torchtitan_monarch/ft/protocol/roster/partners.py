"""A lone replica's memory copies must outlive any one of its hosts, so each of its stores gets a partner.

A job with several seated replicas has none, since the other replicas' own copies serve. A store holds the
copies of one other store at most. A pair stays for as long as it is of use, because a new partner has nothing
until a whole copy has crossed the network.
"""

from collections import deque

from torchtitan_monarch.ft.protocol.memory import StoreReport
from torchtitan_monarch.ft.protocol.roster import memory_copies
from torchtitan_monarch.ft.protocol.roster.memory_state import Partners
from torchtitan_monarch.ft.protocol.roster.state import ReplicaEntry, RosterState

# A store's room changes with no event, so the choice is also looked over now and then.
_REVIEW_SECONDS = 2.0
_NUM_BUFFERS = 2


def hosts_to_avoid(s: RosterState, entry: ReplicaEntry) -> frozenset[str]:
    """Return the hosts that cannot be counted on to keep this replica's copy once it has gone."""
    going = memory_copies.going_hosts(s) | s.observed.silent_hosts
    if entry.drain is not None:
        takes_all = not (entry.drain.is_for_host and s.rules.can_restart)
    else:  # A notice may come with no word of which host it is for.
        takes_all = (
            entry.status is not None and entry.status.offers_hand_over and going.isdisjoint(entry.hosts)
        )
    return going | frozenset(entry.hosts) if takes_all else going


def choose_partners(s: RosterState) -> RosterState:
    """Give partners to the stores of a lone replica. With no seated replica, the pairs stay as they are."""
    memory = s.memory
    seated = s.seated if memory.stores else []
    if not seated:
        return s
    if len(seated) > 1:
        return s.with_memory(partners=Partners()) if memory.partners.by_sender else s

    [entry] = seated
    start = s.epochs.start
    if start is not None and len(start.members) > 1 and entry.status and entry.status.commit_id == start.id:
        return s  # It is only the first of the founders to have loaded.
    last = memory.partners
    avoided = hosts_to_avoid(s, entry)
    chosen_for = (entry.name, len(memory.stores), memory.gone[-1:], avoided)
    if chosen_for == last.chosen_for and s.now - last.chosen_at < _REVIEW_SECONDS:
        return s
    reports = {name: store.report for name, store in memory.stores.items()}
    by_sender = _pair(reports, frozenset(entry.hosts), avoided, last.by_sender)
    return s.with_memory(partners=Partners(by_sender=by_sender, chosen_at=s.now, chosen_for=chosen_for))


def _pair(
    reports: dict[str, StoreReport], own_hosts: frozenset[str], avoided: frozenset[str], last: dict[str, str]
) -> dict[str, str]:
    """Return the partner of each store on `own_hosts` that can have one."""
    senders = [name for name, report in reports.items() if report.host in own_hosts]
    senders.sort(key=lambda name: reports[name].host not in avoided)  # A host that goes has first call.
    still_fit = {
        sender: last[sender]
        for sender in senders
        if last.get(sender) in reports and _can_hold(reports[last[sender]], reports[sender])
    }
    pairs = {sender: partner for sender, partner in still_fit.items() if reports[partner].host not in avoided}
    if len(pairs) == len(senders):
        return pairs

    staying = {name: report for name, report in reports.items() if report.host not in avoided}
    _add_pairs(pairs, senders, staying, reports, own_hosts)
    for sender in senders:
        if sender not in pairs and sender in staying and sender not in pairs.values():
            _put_between_a_pair(pairs, sender, reports)

    # A host may wait long for its replacement, and until then is better than no partner.
    for sender, partner in still_fit.items():
        pairs.setdefault(sender, partner)
    _add_pairs(pairs, senders, reports, reports, own_hosts)
    return pairs


def _add_pairs(
    pairs: dict[str, str],
    senders: list[str],
    candidates: dict[str, StoreReport],
    reports: dict[str, StoreReport],
    own_hosts: frozenset[str],
) -> None:
    """Give each sender that has no partner a free candidate: in another rack, and else of its own replica."""
    taken = set(pairs.values())
    groups: dict[tuple[str, bool], deque[str]] = {}
    for name in sorted(candidates.keys() - taken, key=lambda name: (-candidates[name].room_bytes, name)):
        report = candidates[name]
        if report.room_bytes:
            groups.setdefault((report.rack, report.host in own_hosts), deque()).append(name)

    for sender in senders:
        if sender in pairs:
            continue
        report = reports[sender]
        choices = []
        for (rack, is_own), free in groups.items():
            partner = next((name for name in free if candidates[name].host != report.host), None)
            if partner is not None and _can_hold(candidates[partner], report):
                choices.append((rack != report.rack, is_own, len(free), partner, rack))
        if choices:
            _, is_own, _, partner, rack = max(choices)
            groups[rack, is_own].remove(partner)
            pairs[sender] = partner


def _put_between_a_pair(pairs: dict[str, str], odd: str, reports: dict[str, StoreReport]) -> None:
    """The last store of an odd number is left with only itself, unless it joins a ring of the others."""
    for sender, partner in pairs.items():
        if _can_hold(reports[odd], reports[sender]) and _can_hold(reports[partner], reports[odd]):
            pairs[sender] = odd
            pairs[odd] = partner
            return


def _can_hold(partner: StoreReport, sender: StoreReport) -> bool:
    has_room = partner.room_bytes > 0 and partner.room_bytes >= _NUM_BUFFERS * sender.part_bytes
    return has_room and partner.host != sender.host
