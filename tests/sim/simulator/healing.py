"""Fetching a donor's state. A fetch that breaks off leaves the joiner with nothing."""

from simulator import checks
from simulator.trainer import finish, then, trainer_carries_out

from torchtitan_monarch.ft.protocol.messages import DonorTry
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev

_FETCH_SECONDS = 0.3
_POLL_SECONDS = 0.2
_MAX_POLLS = 15
_MAX_SLICES = 4
_MID_SYNC = ("reducing", "confirming", "committing")


@trainer_carries_out(fx.FetchState)
def _fetch(world, process, effect):
    if effect.reason == "corrupt" and not process.machine.copy.is_whole:
        process.held = None
    process.tries = ()
    return then(world, process, 0.005, _connect, 0, 0, False)


def _connect(world, process, number, num_polls, has_written):
    """Try the donor with this number: pass it over, wait for it, or begin to read it."""
    effect = process.running_effect
    if number == len(effect.donors) or process.cancelled == effect.task:
        return _answer(world, process, "no donor could be read", has_written)
    donor = world.processes.get(effect.donors[number].addresses[0])
    is_refused = donor is None or donor.held is None or not donor.held.is_intact
    is_refused = is_refused or (donor.refuses_until > world.now and _can_read(world, process, donor))
    if is_refused or isinstance(donor.running_effect, fx.FetchState) or num_polls == _MAX_POLLS:
        return _pass_over(world, process, number, donor, has_written)
    is_ready = donor.machine.phase not in _MID_SYNC and (donor.held.commit.digest or effect.yields)
    if not is_ready or not _can_read(world, process, donor):
        return then(world, process, _POLL_SECONDS, _connect, number, num_polls + 1, has_written)
    if process.held and process.held.is_intact and process.held.index >= donor.held.index:
        process.tries += (DonorTry(effect.donors[number].member),)
        return _answer(world, process, "", has_written)
    checks.on_destroyed(world, process, "and overwrote it")
    process.held = None
    world.fault_point(donor, "donating")
    seconds = _FETCH_SECONDS * (0.5 + world.random())
    then(world, process, seconds / 2 if effect.yields else seconds, _receive, number, donor.held)


def _receive(world, process, number, copy):
    """Finish reading `copy` from the donor. A fetch that yields gets only one slice of it."""
    effect = process.running_effect
    donor = world.processes.get(effect.donors[number].addresses[0])
    if donor is None or not _can_read(world, process, donor) or process.cancelled == effect.task:
        return _pass_over(world, process, number, donor, True)
    partial_id, slices_left = process.partial or (None, 0)
    process.partial = None
    tries = (*process.tries, DonorTry(effect.donors[number].member))
    if effect.yields:
        if donor.held is None or donor.held.commit.id != copy.commit.id:
            return _connect(world, process, number, 0, True)
        slices_left = slices_left - 1 if partial_id == copy.commit.id else int(_MAX_SLICES * world.random())
        if slices_left > 0 or not copy.commit.digest:
            process.partial = (copy.commit.id, slices_left)
            return finish(world, process, ev.Fetched(effect.task, None, followed=copy.commit, tries=tries))
    process.held = copy
    process.tries = tries
    world.emit("fetched", {"replica": process.slot, "donor": donor.slot, "reason": effect.reason})
    _answer(world, process, "", True)


def _pass_over(world, process, number, donor, has_written):
    effect = process.running_effect
    if process.cancelled != effect.task:
        is_reached = donor is None or world.are_linked(process.name, donor.name)
        process.tries += (DonorTry(effect.donors[number].member, "it could not be read", is_reached),)
    return _connect(world, process, number + 1, 0, has_written)


def _can_read(world, process, donor):
    return donor.paused_until <= world.now and world.are_linked(process.name, donor.name)


def _answer(world, process, problem, has_written):
    commit = process.held.commit if process.held else None
    event = ev.Fetched(process.running_effect.task, commit, problem, has_written, tries=process.tries)
    finish(world, process, event)
