"""The hosts' machine decides which hosts the job leases, which of them form a replica, and when ranks start.

It is a pure function, `machine.step(state, event, now) -> (state, effects)`, and only a controller runs it.
Read `state.py` first, and then `machine.tick`, which calls the rules in order:

    losses.py       takes a host out of use: lost, silent, taken back, drained, retired or slow
    pool.py         keeps a group of hosts for each replica and standby, and asks for hosts or gives them back
    ranks.py        probes a group's hosts, starts its ranks, and ends them

The roster knows nothing of this machine. `view.py` has what each of the two learns of the other.

In every rule `s` is the state, which is never changed in place, and `out` collects the effects.
"""
