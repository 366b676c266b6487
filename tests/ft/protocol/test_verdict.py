"""The quorum's decision, over any mix of ballots."""

import math

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT, CommitIndex, Member
from torchtitan_monarch.ft.protocol.messages import Addresses, Ballot, Prepared, Update
from torchtitan_monarch.ft.protocol.rules import Rules
from torchtitan_monarch.ft.protocol.schedule import Schedule
from torchtitan_monarch.ft.protocol.verdict import decide, member_set_of

seeded = settings(derandomize=True, max_examples=300, deadline=None)
HEAD = CommitIndex(1, 3)


def ballot(slot, attempt=0, tokens=10, norm=1.0, awaits=(), **fields):
    update = Update(tokens=(tokens,), norms=(norm,), lr_sums=(1.0,), usual_norms=(1.0,))
    usual = {"job": "j", "term": 5, "parent": HEAD, "parent_id": "head", "digest": "a", "has_seat": True}
    usual |= {
        "update": None if tokens is None else update,
        "awaited": member_set_of(Member(n, 0) for n in awaits),
    }
    return Ballot(member=Member(slot, attempt), **usual | fields)


def verdict_of(*ballots, **fields):
    rules = Rules(job="j", num_replicas=6, min_replicas=1, total_steps=99, schedule=Schedule(4, 1, 0))
    return decide(ballots, replace(rules, **fields))


def slots(verdict):
    return [each.member.slot for each in verdict.members]


any_ballots = st.lists(
    st.builds(
        ballot,
        st.integers(0, 5),
        attempt=st.integers(0, 2),
        job=st.sampled_from("jjjk"),
        parent=st.sampled_from([NO_COMMIT, CommitIndex(1, 2), HEAD, HEAD]),
        digest=st.sampled_from("aaab"),
        has_seat=st.booleans(),
        tokens=st.none() | st.integers(0, 1000),
        norm=st.sampled_from([0.5, 1.0, 2.0, 1e6, math.nan, math.inf]),
    ),
    max_size=8,
    unique_by=lambda each: each.member,
)


@seeded
@given(any_ballots, st.randoms(use_true_random=False))
def test_every_member_reaches_the_same_verdict_from_what_travels(ballots, random):
    received = msgspec.msgpack.decode(msgspec.msgpack.encode(ballots), type=list[Ballot])
    random.shuffle(received)
    ours, theirs = verdict_of(*ballots), verdict_of(*received)
    assert (ours.action, ours.excluded, ours.id) == (theirs.action, theirs.excluded, theirs.id)


@seeded
@given(any_ballots, st.integers(1, 3))
def test_only_sound_updates_of_one_state_are_averaged(ballots, min_replicas):
    verdict = verdict_of(*ballots, min_replicas=min_replicas)
    if verdict.action != "reduce":
        return
    assert len(set(slots(verdict))) == len(verdict.members) >= min_replicas
    assert len({(b.parent, b.digest, b.job) for b in verdict.members}) == 1
    assert verdict.parent != NO_COMMIT
    assert any(b.has_seat for b in verdict.members)
    assert all(math.isfinite(update.norms[0]) for update in verdict.updates.values())
    assert math.isclose(sum(verdict.weights(b.member)[0] for b in verdict.members), 1)
    assert verdict.writer in verdict.updates


def test_updates_are_weighted_by_their_tokens_and_a_joiner_has_none():
    verdict = verdict_of(ballot(0, tokens=30), ballot(1, tokens=10), ballot(2, tokens=None))
    assert [verdict.weights(b.member) for b in verdict.members] == [[0.75], [0.25], [0.0]]


def test_replicas_with_no_seat_commit_nothing_by_themselves():
    for parent in (NO_COMMIT, HEAD):
        verdict = verdict_of(*(ballot(slot, parent=parent, has_seat=False) for slot in (0, 1)))
        assert verdict.action == "wait" and not verdict.members


def test_a_copy_is_no_second_opinion():
    corrupt, right = ballot(0, digest="b"), ballot(1)
    assert verdict_of(corrupt, right, ballot(2, digest="b", has_seat=False)).action == "split"
    assert verdict_of(corrupt, right, ballot(2)).excluded == {corrupt.member: "corrupt"}


def test_an_outlier_is_left_out_once_it_has_renounced_its_seat():
    first = verdict_of(ballot(0, norm=11.0), ballot(1, awaits=(0, 1)))
    assert (first.action, first.excluded) == ("wait", {Member(0, 0): "rejected"})
    renounced = ballot(0, tokens=None, parent=NO_COMMIT, has_seat=False, renounced=HEAD)
    second = verdict_of(renounced, ballot(1, awaits=(0, 1)))
    assert (second.action, slots(second)) == ("reduce", [1])


def test_a_member_that_is_missing_is_waited_for_and_its_successor_is_no_stand_in():
    assert verdict_of(ballot(0, awaits=(0, 1))).detail == "replica 1"
    assert verdict_of(ballot(0, awaits=(0, 1)), ballot(1, attempt=1, renounced=HEAD)).action == "wait"


def test_a_commit_in_doubt_stands_if_all_have_prepared_it_or_one_has_applied_it():
    doubt = {"prepared": Prepared("next", 4)}
    assert verdict_of(ballot(0, **doubt), ballot(1, **doubt)).adopted == "next"
    assert (
        verdict_of(ballot(0, **doubt), ballot(1, parent=CommitIndex(1, 4), parent_id="next")).adopted
        == "next"
    )
    assert verdict_of(ballot(0, **doubt), ballot(1)).action == "reduce"
    assert verdict_of(ballot(0, **doubt), ballot(1, term=4)).action == "wait"


def test_a_stale_attempt_and_another_job_have_no_vote():
    later = CommitIndex(1, 9)
    verdict = verdict_of(ballot(0, parent=later), ballot(0, attempt=1), ballot(1, job="k", parent=later))
    assert [b.member for b in verdict.members] == [Member(0, 1)]


def test_an_excused_stay_has_no_vote_although_it_has_no_successor():
    cut_off = ballot(1, parent=CommitIndex(1, 9))
    assert slots(verdict_of(ballot(0, excused=(cut_off.member,)), cut_off)) == [0]
    assert slots(verdict_of(ballot(0, excused=(cut_off.member,)), ballot(1, attempt=1))) == [0, 1]


def test_the_ballots_of_a_thousand_replicas_fit_in_one_message():
    large = ballot(999, awaits=range(1000), addresses=Addresses(state=("192.168.100.100:65535",) * 8))
    assert 1000 * len(msgspec.json.encode(large)) < 4 << 20


def test_a_shared_step_is_committed_only_with_the_gradients_of_all_its_workers():
    def worker(slot, among, **fields):
        plain = ballot(slot, **fields)
        workers = member_set_of(Member(each, 0) for each in among).check
        return replace(plain, update=replace(plain.update, workers=workers))

    def action(*ballots):
        return verdict_of(*ballots, is_per_step=True).action

    joiner = ballot(2, tokens=None, has_seat=False)
    assert action(worker(0, (0, 1)), worker(1, (0, 1)), joiner) == "reduce"
    assert action(worker(0, (0, 1)), joiner) == "resume"
    assert action(worker(0, (0, 1)), ballot(1, tokens=None)) == "resume"
    assert action(worker(0, (0, 1), wants_stop=True)) == "close"


def test_a_group_is_kept_only_while_all_members_have_it_open():
    first = verdict_of(ballot(0), ballot(1))
    again = [replace(b, group=first.group, term=6) for b in first.members]
    assert verdict_of(*again).group == first.group
    assert verdict_of(again[0], replace(again[1], group=None)).group != first.group
    assert verdict_of(again[0]).group != first.group
