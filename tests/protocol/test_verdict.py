"""The quorum's decision, over any mix of ballots."""

import json
import math
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st
from torchtitan_monarch.supervision import Member

from torchtitan_monarch.ft.protocol.verdict import NO_STATE, Ballot, decide

seeded = settings(derandomize=True, max_examples=300, deadline=None)


def ballot(slot, **fields):
    usual = {"job": "j", "index": 3, "digest": "a", "tokens": (10,), "norm": 1.0, "usual_norm": 1.0}
    return Ballot(Member(slot, fields.pop("attempt", 0)), **{**usual, **fields})


def verdict_of(*ballots, min_replicas=1):
    return decide(ballots, job="j", min_replicas=min_replicas, outlier_factor=10)


def slots(ballots):
    return [each.member.slot for each in ballots]


any_ballots = st.lists(
    st.builds(
        ballot,
        st.integers(0, 5),
        attempt=st.integers(0, 2),
        job=st.sampled_from("jjjk"),
        index=st.sampled_from([NO_STATE, 2, 3, 3]),
        digest=st.sampled_from("aaab"),
        is_intact=st.sampled_from([True] * 5 + [False]),
        is_witness=st.booleans(),
        tokens=st.none() | st.tuples(st.integers(0, 1000)),
        norm=st.sampled_from([0.5, 1.0, 2.0, 1e6, math.nan, math.inf]),
    ),
    max_size=8,
    unique_by=lambda each: each.member,
)


@seeded
@given(any_ballots, st.randoms(use_true_random=False))
def test_every_member_reaches_the_same_verdict_from_what_travels(ballots, random):
    received = [Ballot.from_json(json.loads(json.dumps(b.to_json(), allow_nan=False))) for b in ballots]
    random.shuffle(received)
    ours, theirs = verdict_of(*ballots), verdict_of(*received)
    assert (ours.action, ours.excluded, slots(ours.members)) == (
        theirs.action,
        theirs.excluded,
        slots(theirs.members),
    )


@seeded
@given(any_ballots, st.integers(1, 3))
def test_only_sound_updates_of_one_state_are_averaged(ballots, min_replicas):
    verdict = verdict_of(*ballots, min_replicas=min_replicas)
    if verdict.action != "reduce":
        return
    assert len(set(slots(verdict.members))) == len(verdict.members) >= min_replicas
    assert len({(b.index, b.digest, b.job, b.is_intact) for b in verdict.members}) == 1
    assert verdict.members[0].index != NO_STATE and verdict.members[0].is_intact
    assert all(math.isfinite(b.norm) for b in verdict.senders)
    assert math.isclose(sum(verdict.weights(b.member)[0] for b in verdict.members), 1)
    assert verdict.writer in [b.member for b in verdict.senders]


def test_updates_are_weighted_by_their_tokens_and_a_joiner_has_none():
    verdict = verdict_of(ballot(0, tokens=(30,)), ballot(1, tokens=(10,)), ballot(2, tokens=None))
    assert [verdict.weights(b.member) for b in verdict.members] == [[0.75], [0.25], [0.0]]


def test_replicas_with_no_state_commit_nothing_by_themselves():
    empty = {"index": NO_STATE, "digest": None, "tokens": None}
    verdict = verdict_of(ballot(0, **empty), ballot(1, **empty))
    assert verdict.action != "reduce" and not verdict.members


def test_a_copy_is_no_second_opinion():
    corrupt, right = ballot(0, digest="b"), ballot(1)
    assert verdict_of(corrupt, right, ballot(2, digest="b", is_witness=False)).action == "split"
    assert verdict_of(corrupt, right, ballot(2)).excluded == {corrupt.member: "corrupt"}


def test_an_outlier_is_left_out_but_a_short_round_is_no_yardstick():
    assert verdict_of(ballot(0, norm=11.0), ballot(1)).excluded == {Member(0, 0): "rejected"}
    assert not verdict_of(ballot(0), ballot(1, norm=0.01)).excluded
    assert not verdict_of(ballot(0, norm=50.0), ballot(1, norm=40.0)).excluded


def test_a_live_member_that_is_missing_is_waited_for():
    assert verdict_of(ballot(0, awaited=0b11)).action == "wait"


def test_a_stale_attempt_and_another_job_have_no_vote():
    verdict = verdict_of(ballot(0, index=9), ballot(0, attempt=1), ballot(1, job="k", index=9))
    assert [b.member for b in verdict.members] == [Member(0, 1)]


def test_an_attempt_that_was_written_off_has_no_vote_although_it_has_no_successor():
    cut_off = ballot(1, index=9)
    assert slots(verdict_of(ballot(0, written_off=(cut_off.member,)), cut_off).members) == [0]
    assert slots(verdict_of(ballot(0, written_off=(cut_off.member,)), ballot(1, attempt=1)).members) == [0, 1]


def test_the_ballots_of_a_thousand_replicas_fit_in_one_message():
    large = ballot(999, awaited=2**1000 - 1, addresses=("192.168.100.100:65535",) * 8)
    text = json.dumps(large.to_json())
    assert Ballot.from_json(json.loads(text)) == large
    assert 1000 * len(text) < 4 << 20


def test_a_group_is_kept_only_while_all_members_have_it_open():
    first = verdict_of(ballot(0, nonce="x"), ballot(1, nonce="y"))
    again = [replace(b, group=first.group, nonce="z") for b in first.members]
    assert verdict_of(*again).group == first.group
    assert verdict_of(again[0], replace(again[1], group=None)).group != first.group
    assert verdict_of(again[0]).group != first.group
