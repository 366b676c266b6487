"""A job goes on from the newest memory copy that is whole and sound, and the checks of that are not blind."""

import pytest
from msgspec.structs import replace
from simulator import runs
from simulator.checks import Violation
from simulator.scenario import Scenario

from torchtitan_monarch.ft.protocol.ledger import NO_COMMIT
from torchtitan_monarch.ft.protocol.roster import hand_over, memory_copies, memory_sources, spills

EXACT = "sync_steps=1 step_seconds=0.5"
each_method = pytest.mark.parametrize("method", [EXACT, "sync_steps=4"])
each_launcher = pytest.mark.parametrize("launcher", ["host=controller", "host=torchrun"])

LONE = "replicas=1 copies=true save_steps=0 quiet_at=25"
ON_TWO_HOSTS = f"{LONE} hosts_per_replica=2 ranks_per_host=2 spares=1"
WITH_CHECKPOINTS = "save_steps=16"
STOP_IN_RECOVERY = ("crash at=15", "stop at=15.5")
POWER_CUT = (ON_TWO_HOSTS, EXACT, "quiet_at=80", "power_cut at=15 slot=0 number=2")
CUT_FROM_THE_CONTROLLER = (LONE, EXACT, "spares=1 quiet_at=60", "cut at=15 slot=0 peer=roster seconds=40")
CUT_FROM_ALL = (LONE, EXACT, "spares=1 quiet_at=60", "cut at=15 slot=0 peer=world seconds=40")
PARTNER_FAR_BEHIND = (
    LONE,
    EXACT,
    "spares=1 quiet_at=100 copy_steps=1000",
    "cut at=60 slot=0 peer=world seconds=30",
)


def restores(job):
    """Return the step of each restore after the job's first start, and whether it was from memory."""
    restored = job.values("restored", "step", "is_from_memory")
    return restored[job.world.settings.replicas :]


def steps_lost(job, at):
    return job.commits_between(0, at)[-1]["step"] - restores(job)[0][0]


def spills_of(job):
    return [event["step"] for event in job.events("checkpoint", is_spill=True)]


# Losing ranks and hosts


@each_launcher
@each_method
def test_a_lone_replica_is_killed_again_and_again_and_loses_little(play, launcher, method):
    times = [10, 17.3, 24.6, 31.9]
    job = play(launcher, method, LONE, "quiet_at=35", *(f"crash at={at}" for at in times))
    for at, (step, is_from_memory) in zip(times, restores(job), strict=True):
        assert is_from_memory and job.commits_between(0, at)[-1]["step"] - step <= 5
    assert job.values("job_restarted", "step", "is_from_memory") == restores(job)
    assert not job.events("checkpoint")


@each_launcher
@each_method
def test_sharded_replicas_that_die_together_each_read_their_own_hosts(play, launcher, method):
    deaths = [f"crash at=15 slot={slot} phase=copying after={0.44 - 0.03 * slot}" for slot in (0, 1)]
    job = play(launcher, method, ON_TWO_HOSTS, "replicas=2 spares=0", *deaths)
    assert [is_from_memory for _, is_from_memory in restores(job)] == [True, True]
    assert not any(job.values("restored", "remote_ranks")) and steps_lost(job, 17) == 0


@each_launcher
@each_method
@pytest.mark.parametrize("after", [0, 0.1, 0.3, 0.6])
def test_a_lost_host_costs_no_checkpoint_however_torn_the_newest_copy_is(play, launcher, method, after):
    job = play(launcher, method, ON_TWO_HOSTS, f"lose_host at=15 slot=0 number=2 phase=copying after={after}")
    assert restores(job)[0][1] and steps_lost(job, 17) <= 8
    assert job.values("restored", "remote_ranks")[1] == [2, 3]


@each_method
def test_a_lost_partner_is_replaced(play, method):
    job = play(method, LONE, "spares=1 quiet_at=35", "lose_partner at=10 slot=0", "lose_host at=25 slot=0")
    assert restores(job)[0][1] and steps_lost(job, 25) <= 5


@each_launcher
def test_losing_a_host_with_its_partner_falls_back_to_disk(play, launcher):
    job = play(launcher, ON_TWO_HOSTS, WITH_CHECKPOINTS, "lose_pair at=15 slot=0")
    saved = [event["step"] for event in job.events("checkpoint") if event["time"] < 15]
    assert restores(job) == [(saved[-1], False)]


def test_the_partner_is_in_another_rack_if_there_is_one(play):
    job = play(LONE, "hosts_per_replica=4 racks=2")
    hosts = job.world.leased
    assert all(hosts[host.orders.partner].rack != host.rack for host in hosts.values())


@pytest.mark.parametrize(("method", "is_from_memory"), [(EXACT, True), ("sync_steps=4", False)])
def test_the_parts_of_two_replicas_combine_only_with_a_sync_at_every_step(play, method, is_from_memory):
    losses = ["lose_host at=15 slot=0 number=1", "lose_host at=15 slot=1 number=2"]
    job = play(method, ON_TWO_HOSTS, WITH_CHECKPOINTS, "replicas=2", *losses)
    assert restores(job)[0][1] == is_from_memory


@each_launcher
@pytest.mark.parametrize(
    "fault", ["crash", "raise", "pause seconds=8", "kill_lighthouse", "cut_store seconds=4"]
)
def test_a_fault_during_a_recovery_keeps_the_copy(play, launcher, fault):
    job = play(launcher, EXACT, LONE, "crash at=10", f"{fault} at=10 phase=restoring")
    assert restores(job) and all(is_from_memory for _, is_from_memory in restores(job))
    assert steps_lost(job, 10) <= 3


def test_a_new_lighthouse_goes_on_from_the_stores(play):
    job = play("host=torchrun", ON_TWO_HOSTS, "kill_roster at=14 seconds=2", "crash at=15")
    assert restores(job)[0][1] and steps_lost(job, 15) <= 5


# Corrupt copies


def test_a_corrupt_part_is_read_from_the_partner(play):
    job = play(
        ON_TWO_HOSTS, "rot at=15 slot=0 phase=copying after=0.9", "crash at=15 phase=copying after=0.91"
    )
    [dropped] = job.values("part_dropped", "step")
    assert restores(job) == [(dropped, True)] and len(job.values("restored", "remote_ranks")[1]) == 1


@each_launcher
def test_a_part_that_is_corrupt_everywhere_sends_the_job_to_the_older_copy(play, launcher):
    faults = ["rot_everywhere at=15 slot=0 phase=copying after=0.9", "crash at=15 phase=copying after=0.91"]
    job = play(launcher, ON_TWO_HOSTS, *faults)
    newer, older = job.values("job_restarted", "step")
    assert restores(job) == [(older, True)] and older == newer - 4


def test_a_whole_copy_that_cannot_be_read_is_spilled(play):
    cut = "cut_store at=15 slot=0 number=2 phase=restoring seconds=2"
    job = play(ON_TWO_HOSTS, "lose_host at=15 slot=0 number=2", cut)
    assert job.events("restore_failed") and restores(job) == [(*spills_of(job), False)]


HIDDEN_FLIP_THEN_DEATHS = (
    "copies=true copy_steps=1 save_steps=16 quiet_at=25",
    "corrupt_commit at=15 slot=0 phase=confirming",
    "crash at=15 slot=all phase=copying after=0.5",
)


@pytest.mark.parametrize("replicas", [2, 3])
def test_a_flip_inside_a_digest_is_outvoted_among_the_copies_or_passed_over(play, replicas):
    job = play(f"replicas={replicas}", *HIDDEN_FLIP_THEN_DEATHS)
    [flipped] = job.events("commit", is_sound=False)
    assert restores(job)[0] == (flipped["step"] if replicas == 3 else flipped["step"] - 4, True)


@each_method
def test_a_copy_that_is_not_finite_loses_against_a_single_sound_one(play, method):
    job = play(method, "save_steps=0 quiet_at=25", "nan_commit slot=1 at=15")
    assert job.values("state_corrupt", "replica") == [1] and job.is_unharmed


def test_a_copy_that_is_not_finite_is_not_rescued_in_place_of_a_sound_one(play):
    job = play(
        EXACT,
        "save_steps=500",
        "nan_commit slot=0 phase=confirming step=32",
        "bug slot=all number=33 seconds=30",
    )
    assert job.values("checkpoint", "replica", "step", "is_sound")[0] == (1, 32, True)
    assert not job.events("checkpoint_set_aside")


# Spills


@each_launcher
@each_method
def test_a_stop_during_a_recovery_spills_the_copy(play, launcher, method):
    job = play(launcher, method, ON_TWO_HOSTS, *STOP_IN_RECOVERY)
    assert spills_of(job) == [job.saved.commit.step] == job.values("job_restarted", "step")


def test_a_spill_that_finds_a_corrupt_part_takes_the_partners_at_once(play):
    faults = ["rot at=15 slot=0 phase=copying after=0.9", "crash at=15 phase=copying after=0.91"]
    job = play(ON_TWO_HOSTS, *faults, "stop at=15 phase=copying after=1.2")
    [failed] = job.events("checkpoint_failed")
    [saved] = job.events("checkpoint", step=failed["step"])
    assert saved["time"] < failed["time"] + 2


def test_a_job_that_fails_for_good_spills_the_copy(play):
    job = play(LONE, "max_restarts=1", "crash at=15", "crash at=15 phase=restoring")
    assert job.result.exit_status == 1 and spills_of(job) == job.values("job_restarted", "step")


@each_launcher
def test_a_rollback_during_a_recovery_spills_the_copy_and_never_returns_to_it(play, launcher):
    faults = ["crash at=13.5", "rollback at=14 number=2", "crash at=14 phase=restoring"]
    job = play(launcher, LONE, WITH_CHECKPOINTS, *faults)
    [spilled] = spills_of(job)
    assert spilled > 32 and restores(job) == [(16, False)]


def test_a_long_recovery_spills_the_copy_and_still_goes_on_from_memory(play):
    job = play(LONE, "quiet_at=100 hang_seconds=100", "crash at=15", "pause at=15.6 seconds=70")
    assert restores(job) == [(*spills_of(job), True)] and job.world.storage.history


def test_a_notice_on_the_only_host_with_the_copy_spills_it(play):
    job = play(LONE, "crash at=15", "notice_host at=15.1 seconds=2")
    assert restores(job) == [(*spills_of(job), False)] and steps_lost(job, 15) <= 5


def test_a_stop_waits_for_the_storage_but_not_for_ever(play):
    job = play(LONE, "quiet_at=60", *STOP_IN_RECOVERY, "fill_storage at=15 seconds=30")
    assert job.says("to write their memory copy") and spills_of(job)
    job = play(LONE, "outage_seconds=60 quiet_at=300", *STOP_IN_RECOVERY, "fill_storage at=15")
    assert job.result.exit_status == 1 and "is not saved" in job.result.detail


def test_the_stores_know_when_they_hold_the_last_copy():
    world = runs.new_world(Scenario.parse(f"{LONE}\ncrash at=15"))

    def needed_at(time):
        while world.now < time:
            world.advance()
        return {host.orders.needed for host in world.leased.values()}

    assert needed_at(14) == {NO_COMMIT} != needed_at(16) and needed_at(20) == {NO_COMMIT}


# The last replica leaves


@each_method
@pytest.mark.parametrize(
    "lines",
    [
        (ON_TWO_HOSTS, "drain_host at=15 slot=0"),
        (ON_TWO_HOSTS, "drain at=15 slot=0"),
        (ON_TWO_HOSTS, "host=torchrun", "drain at=15 slot=0"),
        (ON_TWO_HOSTS, "notice_host at=15 slot=0 seconds=4"),
        (LONE, "spares=1", "preempt at=15 seconds=4"),
    ],
    ids=["drain_host", "drain", "torchrun", "notice", "signal"],
)
def test_the_last_replica_leaves_with_no_loss_and_no_checkpoint(play, method, lines):
    job = play(method, *lines)
    [(step, is_from_memory)] = restores(job)
    assert is_from_memory and step == job.events("commit", epoch=1)[-1]["step"]
    assert not job.events("checkpoint")


@pytest.mark.parametrize(
    "lines",
    [
        (LONE, "notice_host at=15 slot=0 seconds=4"),
        (ON_TWO_HOSTS, "partners=false", "drain at=15 slot=0"),
        (
            LONE,
            "spares=1 quiet_at=60",
            "notice_host at=15 slot=0 seconds=30",
            "cut_store at=15 slot=0 seconds=14",
        ),
        (ON_TWO_HOSTS, "host=torchrun", "preempt at=15 seconds=4"),
    ],
    ids=["no_other_host", "no_room", "cut_off", "torchrun"],
)
def test_the_last_replica_saves_if_its_copy_cannot_reach_a_host_that_stays(play, lines):
    job = play(*lines)
    assert job.values("checkpoint", "step") == [job.events("commit", epoch=1)[-1]["step"]]


# A silent host


@each_launcher
def test_a_lone_replica_on_a_silent_host_is_written_off(play, launcher):
    job = play(*POWER_CUT, launcher)
    assert restores(job)[0][1] and steps_lost(job, 15) <= 5
    if launcher == "host=controller":
        assert job.values("restored", "time")[1] < 15 + 15 + 6


@pytest.mark.parametrize(
    "lines",
    [CUT_FROM_THE_CONTROLLER, PARTNER_FAR_BEHIND, (LONE, "spares=1 quiet_at=60", "pause at=15 seconds=40")],
    ids=["copies_still_come", "the_copy_is_old", "paused"],
)
def test_a_lone_replica_is_still_waited_for(play, lines):
    assert play(*lines).is_unharmed


# The checks


def never_spill(monkeypatch):
    monkeypatch.setattr(spills, "_find_necessity", lambda *_: "")


def give_up_on_a_spill_after_one_try(monkeypatch):
    monkeypatch.setattr(spills, "_is_overdue", lambda s, spilling: spilling.has_failed)


def take_the_older_copy(monkeypatch):
    usable_copies = memory_copies.usable_copies
    monkeypatch.setattr(memory_copies, "usable_copies", lambda s: usable_copies(s)[::-1])


def prefer_the_disk(monkeypatch):
    usable_copies = memory_copies.usable_copies
    monkeypatch.setattr(
        memory_copies,
        "usable_copies",
        lambda s: [each for each in usable_copies(s) if memory_copies.is_unsaved(s, each)],
    )


def wait_for_no_report(monkeypatch):
    monkeypatch.setattr(memory_copies, "_is_awaited", lambda *_: False)
    monkeypatch.setattr(memory_copies, "_REPORT_SECONDS", 0.0)


def trust_a_left_branch(monkeypatch):
    monkeypatch.setattr(memory_copies, "is_trusted", lambda *_: True)
    monkeypatch.setattr(
        memory_copies, "usable_copies", lambda s: [] if s.memory.unloadable else s.memory.survey.whole
    )


def take_any_replicas_part(monkeypatch):
    monkeypatch.setattr(memory_sources, "_find_dissenters", lambda places: set())


def combine_in_rounds(monkeypatch):
    for name in ("find_whole_copies", "sources_by_founder"):
        real = getattr(memory_sources, name)
        module = memory_copies if name == "find_whole_copies" else memory_sources
        monkeypatch.setattr(module, name, lambda *args, may_combine, real=real: real(*args, may_combine=True))


def keep_no_host(monkeypatch):
    monkeypatch.setattr(memory_copies, "needed_hosts", lambda s: frozenset())


def hand_over_before_the_copy_has_arrived(monkeypatch):
    monkeypatch.setattr(hand_over, "_is_whole_outside", lambda *_: True)


def write_off_after_ten_seconds(monkeypatch):
    write_off = hand_over.write_off_silent_replica

    def hurry(s, out):
        silent = frozenset(host for entry in s.entries.values() if entry.stall for host in entry.hosts)
        return write_off(replace(s, observed=s.observed._replace(silent_hosts=silent)), out)

    monkeypatch.setattr(hand_over, "HOST_SILENCE_SECONDS", 10.0)
    monkeypatch.setattr(hand_over, "write_off_silent_replica", hurry)


def overlook_newer_copies(monkeypatch):
    write_off = hand_over.write_off_silent_replica
    monkeypatch.setattr(
        hand_over, "write_off_silent_replica", lambda s, out: write_off(s.with_memory(copied_at=0.0), out)
    )


def overlook_the_age_of_the_copy(monkeypatch):
    write_off = hand_over.write_off_silent_replica

    def with_quick_steps(s, out):
        return write_off(replace(s, observed=s.observed._replace(step_seconds=0.0)), out)

    monkeypatch.setattr(hand_over, "write_off_silent_replica", with_quick_steps)


@pytest.mark.parametrize(
    ("sabotage", "lines", "complaint"),
    [
        (never_spill, [LONE, *STOP_IN_RECOVERY], "has ended, and the stores have"),
        (never_spill, [LONE, WITH_CHECKPOINTS, "crash at=13.5", "rollback at=14"], "is rolled back"),
        (
            give_up_on_a_spill_after_one_try,
            [LONE, *STOP_IN_RECOVERY, "fill_storage at=15 seconds=5"],
            "has ended",
        ),
        (take_the_older_copy, [LONE, "crash at=15 phase=copying after=0.5"], "goes back to step"),
        (
            prefer_the_disk,
            [LONE, WITH_CHECKPOINTS, "copy_steps=100", "crash at=9"],
            "reads a checkpoint",
        ),
        (wait_for_no_report, [LONE, "crash at=15"], "the stores have"),
        (
            trust_a_left_branch,
            [LONE, WITH_CHECKPOINTS, "rollback at=14 number=2", "crash at=18 phase=training after=0.3"],
            "branch",
        ),
        (take_any_replicas_part, ["replicas=3", *HIDDEN_FLIP_THEN_DEATHS], "corrupt memory copy"),
        (
            combine_in_rounds,
            [
                ON_TWO_HOSTS,
                WITH_CHECKPOINTS,
                "replicas=2",
                "lose_host at=15 slot=0 number=1",
                "lose_host at=15 slot=1 number=2",
            ],
            "two replicas' own work",
        ),
        (
            keep_no_host,
            [LONE, "partners=false", "drain at=14.7 slot=0", "crash at=15 slot=0"],
            "given back",
        ),
        (hand_over_before_the_copy_has_arrived, [ON_TWO_HOSTS, "drain at=15 slot=0"], "had the only copy"),
        (write_off_after_ten_seconds, CUT_FROM_ALL, "had the only copy"),
        (overlook_newer_copies, CUT_FROM_THE_CONTROLLER, "had the only copy"),
        (overlook_the_age_of_the_copy, PARTNER_FAR_BEHIND, "had the only copy"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_checks_catch_code_that_loses_a_copy_or_restores_a_wrong_one(
    monkeypatch, sabotage, lines, complaint
):
    scenario = Scenario.parse("\n".join(lines))
    runs.run(scenario)
    sabotage(monkeypatch)
    with pytest.raises(Violation, match=complaint):
        runs.run(scenario)
