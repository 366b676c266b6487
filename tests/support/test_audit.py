"""The tests' own audit must see a fork."""

import pytest
from audit import lineage


def commit(replica, index, digest, epoch=1, participants=(0, 1)):
    shared = {"step": 4 * index, "lr": 0.1, "total_tokens": index, "participants": list(participants)}
    return {"event": "commit", "replica": replica, "epoch": epoch, "index": index, "digest": digest, **shared}


SHARED = [{"event": "job_started"}, commit(0, 1, "a"), commit(1, 1, "a")]


def test_two_digests_for_one_commit_fail_even_if_one_branch_wins():
    alone = [commit(0, 2, "b", participants=[0]), commit(1, 2, "c", participants=[1]), commit(1, 3, "d")]
    with pytest.raises(AssertionError, match="digests differ"):
        lineage([*SHARED, *alone])


def test_history_goes_back_only_where_the_job_says_so():
    again = [commit(0, 1, "z", epoch=2), commit(1, 1, "z", epoch=2)]
    with pytest.raises(AssertionError, match="abandoned unannounced"):
        lineage([*SHARED, *again])
    assert [each[0]["digest"] for each in lineage([*SHARED, {"event": "job_restarted"}, *again])] == ["z"]


def test_a_flipped_copy_is_passed_over_only_if_nothing_is_built_on_it():
    flip = {"event": "fault_injected", "kind": "bit_flip", "replica": 1}
    events = [*SHARED, flip, commit(0, 2, "good"), commit(1, 2, "bad")]
    assert len(lineage([*events, commit(0, 3, "c", participants=[0]) | {"parent": "good"}])) == 3
    with pytest.raises(AssertionError, match="digests differ"):
        lineage([*events, commit(1, 3, "c", participants=[1]) | {"parent": "bad"}])


def test_a_memory_copy_must_be_of_a_commit_that_was_made():
    restored = {"event": "restored", "replica": 0, "step": 4, "is_from_memory": True}
    assert lineage([*SHARED, restored | {"digest": "a"}])
    with pytest.raises(AssertionError, match="of no commit"):
        lineage([*SHARED, restored | {"digest": "z"}])
