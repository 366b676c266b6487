"""Each host's copy store: the parts that its ranks take, those that it holds for a partner, and its link.

A store has two buffers for each rank. A buffer is empty from the moment that a copy begins until it is
sealed, so a death in between leaves a torn copy, with the ranks at different generations.
"""

from simulator import memory_checks
from simulator.nodes import Part
from simulator.world import EFFECT_MODELS

from torchtitan_monarch.ft.protocol.memory import CopyName, RankCopy, StoreReport
from torchtitan_monarch.ft.protocol.roster import events as roster_ev

_COPY_SECONDS = 0.3
_TRANSFER_SECONDS = 0.4
_REPORT_SECONDS = 1.5
_PART_BYTES = 100


# Taking a copy


def readiness(world, process):
    """Return what the replica's pacer says of the next commit."""
    if not world.settings.copies or not process.hosts:
        return "unable"
    if process.last_copy is None:
        return "due"
    is_early = process.step - process.last_copy.step < world.settings.copy_steps
    return "later" if is_early or not _has_settled(world, process) else "due"


def _has_settled(world, process):
    """Return whether the last copy is sealed on every rank, and at every partner that can be reached."""
    if process.num_unsealed:
        return False
    for host in _hosts_of(world, process):
        partner = _partner_of(world, host)
        if partner and _unsent(host, partner, process.last_copy):
            return False
    process.keep = process.last_copy.commit_index
    return True


def take_copy(world, process, effect):
    """Begin a copy on every rank. A state that fails its own check is never sealed."""
    held = process.held
    is_busy = process.last_copy is not None and not _has_settled(world, process)
    if (is_busy and not effect.is_urgent) or not process.hosts or not held.is_intact or not held.is_finite:
        return
    name = CopyName(held.index, held.commit.step, process.slot)
    process.last_copy = name
    process.num_unsealed = world.settings.num_ranks
    for rank in range(world.settings.num_ranks):
        host = world.nodes.get(process.hosts[rank // world.settings.ranks_per_host])
        if host is not None:
            host.keep = process.keep
            host.own = _make_room(host.own, rank, host.keep)
            identity = RankCopy(
                name, rank, world.settings.num_ranks, f"{held.digest} {name.slot}", held.digest
            )
            world.later(_COPY_SECONDS * world.random() ** 2, _seal, process, host.name, Part(identity, held))
    world.fault_point(process, "copying")


def _make_room(parts, rank, keep):
    """Empty one of the rank's buffers: not the one with `keep`, and otherwise not the newer."""
    held = [part for part in parts if part.identity.rank == rank]
    held.sort(key=lambda part: (part.index == keep, part.index))
    return tuple(part for part in parts if part.identity.rank != rank or part is held[-1])


def _seal(world, process, name, part):
    host = world.nodes.get(name)
    if host is None or part.identity.name != process.last_copy or name not in process.hosts:
        return
    process.num_unsealed -= 1
    others = tuple(each for each in host.own if _is_same_position(world, each, part))
    host.own = (*others, part._replace(sealed_at=world.now))
    _send_to_partner(world, host)
    _report_soon(world, host)


def _is_same_position(world, one, other):
    """A host that changes its place in a replica, or gets a new sender, has no room for the old ranks."""
    per_host = world.settings.ranks_per_host
    return one.identity.rank // per_host == other.identity.rank // per_host


def _hosts_of(world, process):
    return [world.nodes[name] for name in process.hosts if name in world.nodes]


# The partner


def _partner_of(world, host):
    partner = world.nodes.get(host.orders.partner)
    return partner if partner is not None and world.are_linked(host.name, partner.name) else None


def _unsent(host, partner, name):
    there = {part.identity for part in partner.for_partner}
    return [part for part in host.own if part.identity.name == name and part.identity not in there]


def _send_to_partner(world, host):
    partner = _partner_of(world, host)
    if partner is None or host.is_sending or not host.own:
        return
    parts = _unsent(host, partner, max(part.identity.name for part in host.own))
    if parts:
        part = parts[0]
        others = tuple(each for each in partner.for_partner if _is_same_position(world, each, part))
        partner.for_partner = _make_room(others, part.identity.rank, host.keep)
        host.is_sending = True
        seconds = _TRANSFER_SECONDS * world.random() / world.settings.ranks_per_host
        world.later(seconds, _receive, host, partner.name, part.identity)


def _receive(world, host, name, identity):
    """A part that has rotted reaches the partner as it is."""
    host.is_sending = False
    partner = _partner_of(world, host)
    part = next((part for part in host.own if part.identity == identity), None)
    if partner is not None and partner.name == name and part is not None:
        partner.for_partner += (part._replace(sealed_at=world.now),)
        _report_soon(world, partner)
    _send_to_partner(world, host)


# Reading


def read(world, reader, place):
    """Return the part at this place as the host `reader` gets it, or None. A corrupt part is dropped."""
    host = world.nodes.get(place.store)
    if host is None or not world.are_linked(reader, host.name):
        return None
    for part in host.own + host.for_partner:
        if part.identity == place.part and part.is_rotten:
            _drop(world, host, [part])
            world.emit("part_dropped", {"host": host.name, "step": part.identity.name.step})
        elif part.identity == place.part:
            return part
    return None


def _drop(world, host, parts):
    host.own = tuple(part for part in host.own if part not in parts)
    host.for_partner = tuple(part for part in host.for_partner if part not in parts)
    _report_soon(world, host)


# The link to the roster


def beat(world, host):
    if world.settings.copies:
        _send_to_partner(world, host)
        is_new_roster = world.host is not None and host.orders.roster != world.host.name
        if is_new_roster or world.now - host.reported_at >= _REPORT_SECONDS:
            report(world, host)


def _report_soon(world, host):
    if not host.is_report_due:
        host.is_report_due = True
        world.later(0.1, report, host)


def report(world, host):
    host.is_report_due = False
    if not world.settings.copies or world.host is None or world.is_cut(host.name, "roster"):
        return
    host.reported_at = world.now
    message = StoreReport(
        host=host.name,
        address=host.name,
        rack=host.rack,
        own=tuple(part.identity for part in host.own),
        for_partner=tuple(part.identity for part in host.for_partner),
        room_bytes=2 * _PART_BYTES if world.settings.partners else _PART_BYTES,
        part_bytes=_PART_BYTES if host.own or not world.settings.partners else 0,
        roster=host.orders.roster,
        serial=host.orders.serial,
        sent_at=world.now,
        spill=host.spill_result,
    )
    event = roster_ev.StoreReported(host.name, message)
    if not world.send(tell_roster, world.host, event, channel=("store", host.name)):
        host.impaired_at = world.now


def tell_roster(world, roster, event):
    EFFECT_MODELS[roster_ev.StoreReported](world, roster, event)


def send_orders(world, effect):
    host = world.nodes.get(effect.name)
    if host is None or world.is_cut("roster", host.name):
        return
    if not world.send(_obey, host, effect.orders, channel=("store orders", host.name)):
        host.impaired_at = world.now


def _obey(world, host, orders):
    last = host.orders
    if world.host is None or orders.roster != world.host.name:
        return
    if orders.roster == last.roster and orders.serial <= last.serial:
        return
    host.orders = orders
    void = [part for part in host.own + host.for_partner if part.identity.name in orders.void]
    if void:
        memory_checks.on_voided(world, void)
        _drop(world, host, void)
    if orders.spill is not None and orders.spill != last.spill:
        EFFECT_MODELS[type(orders.spill)](world, host, orders.spill)
    _send_to_partner(world, host)
    report(world, host)
