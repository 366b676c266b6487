"""An operator's commands, which come at any moment, as faults do, and so race each other.

`save` and `rollback` repeat their requests until they have a last answer. This file models those two loops,
and the desk that passes a request on. The roster that answers is the real one.
"""

from typing import NamedTuple

from simulator import checks, hosts, storage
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

KINDS = ("scale", "drain", "save", "stop_command", "rollback")

_REPEAT_SECONDS = 0.5
_NOT_YET_SECONDS = 120.0


class Command(NamedTuple):
    """A `save` or a `rollback` that has not returned yet."""

    began_at: float
    order: Order | None = None
    """Set for a rollback."""

    after: SaveBaseline | None = None
    was_accepted: bool = False


def begin(w, host, fault):
    """`number` is the size to scale to, or says how many checkpoints a rollback goes back."""
    command = Command(w.now)
    if fault.kind == "save":
        w.num_commands += 1
        _save(w, None, command)
    elif fault.kind == "rollback" and (history := w.storage.history):
        w.num_commands += 1
        target = history[-1 - (fault.number - 1) % len(history)]
        _save(w, None, command._replace(order=Order(w.new_name("order"), target.commit.step)))
    elif fault.kind == "stop_command":
        _ask(w, StopRequest())
    elif fault.kind in ("scale", "drain"):
        _resize(w, host, fault)


def _ask(w, request):
    host = w.host
    hosts.tell(w, host, roster_ev.RequestReceived(request))
    return host.answer


def _resize(w, host, fault):
    """Under torchrun, an odd `number` starts a drained replica's replacement."""
    job, before = len(w.results), host.machine
    slot = fault.slot if isinstance(fault.slot, int) else int(w.random() * w.size)
    _ask(w, ScaleRequest(size=fault.number) if fault.kind == "scale" else DrainRequest(replica=slot))
    for number in range(before.size, w.size):
        w.later(0.2, hosts.spawn, None, number, job)
    is_drain_new = fault.kind == "drain" and host.machine.entries is not before.entries
    if is_drain_new and (w.rules.can_restart or fault.number % 2):
        w.later(0.2, hosts.spawn, None, slot, job, not w.rules.can_restart)


def _has_no_job(w):
    """Replicas that have lost their controller have no desk."""
    return w.host is None and (w.rules.can_restart or not w.processes)


def _is_roster_away(w):
    return w.host is None or w.host.paused_until > w.now


def _save(w, _, command):
    if _has_no_job(w):
        return _roll_back(w, None, command) if command.order else _end_save(w, command, False)
    if _is_roster_away(w):
        return w.later(_REPEAT_SECONDS, _save, None, command)
    roster = w.host
    answer = _ask(w, SaveRequest(after=command.after, is_for_rollback=command.order is not None))
    command = command._replace(after=answer.after or command.after)
    if answer.is_pending:
        w.later(_REPEAT_SECONDS, _save, None, command)
    elif command.order is None:
        if answer.is_accepted:
            checks.on_save_answered(w, roster.machine.saves.saved_step, command.after)
        _end_save(w, command, answer.is_accepted)
    elif answer.is_accepted:
        w.later(0.05, _roll_back, None, command._replace(began_at=w.now))
    else:
        _end(w, "rollback", False)


def _end_save(w, command, is_done):
    """A job that has ended or gone back may have saved first, and only the disk knows that."""
    if not is_done and (after := command.after) is not None:
        aside = [
            copy for copy in w.storage.aside if copy.commit.commit_index.epoch >= after.commit_index.epoch
        ]
        is_done = any(copy.commit.step >= after.step for copy in [*w.storage.history, *aside])
        if not is_done:
            checks.on_save_dropped(w, after)
    _end(w, "save", is_done)


def _roll_back(w, _, command):
    folder, order = w.storage, command.order
    if not command.was_accepted:
        order = order._replace(after_epoch=folder.epoch)
    if storage.find_problem(w):
        return w.later(_REPEAT_SECONDS, _roll_back, None, command)
    if folder.carried_out == order:
        return _end(w, "rollback", True)
    is_replaced = command.was_accepted and folder.order != order
    if is_replaced or all(copy.commit.step != order.step for copy in folder.history):
        return _end(w, "rollback", False)
    if _has_no_job(w):
        folder.order = order
        storage.roll_back_stopped_run(w)
        return _end(w, "rollback", True)
    if not _is_roster_away(w):
        answer = _ask(w, RollbackRequest(step=order.step, id=order.id, was_accepted=command.was_accepted))
        if answer.is_accepted and not command.was_accepted:
            folder.order, command = order, command._replace(order=order, was_accepted=True)
        is_too_late = not command.was_accepted and w.now - command.began_at > _NOT_YET_SECONDS
        if is_too_late or not answer.is_pending:
            return _end(w, "rollback", False)
    w.later(_REPEAT_SECONDS, _roll_back, None, command)


def _end(w, name, is_done):
    w.num_commands -= 1
    w.emit("command_ended", {"command": name, "is_done": is_done})
    w.note("operator", f"{name} is {'done' if is_done else 'refused'}")
