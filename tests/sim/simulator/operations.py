"""An operator's commands, which come at any moment, as faults do, and so race each other.

`save` and `rollback` repeat their requests until they have a last answer. This file models those two loops,
and the server that passes a request on. The roster that answers is the real one.
"""

from typing import NamedTuple

from simulator import checks, fleet, hosts, storage
from simulator.nodes import Order

from torchtitan_monarch.ft.protocol.roster import events as roster_ev
from torchtitan_monarch.ft.protocol.roster.requests import (
    DrainRequest,
    RollbackRequest,
    SaveBaseline,
    SaveRequest,
    ScaleRequest,
    StopRequest,
)

KINDS = ("scale", "drain", "drain_host", "save", "stop_command", "rollback")

_REPEAT_SECONDS = 0.5
_NOT_YET_SECONDS = 120.0


class Command(NamedTuple):
    """This is the state of a `save` or a `rollback` that has not returned yet."""

    began_at: float
    order: Order | None = None
    """Set for a rollback."""

    after: SaveBaseline | None = None
    was_accepted: bool = False


def begin(world, host, fault):
    """Start a command. `fault.number` is the size to scale to, or how many checkpoints to go back."""
    command = Command(world.now)
    if fault.kind == "save":
        world.num_commands += 1
        _save(world, None, command)
    elif fault.kind == "rollback" and world.storage.history:
        history = world.storage.history
        world.num_commands += 1
        target = history[-1 - (fault.number - 1) % len(history)]
        _save(world, None, command._replace(order=Order(world.new_name("order"), target.commit.step)))
    elif fault.kind == "stop_command":
        _ask(world, StopRequest())
    elif fault.kind == "drain_host":
        _drain_host(world, host, fault)
    elif fault.kind in ("scale", "drain"):
        _resize(world, host, fault)


def _ask(world, request):
    host = world.host
    supply = fleet.supply(world, host) if host.fleet else roster_ev.HostSupply()
    hosts.tell(world, host, roster_ev.RequestReceived(request, supply))
    return host.answer


def _resize(world, host, fault):
    """Under torchrun, an odd `number` starts a drained replica's replacement."""
    job = len(world.results)
    before = host.machine
    slot = fault.slot if isinstance(fault.slot, int) else int(world.random() * world.size)
    _ask(world, ScaleRequest(size=fault.number) if fault.kind == "scale" else DrainRequest(replica=slot))
    for number in range(before.size, world.size):
        world.later(0.2, hosts.spawn, None, number, job)
    is_drain_new = fault.kind == "drain" and host.machine.entries is not before.entries
    if is_drain_new and (world.rules.can_restart or fault.number % 2):
        world.later(0.2, hosts.spawn, None, slot, job, not world.rules.can_restart)


def _drain_host(world, host, fault):
    """Drain the slot's host with this `number` or, for any slot, one of all that the controller holds."""
    if fault.slot in ("any", "all"):
        names = list(world.leased)
        number = int(world.random() * len(names))
    else:
        entries = [each for each in host.machine.entries.values() if each.member]
        names = [name for entry in entries if entry.member.slot == fault.slot for name in entry.hosts]
        number = fault.number - 1
    if names and host.fleet:
        _ask(world, DrainRequest(host=names[number % len(names)]))


def _has_no_job(world):
    """Replicas that have lost their controller take no requests, so they do not count as a job."""
    return world.host is None and (world.rules.can_restart or not world.processes)


def _is_roster_away(world):
    return world.host is None or world.host.paused_until > world.now


def _save(world, _, command):
    """Make one try at a save. A rollback begins with a save too."""
    if _has_no_job(world):
        return _roll_back(world, None, command) if command.order else _end_save(world, command, False)
    if _is_roster_away(world):
        return world.later(_REPEAT_SECONDS, _save, None, command)
    roster = world.host
    answer = _ask(world, SaveRequest(after=command.after, is_for_rollback=command.order is not None))
    command = command._replace(after=answer.after or command.after)
    if answer.is_pending:
        world.later(_REPEAT_SECONDS, _save, None, command)
    elif command.order is None:
        if answer.is_accepted:
            checks.on_save_answered(world, roster.machine.saves.saved_step, command.after)
        _end_save(world, command, answer.is_accepted)
    elif answer.is_accepted:
        world.later(0.05, _roll_back, None, command._replace(began_at=world.now))
    else:
        _end(world, "rollback", False)


def _end_save(world, command, is_done):
    """A job that has ended or gone back may have saved first, and only the disk knows that."""
    after = command.after
    if not is_done and after is not None:
        aside = [copy for copy in world.storage.aside if copy.index.epoch >= after.commit_index.epoch]
        is_done = any(copy.commit.step >= after.step for copy in [*world.storage.history, *aside])
        if not is_done:
            checks.on_save_dropped(world, after)
    _end(world, "save", is_done)


def _roll_back(world, _, command):
    """Make one try at a rollback, which is done once a start from disk has carried out its order."""
    folder = world.storage
    order = command.order
    if not command.was_accepted:
        order = order._replace(after_epoch=folder.epoch)
    if storage.find_problem(world):
        return world.later(_REPEAT_SECONDS, _roll_back, None, command)
    if folder.carried_out == order:
        return _end(world, "rollback", True)
    is_replaced = command.was_accepted and folder.order != order
    if is_replaced or all(copy.commit.step != order.step for copy in folder.history):
        return _end(world, "rollback", False)
    if _has_no_job(world):
        folder.order = order
        storage.roll_back_stopped_run(world)
        return _end(world, "rollback", True)
    if not _is_roster_away(world):
        answer = _ask(world, RollbackRequest(step=order.step, id=order.id, was_accepted=command.was_accepted))
        if answer.is_accepted and not command.was_accepted:
            folder.order = order
            command = command._replace(order=order, was_accepted=True)
        is_too_late = not command.was_accepted and world.now - command.began_at > _NOT_YET_SECONDS
        if is_too_late or not answer.is_pending:
            return _end(world, "rollback", False)
    world.later(_REPEAT_SECONDS, _roll_back, None, command)


def _end(world, name, is_done):
    world.num_commands -= 1
    world.emit("command_ended", {"command": name, "is_done": is_done})
    world.note("operator", f"{name} is {'done' if is_done else 'refused'}")
