import pickle
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_run import ScriptedRun

from torchtitan_monarch.ft.protocol.ledger import Commit, CommitIndex, Member
from torchtitan_monarch.ft.replica.step_sync import must_list_members
from torchtitan_monarch.observe.events import read_events
from torchtitan_monarch.observe.incidents import IncidentTracker
from torchtitan_monarch.observe.notices import describe_event, describe_fact
from torchtitan_monarch.observe.state import JobState
from torchtitan_monarch.observe.summary import summarize


def time_spent(run):
    return {use: seconds for use, seconds in asdict(summarize(run.dir).state.time_spent).items() if seconds}


def test_a_run_without_faults(tmp_path):
    run = ScriptedRun(tmp_path).launch().round(blocked_seconds=2.5).round(blocked_seconds=2.5).finish()
    summary = summarize(tmp_path)
    assert time_spent(run) == {"startup": 10, "training": 40, "sync": 10}
    assert summary.goodput == 0.8
    assert summary.participants == [2, 2]
    assert [loss.loss for loss in summary.losses] == pytest.approx([100 / s + 0.5 for s in range(1, 21)])
    assert [summary.tokens_at(step) for step in (5, 10, 15, 21)] == [1000, 2000, 3000, None]


def test_every_reader_has_the_members_of_a_large_job_whose_first_slot_reports_last(tmp_path):
    run, live, reported, sizes = ScriptedRun(tmp_path), JobState(), {}, []
    # A resume with fewer replicas, and then a return to a live copy, which leaves the members as they were.
    for step, (epoch, size) in enumerate([(1, 66)] * 2 + [(2, 65)] * 2 + [(3, 65)] * 2, 1):
        members = tuple(Member(slot, 0) for slot in range(size))
        commit = Commit(commit_index=CommitIndex(epoch, step), members=members, member_steps=(1,) * size)
        for slot in (2, 1, 0):
            lists = {"participants": list(range(size)), "participant_steps": [1] * size}
            is_listed = must_list_members(commit, reported.get(slot, Commit()), slot)
            assert is_listed == (slot == 0 or step % 2 == 1)
            run.emit("commit", replica=slot, step=step, epoch=epoch, index=step, **lists if is_listed else {})
            live.apply(run.events[-1])
            assert len(live.commit.participants) == size
            reported[slot] = commit
            sizes.append(size)

    assert summarize(tmp_path).participants == sizes[::3]
    for key in ("participants", "participant_steps"):
        assert [len(event[key]) for event in read_events(tmp_path)] == sizes


def test_a_recovery_has_four_phases_and_costs_goodput(tmp_path):
    run = ScriptedRun(tmp_path).launch().round()
    run.emit("fault_injected", 3, replica=1, kind="kill")
    run.fail(1, after=1).recover(1).round().finish()
    summary = summarize(tmp_path)
    (recovery,) = summary.recoveries
    assert recovery.phases == {"detect": 1, "promote": 3, "fetch": 2, "regroup": 10}
    assert (recovery.seconds, recovery.donor, recovery.failure.hosts) == (16, 0, ("node1",))
    assert time_spent(run) == {"startup": 10, "training": 59, "lost": 4, "recovery": 15}
    assert [span.state for span in summary.spans if span.replica == 1] == [
        "starting", "training", "restarting", "fetching", "regrouping", "training",
    ]  # fmt: skip
    assert len(summary.losses) == 30


def test_a_fault_that_was_survived_is_not_blamed_for_a_later_failure(tmp_path):
    run = ScriptedRun(tmp_path).launch()
    run.emit("fault_injected", replica=1, kind="slow")
    run.round().fail(1).recover(1)
    assert "detect" not in summarize(tmp_path).recoveries[0].phases


def test_a_second_failure_or_a_late_commit_does_not_end_the_outage(tmp_path):
    run = ScriptedRun(tmp_path).launch().round().fail(1)
    run.emit("commit", replica=1, attempt=0, step=10)
    run.fail(1, after=4, cause="startup").recover(1)
    summary = summarize(tmp_path)
    assert len(summary.failures) == 2
    assert summary.recovery_seconds == [19]


def test_a_slot_that_is_given_up_stays_in_the_denominator(tmp_path):
    run = ScriptedRun(tmp_path).launch().round().fail(1)
    run.emit("replica_given_up", replica=1)
    run.round().finish()
    summary = summarize(tmp_path)
    assert summary.goodput == 0.75
    assert [recovery.seconds for recovery in summary.recoveries] == [None]


def test_a_rejected_update_is_lost_work(tmp_path):
    run = ScriptedRun(tmp_path).launch().round()
    run.up.remove(1)
    run.emit("update_rejected", 4, replica=1, step=14)
    run.round(joiners=(1,))
    assert time_spent(run) == {"startup": 10, "training": 34, "lost": 4, "recovery": 10}


def test_a_resumed_run_drops_the_steps_after_its_checkpoint(tmp_path):
    run = ScriptedRun(tmp_path).launch().round().round()
    run.now += 3600
    run.launch(step=10).round().round().finish()
    summary = summarize(tmp_path)
    assert [loss.step for loss in summary.losses] == list(range(1, 31))
    assert [commit.step for commit in summary.commits] == [10, 20, 30]
    assert time_spent(run) == {"startup": 20, "training": 60, "lost": 20}
    assert summary.state.num_forks == 0


@pytest.mark.parametrize("is_announced", [True, False])
def test_a_restart_from_disk_goes_back_but_a_late_starter_does_not(tmp_path, is_announced):
    run = ScriptedRun(tmp_path).launch().round().round()
    run.emit("restored", replica=1, step=0, path=None)
    assert summarize(tmp_path).state.step == 20
    run.fail(0).fail(1)
    if is_announced:
        run.emit("job_restarted")
    run.emit("restored", replica=0, step=10, path="checkpoint/step-10")
    summary = summarize(tmp_path)
    assert (summary.state.step, [rewind.step for rewind in summary.rewinds]) == (10, [10])


def test_a_death_that_nobody_reports_shows_as_absence(tmp_path):
    run = ScriptedRun(tmp_path).launch().round()
    run.up.remove(1)
    run.round().round()
    summary = summarize(tmp_path)
    assert summary.state.slots[1].state == "absent"
    assert len(summary.losses) == 30
    assert summary.goodput == pytest.approx(40 / 60)


def test_the_state_does_not_grow_with_the_run(tmp_path):
    run, state = ScriptedRun(tmp_path).launch(), JobState()
    sizes = []
    for _ in range(2):
        for _ in range(80):
            run.round().fail(1).recover(1)
        while run.events:
            state.apply(run.events.pop(0))
        sizes.append(len(pickle.dumps(state)))
    assert sizes[1] < sizes[0] + 100


NAMES = [
    "job_started", "job_restarted", "job_finished", "replica_started", "replica_ready", "restored", "step",
    "validation", "commit", "replica_failed", "standby_failed", "lighthouse_failed", "replica_rejoined",
    "replica_given_up", "fault_injected", "update_rejected", "waiting", "checkpoint", "from_the_future",
    "replica_excused", "replica_readmitted", "batch_skipped", "checkpoint_set_aside", "config_changed",
    "fault_cost", "memory_copy", "spare_hosts", "host_lost", "host_replaced",
]  # fmt: skip
FIELDS = [
    "time", "step", "loss", "num_replicas", "total_steps", "participants", "hosts", "seconds",
    "blocked_seconds", "digest", "detail", "status", "reason", "epoch", "index", "steps", "batches", "lr",
]  # fmt: skip
VALUES = st.sampled_from([None, -1, 0, 1, 2, 30, 2.5, "nan", "text", [0], [0, 1], {}])
EVENTS = st.builds(
    lambda name, replica, fields: {"event": name, "replica": replica, **fields},
    st.sampled_from(NAMES),
    st.sampled_from([0, 1, None]),
    st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=5),
)


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(EVENTS, min_size=10, max_size=40))
def test_any_order_of_incomplete_events_gives_sound_figures(events):
    state, incidents = JobState(), IncidentTracker()
    for event in events:
        incidents.apply(event, facts := state.apply(event), state)
        lines = [describe_event(event), *map(describe_fact, facts)]
        assert all(line.isprintable() for line in lines if line)
        assert min(asdict(state.time_spent).values()) >= 0
        assert 0 <= (state.time_spent.goodput or 0) <= 1
        assert (state.seconds_left or 0) >= 0
