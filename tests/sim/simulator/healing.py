"""Fetching a donor's state. A fetch that breaks off leaves the joiner with nothing."""

from simulator import checks
from simulator.trainer import does, finish, then
from simulator.world import carries_out

from torchtitan_monarch.ft.protocol.messages import DonorTry
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import events as ev

_FETCH_SECONDS = 0.3
_POLL_SECONDS = 0.2
_MAX_POLLS = 15
_MAX_SLICES = 4
_MID_SYNC = ("reducing", "confirming", "committing")


@does(fx.FetchState)
def _fetch(w, p, chore):
    if chore.reason == "corrupt" and not p.machine.copy.is_whole:
        p.held = None
    p.tries = ()
    return then(w, p, 0.005, _connect, 0, 0, False)


def _connect(w, p, number, num_polls, has_written):
    chore = p.chore
    if number == len(chore.donors) or p.cancelled == chore.task:
        return _answer(w, p, "no donor could be read", has_written)
    donor = w.processes.get(chore.donors[number].addresses[0])
    is_refused = donor is None or donor.held is None or not donor.held.is_intact
    is_refused = is_refused or (donor.refuses_until > w.now and _can_read(w, p, donor))
    if is_refused or isinstance(donor.chore, fx.FetchState) or num_polls == _MAX_POLLS:
        return _pass_over(w, p, number, donor, has_written)
    if (
        not _can_read(w, p, donor)
        or donor.machine.phase in _MID_SYNC
        or not (donor.held.commit.digest or chore.yields)
    ):
        return then(w, p, _POLL_SECONDS, _connect, number, num_polls + 1, has_written)
    if p.held and p.held.is_intact and p.held.commit.commit_index >= donor.held.commit.commit_index:
        p.tries += (DonorTry(chore.donors[number].member),)
        return _answer(w, p, "", has_written)
    checks.on_destroyed(w, p, "and overwrote it")
    p.held = None
    w.reach(donor, "donating")
    then(w, p, _FETCH_SECONDS * (0.5 + w.random()) / (1 + chore.yields), _receive, number, donor.held)


def _receive(w, p, number, copy):
    donor = w.processes.get(p.chore.donors[number].addresses[0])
    if donor is None or not _can_read(w, p, donor) or p.cancelled == p.chore.task:
        return _pass_over(w, p, number, donor, True)
    partial, p.partial = p.partial, None
    tries = (*p.tries, DonorTry(p.chore.donors[number].member))
    if p.chore.yields:
        if donor.held is None or donor.held.commit.id != copy.commit.id:
            return _connect(w, p, number, 0, True)
        left = partial[1] - 1 if partial and partial[0] == copy.commit.id else int(_MAX_SLICES * w.random())
        if left > 0 or not copy.commit.digest:
            p.partial = (copy.commit.id, left)
            return finish(w, p, ev.Fetched(p.chore.task, None, followed=copy.commit, tries=tries))
    p.held = copy
    p.tries = tries
    w.emit("fetched", {"replica": p.slot, "donor": donor.slot, "reason": p.chore.reason})
    _answer(w, p, "", True)


def _pass_over(w, p, number, donor, has_written):
    if p.cancelled != p.chore.task:
        is_reached = donor is None or w.are_linked(p.name, donor.name)
        p.tries += (DonorTry(p.chore.donors[number].member, "it could not be read", is_reached),)
    return _connect(w, p, number + 1, 0, has_written)


def _can_read(w, p, donor):
    return donor.paused_until <= w.now and w.are_linked(p.name, donor.name)


def _answer(w, p, problem, has_written):
    finish(w, p, ev.Fetched(p.chore.task, p.held and p.held.commit, problem, has_written, tries=p.tries))


@carries_out(fx.Cancel)
def _cancel(w, p, effect):
    p.cancelled = effect.task
    if p.collective is not None and p.collective.task == effect.task:
        p.collective = None
