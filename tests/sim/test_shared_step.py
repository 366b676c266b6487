"""Exact mode's step: the standing quorum, a step that is computed again, and whose fault a bad step is."""

import itertools

import pytest
from msgspec.structs import replace
from simulator import runs, search
from simulator.checks import Violation
from simulator.scenario import Scenario, Settings
from simulator.world import EFFECT_MODELS

from torchtitan_monarch.ft.protocol import sharing, verdict
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import shared_step

EXACT = "sync_steps=1 step_seconds=0.5 quiet_at=30"
ONLY_THE_DEAD_HAS_COMMITTED = (
    "replicas=2",
    "half_commit at=10 slot=0",
    "cut at=10 slot=1 peer=roster phase=confirming seconds=1",
    "crash at=10 slot=1 phase=committing after=0.02",
)


def batches_by_step(job):
    batches = {}
    for commit in job.events("commit"):
        for shard, start, end in commit["data"]:
            batches.setdefault(commit["step"], set()).update((shard, batch) for batch in range(start, end))
    return batches


def longest_gap(job, replica):
    times = [commit["time"] for commit in job.events("commit", replica=replica)]
    return max(after - before for before, after in itertools.pairwise(times))


@pytest.mark.parametrize("host", ["controller", "torchrun"])
@pytest.mark.parametrize("replicas", [1, 3])
def test_steady_members_do_not_ask_the_lighthouse_even_to_save(play, monkeypatch, host, replicas):
    asked_at = []
    ask = EFFECT_MODELS[fx.RequestQuorum]

    def note_and_ask(world, process, effect):
        asked_at.append(world.now)
        ask(world, process, effect)

    monkeypatch.setitem(EFFECT_MODELS, fx.RequestQuorum, note_and_ask)
    faults = ["save at=12", "kill_lighthouse at=14", "pause_roster at=16 seconds=10"]
    job = play(EXACT, f"host={host} replicas={replicas} save_steps=0", *faults)
    assert max(asked_at) < 10 and longest_gap(job, 0) < 1
    assert len(job.events("checkpoint")) == 1


@pytest.mark.parametrize("data", ["", "indexed=true parts=4", "shards=7 passes=2 turn_steps=4"])
def test_each_step_has_the_same_data_through_faults(play, data):
    faults = [
        "crash at=6 slot=1",
        "pause at=12 slot=0 seconds=5",
        "half_commit at=20",
        "scale at=23 number=2",
    ]
    job = play(EXACT, "replicas=3 steps=50 quiet_at=90", data, *faults)
    assert job.events("sync_retried") and job.result.exit_status == 0
    assert batches_by_step(job) == batches_by_step(play(EXACT, "replicas=3 steps=50 quiet_at=90", data))


@pytest.mark.parametrize("replicas", [2, 4])
@pytest.mark.parametrize("at", [10.0, 10.2, 10.4])
@pytest.mark.parametrize(("fault", "seconds"), [("crash", 0.5), ("pause", 3.0), ("stick", 3.0)])
def test_a_lost_replica_costs_the_others_a_step_and_a_short_wait(play, replicas, at, fault, seconds):
    job = play(EXACT, f"replicas={replicas}", f"{fault} at={at} slot=1 seconds=8")
    longest_step = 0.55
    assert longest_gap(job, 0) < 2 * longest_step + seconds
    assert job.events("commit")[-1]["is_fast"]


@pytest.mark.parametrize("fault", ["scale number=3", "drain slot=1", "preempt slot=1 seconds=10"])
def test_a_planned_change_costs_no_step(play, fault):
    job = play(EXACT, f"{fault} at=10")
    assert len(job.events("replica_started")) == 3 and not job.events("sync_retried")


def test_members_that_have_all_stalled_abort_their_groups(play):
    job = play(EXACT, "pause at=10 slot=1 seconds=19", "stick at=10 slot=0 seconds=19")
    assert job.events("sync_retried", replica=0)[0]["time"] < 15 and job.is_unharmed


def test_with_the_roster_away_a_frozen_peer_is_not_waited_for_on_the_device(play):
    job = play(EXACT, "quiet_at=120", "pause_roster at=9 seconds=100", "pause at=10.1 slot=1 seconds=100")
    assert job.events("sync_retried", replica=0)[0]["time"] < 60 and job.is_unharmed


def test_an_unreadable_line_stops_the_job_before_a_second_replica_reads_it(play):
    job = play(EXACT, "replicas=3 indexed=true", "bad_line slot=0 number=60")
    assert job.values("replica_failed", "cause") == ["data"] and job.world.struck["bad_line"] == 1
    assert job.result.exit_status == 1 and job.saved.commit.step == 20


@pytest.mark.parametrize("min_replicas", [1, 2])
@pytest.mark.parametrize("budget", [0, 2])
def test_a_replica_that_crashes_at_every_step_does_not_get_the_data_blamed(play, min_replicas, budget):
    settings = f"min_replicas={min_replicas} max_skipped={budget} max_restarts=20 steps=60 quiet_at=300"
    job = play(EXACT, settings, "bad_host at=8 slot=1 seconds=30")
    assert len(job.events("replica_failed", replica=1)) >= 3 and not job.events("replica_failed", replica=0)
    assert job.events("host_blamed") and not job.events("bad_batch") and job.result.exit_status == 0


@pytest.mark.parametrize("kind", ["bad_batch", "deadly_batch", "nan_batch"])
@pytest.mark.parametrize("replicas", [2, 3, 6])
@pytest.mark.parametrize("budget", [0, 1])
def test_bad_data_stops_at_the_second_replica_and_loses_no_step(play, kind, replicas, budget):
    settings = f"replicas={replicas} max_skipped={budget} indexed=true steps=40 save_steps=500 quiet_at=300"
    job = play(EXACT, settings, f"{kind} slot=0 number={20 * replicas}")
    assert job.values("bad_batch", "batch") == [20 * replicas]
    assert set(job.values("restored", "step")) <= {0, 20}
    if replicas > 2 and kind != "nan_batch":
        assert job.world.struck[kind] == 2
    if budget:
        assert job.result.exit_status == 0 and job.saved.commit.total_tokens == 40 * replicas - 1
    else:
        assert job.result.exit_status == 1 and "max_skipped_batches" in job.result.detail
        assert job.saved.commit.step == 20


@pytest.mark.parametrize("kind", ["bad_batch", "nan_batch"])
def test_a_lone_replica_skips_data_that_fails_twice(play, kind):
    job = play(EXACT, "replicas=1 max_skipped=1 steps=40 quiet_at=300", f"{kind} slot=0 number=20")
    assert job.values("bad_batch", "batch") == [20] and job.result.exit_status == 0


def test_short_steps_wait_for_the_skip_of_data_that_gives_nan(play):
    settings = "step_seconds=0.01 max_skipped=1 steps=120 quiet_at=300"
    job = play(EXACT, settings, "nan_batch slot=1 number=99", "pause_roster phase=voting step=100 seconds=2")
    assert job.values("update_rejected", "replica") == [1, 0] and job.is_unharmed


@pytest.mark.parametrize("fault", ["nan_update", "huge_update"])
def test_a_replica_with_bad_gradients_is_named_and_its_rows_are_not_lost(play, fault):
    faults = [f"{fault} at={at} slot=1" for at in (6, 12, 18, 24)]
    job = play(EXACT, "replicas=3 max_skipped=2 steps=60 quiet_at=90", *faults)
    assert set(job.values("update_rejected", "replica")) == {1} and not job.events("bad_batch")
    assert job.is_unharmed and job.saved.commit.total_tokens == 180


@pytest.mark.parametrize(
    ("replicas", "phase", "depth", "budget"),
    [(2, "training", 7, 1), (2, "voting", 7, 1), (2, "confirming", 5, 2), (3, "confirming", 4, 1)],
)
def test_every_order_of_a_fast_step_keeps_the_rules(replicas, phase, depth, budget):
    world = search.world_at(Settings(replicas=replicas, sync_steps=1), phase, index=3)
    assert all(process.machine.sync.is_fast for process in world.processes.values())
    assert search.search(world, depth, budget, 100) > 300


def commit_the_shares_of_those_who_are_left(monkeypatch):
    monkeypatch.setattr(verdict, "_is_step_whole", lambda seated: all(ballot.update for ballot in seated))


def give_each_worker_only_its_usual_share(monkeypatch):
    deal = sharing.deal

    def deal_by_size(assignment, workers, step, data_spec):
        return deal(assignment, workers, step, replace(data_spec, global_passes=len(workers)))

    monkeypatch.setattr(sharing, "deal", deal_by_size)


def leave_out_part_of_a_cut_batch(monkeypatch):
    ranges_of = sharing._ranges_of

    def only_first_parts(pieces, *rest):
        return ranges_of([piece for piece in pieces if piece.is_reported], *rest)

    monkeypatch.setattr(sharing, "_ranges_of", only_first_parts)


def apply_any_sum(monkeypatch):
    monkeypatch.setattr(shared_step, "_is_usual", lambda *_: True)


def forget_a_sum_that_is_in_doubt(monkeypatch):
    step_confirming = shared_step.step_confirming

    def forget(state, event, effects):
        has_sum = getattr(event, "held_norm", None) is not None
        step_confirming(state, replace(event, held_norm=None) if has_sum else event, effects)

    monkeypatch.setattr(shared_step, "step_confirming", forget)


@pytest.mark.parametrize(
    ("sabotage", "lines", "complaint"),
    [
        (commit_the_shares_of_those_who_are_left, ["nan_batch slot=1 number=20"], "shared the step among"),
        (give_each_worker_only_its_usual_share, ["crash at=10 slot=1"], "should hold"),
        (leave_out_part_of_a_cut_batch, ["parts=4", "crash at=10 slot=1"], "rows are left out"),
        (apply_any_sum, ["nan_update at=10 slot=1"], "bad gradients"),
        (forget_a_sum_that_is_in_doubt, ONLY_THE_DEAD_HAS_COMMITTED, "two commits"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_checks_catch_a_wrong_step(monkeypatch, sabotage, lines, complaint):
    scenario = Scenario.parse("\n".join([EXACT, "replicas=3", *lines]))
    runs.run(scenario)
    sabotage(monkeypatch)
    with pytest.raises(Violation, match=complaint):
        runs.run(scenario)
