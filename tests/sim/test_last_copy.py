"""No sound copy of the model is lost and no corrupt one is kept, and the checks of that are not blind."""

import pytest
from msgspec.structs import replace
from simulator import runs
from simulator.checks import Violation
from simulator.scenario import Scenario

from torchtitan_monarch.ft.protocol.replica import shutdown
from torchtitan_monarch.ft.protocol.roster import commands, failures, health, lifecycle, machine

each_method = pytest.mark.parametrize("method", ["sync_steps=1 step_seconds=0.5", "sync_steps=4"])

EXACT = "sync_steps=1 step_seconds=0.5 quiet_at=40 save_steps=500"
BESIDE_A_DEAD_PEER = ("cut at=20 slot=1 peer=world", "crash at=20 slot=1", "raise at=21 slot=0")
HIDDEN_FLIP_THEN_ERRORS = (
    "corrupt_commit slot=0 phase=confirming step=32",
    "bug slot=all number=33 seconds=30",
)
STUCK_WITH_THE_LAST_COPY = (
    "outage_seconds=60 quiet_at=120 save_steps=500",
    "crash at=10 slot=1",
    "cut at=10 slot=1 peer=0 phase=fetching",
    "stick at=11 slot=0",
    "fill_storage at=70 seconds=20",
)
PARTITION = (
    "host=torchrun sync_steps=1 step_seconds=0.5 save_steps=500",
    "crash at=10 slot=1",
    "cut at=10.8 slot=0 peer=world seconds=300",
    "kill_roster at=12 seconds=2",
)


def last_commit(job, before):
    return job.commits_between(0, before)[-1]["step"]


@each_method
@pytest.mark.parametrize("at", [20, 20.6, 21.1, 21.7])
def test_one_of_two_replicas_finds_its_own_flip_and_heals(play, method, at):
    job = play(method, "quiet_at=40 save_steps=0", f"corrupt at={at} slot=1 phase=training after=0.1")
    assert job.values("state_corrupt", "replica") == [1]
    assert job.is_unharmed and all(job.values("commit", "is_sound"))


@each_method
def test_a_flip_that_neither_can_find_has_both_copies_set_aside(play, method):
    job = play(method, "save_steps=0", "corrupt_commit slot=1 at=20")
    assert sorted(job.values("checkpoint_set_aside", "replica", "is_sound")) == [(0, True), (1, False)]
    assert not job.events("checkpoint") and job.result.exit_status == 1


@pytest.mark.parametrize("corrupt", [0, 1])
def test_the_sound_copy_is_rescued_whichever_replica_raises_first(play, corrupt):
    job = play(EXACT, f"corrupt at=20 slot={corrupt}", "raise at=20.1 slot=0", "raise at=20.3 slot=1")
    assert job.values("checkpoint", "replica", "step")[0] == (1 - corrupt, last_commit(job, 20.1))
    assert all(job.values("commit", "is_sound"))


@each_method
def test_replicas_that_have_all_raised_compare_their_copies_before_one_is_saved(play, method):
    job = play(method, "replicas=3 save_steps=500", *HIDDEN_FLIP_THEN_ERRORS)
    assert job.values("checkpoint", "step", "is_sound")[0] == (32, True)
    job = play(method, "replicas=2 save_steps=500", *HIDDEN_FLIP_THEN_ERRORS)
    assert sorted(job.values("checkpoint_set_aside", "step", "is_sound")) == [(32, False), (32, True)]
    assert not job.events("checkpoint", step=32, is_sound=False)


@pytest.mark.parametrize("host", ["host=controller", "host=torchrun"])
def test_a_replica_that_raises_beside_a_dead_peer_saves_its_copy(play, host):
    job = play(host, EXACT, *BESIDE_A_DEAD_PEER)
    assert job.values("checkpoint", "replica", "step")[0] == (0, last_commit(job, 21))


def test_a_replica_that_raises_is_named_at_once_and_kept_until_the_next_commit(play):
    job = play("sync_steps=40 save_steps=0", "raise at=14 slot=0")
    (failed,) = job.events("replica_failed")
    successor = job.events("replica_started", replica=0, attempt=1)[0]
    assert failed["time"] < 14.5 and job.commits_between(14, 60)[0]["time"] < successor["time"]
    assert not job.events("checkpoint")


def test_a_replica_that_raises_saves_first_if_the_others_are_too_few_to_commit(play):
    job = play("min_replicas=2 save_steps=0", "raise at=20 slot=0")
    assert job.values("checkpoint", "replica", "step") == [(0, last_commit(job, 20))]
    assert not job.events("job_restarted")


def test_a_stuck_replica_saves_the_last_copy_before_the_job_starts_again(play):
    job = play(*STUCK_WITH_THE_LAST_COPY)
    assert job.values("restored", "step")[2] == job.values("checkpoint", "step")[0] == last_commit(job, 60)


def test_a_new_lighthouse_waits_for_a_replica_that_trains_on_behind_a_cut(play):
    job = play(*PARTITION, "quiet_at=320")
    assert job.says("replica 0, whose host does not answer")
    assert job.values("restored", "step") == [0, 0] and last_commit(job, 310) > 500


def test_past_the_outage_timeout_the_job_goes_on_and_the_other_branch_is_saved(play):
    job = play(*PARTITION, "quiet_at=320 outage_seconds=60")
    assert 74 < job.values("restored", "time")[2] < 85
    saved = job.values("checkpoint", "replica", "step") + job.values(
        "checkpoint_set_aside", "replica", "step"
    )
    assert (0, max(commit["step"] for commit in job.events("commit", epoch=1))) in saved


def test_a_new_lighthouse_does_not_wait_for_a_lost_host_that_the_job_has_gone_on_without(play):
    job = play(
        "host=torchrun replicas=3 quiet_at=200",
        "cut at=5 slot=2 peer=world",
        "crash at=6 slot=2",
        "kill_roster at=40 seconds=2",
        "crash at=45 slot=1",
    )
    assert len(job.commits_between(50, 70)) > 20 and not job.events("job_restarted")


def test_the_last_of_many_replicas_does_not_wait_long_for_its_turn_to_save(play):
    crashes = [f"crash at=8.1 slot={slot}" for slot in range(31)]
    job = play("replicas=32 save_steps=0", "kill_roster at=8", *crashes)
    assert job.values("checkpoint", "replica") == [31] and job.values("checkpoint", "time")[0] < 80


def kill_a_failed_replica_if_a_peer_looks_well(monkeypatch):
    monkeypatch.setattr(failures, "_PLANNED", ("preempted", "surplus", "exception"))


def open_an_epoch_without_waiting_for_a_rescue(monkeypatch):
    monkeypatch.setattr(lifecycle, "_is_best_copy_awaited", lambda *_: False)


def take_a_host_for_dead_after_15_seconds(monkeypatch):
    step = machine.step

    def forget_the_unreachable(s, event, now):
        is_overdue = s.now > 15 and getattr(event, "unreachable", ())
        return step(s, replace(event, unreachable=()) if is_overdue else event, now)

    monkeypatch.setattr(machine, "step", forget_the_unreachable)


def give_up_on_a_frozen_replica_at_its_hang_timeout(monkeypatch):
    watch_stall = health._watch_stall

    def hurry(s, entry, stall, well, out):
        return watch_stall(s, entry, stall._replace(seconds=stall.seconds * 45), well, out)

    monkeypatch.setattr(health, "_watch_stall", hurry)


def end_at_the_second_signal(monkeypatch):
    monkeypatch.setattr(lifecycle, "_SIGNALS_TO_END", 2)


def drop_disputed_copies(monkeypatch):
    monkeypatch.setattr(failures, "_is_last_copy", lambda s, entry: not s.is_disputed(entry))


def save_a_copy_without_comparing(monkeypatch):
    monkeypatch.setattr(failures, "_compare_copies", lambda s, out: s)


def set_every_rescue_aside(monkeypatch):
    become_rescuing = shutdown.become_rescuing

    def set_aside(state, *rest):
        state.shutdown.sets_aside = True
        become_rescuing(state, *rest)

    monkeypatch.setattr(shutdown, "become_rescuing", set_aside)


def roll_back_without_saving(monkeypatch):
    monkeypatch.setattr(commands, "_need_not_wait_for_save", lambda *_: True)
    monkeypatch.setattr(failures, "_is_last_copy", lambda s, entry: entry.failure.cause != "restart")


@pytest.mark.parametrize(
    ("sabotage", "lines", "complaint"),
    [
        (kill_a_failed_replica_if_a_peer_looks_well, [EXACT, *BESIDE_A_DEAD_PEER], "had the only copy"),
        (
            open_an_epoch_without_waiting_for_a_rescue,
            STUCK_WITH_THE_LAST_COPY,
            "still has newer work",
        ),
        (take_a_host_for_dead_after_15_seconds, [*PARTITION, "quiet_at=320"], "newer work"),
        (
            give_up_on_a_frozen_replica_at_its_hang_timeout,
            ["replicas=1", "pause at=20 seconds=30"],
            "had the only copy",
        ),
        (end_at_the_second_signal, ["sync_steps=100 save_steps=0", "stop at=30", "stop at=32"], "unsaved"),
        (drop_disputed_copies, ["corrupt_commit slot=1 at=20"], "had the only copy"),
        (save_a_copy_without_comparing, [EXACT, *HIDDEN_FLIP_THEN_ERRORS], "corrupt copy was published"),
        (set_every_rescue_aside, ["raise at=20 slot=all"], "could have gone on"),
        (roll_back_without_saving, ["rollback at=20"], "had the only copy"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_no_exemption_hides_a_loss(monkeypatch, sabotage, lines, complaint):
    scenario = Scenario.parse("\n".join(lines))
    runs.run(scenario)
    sabotage(monkeypatch)
    with pytest.raises(Violation, match=complaint):
        runs.run(scenario)
