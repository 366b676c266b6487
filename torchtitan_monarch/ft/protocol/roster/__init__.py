"""The roster's machine decides who holds each slot, who is excused, when an epoch opens and how a job ends.

It is a pure function, `machine.step(state, event, now) -> (state, effects)`. Read `state.py` first, and then
`machine.tick`, which calls the rules in order:

    membership.py   gives out slots, and lets replicas leave by plan
    failures.py     keeps a failed replica until its copy is safe, and then finds what was to blame
    health.py       excuses or ends replicas that stall, or with which syncs keep failing
    commands.py     answers an operator's requests, and follows up a save or a rollback
    lifecycle.py    opens an epoch when no replica has a seat, and ends the job

These have the rules for memory copies, whose state is in `memory_state.py`:

    memory_copies.py    hears the hosts' copy stores, voids copies, and says which hosts are needed
    memory_sources.py   puts the stores' parts together into whole copies
    partners.py         gives each store of a lone replica a partner
    hand_over.py        ends a last replica whose memory copy can take its place
    spills.py           has the stores write the last copy to disk

In every rule `s` is the state, which is never changed in place, and `out` collects the effects. The steps
that the rules share, such as to excuse or to kill a replica, are in `actions.py`.
"""
