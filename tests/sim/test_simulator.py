"""The seeded runs, the search and the kept scenarios, and that they catch code that breaks a rule."""

from pathlib import Path

import msgspec
import pytest
import simulate
from msgspec.structs import replace
from simulator import plans, runs, search
from simulator.checks import Violation
from simulator.scenario import Scenario, Settings

from torchtitan_monarch.ft.protocol import verdict
from torchtitan_monarch.ft.protocol.replica import effects as fx
from torchtitan_monarch.ft.protocol.replica import heal
from torchtitan_monarch.ft.protocol.replica import machine as replica_machine
from torchtitan_monarch.ft.protocol.roster import failures, membership
from torchtitan_monarch.ft.protocol.roster import machine as roster_machine

SCENARIOS = sorted(Path(__file__).with_name("scenarios").glob("*.txt"))


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_seeded_runs_keep_the_rules(first):
    struck, _, _, failed = simulate.run_seeds(first)
    assert not failed, runs.report(runs.shorten(plans.scenario_for(failed[0])))
    assert struck.total() > 500


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_a_kept_scenario_passes(path):
    scenario = Scenario.parse(path.read_text())
    assert runs.failure_of(scenario) is None, runs.report(scenario)


def test_the_command_draws_a_new_seed_unless_it_is_given_one(monkeypatch, capsys):
    seeds = []
    monkeypatch.setattr(simulate, "simulate", lambda seed, *_: seeds.append(seed))
    for words in ([], [], ["--seed", "0"]):
        monkeypatch.setattr("sys.argv", ["simulate.py", *words])
        simulate.main()
        assert f"SEED={seeds[-1]} " in capsys.readouterr().out
    assert seeds[0] != seeds[1] and seeds[2] == 0


def test_a_run_is_the_same_again_from_its_text():
    scenario = plans.scenario_for(3)
    assert runs.run(Scenario.parse(str(scenario))).events == runs.run(scenario).events


def test_a_step_of_the_replica_changes_only_its_copy_of_the_state(monkeypatch):
    step = replica_machine.step
    phases = set()

    def checked_step(state, event, now):
        before = msgspec.msgpack.encode(state)
        result = step(state, event, now)
        assert msgspec.msgpack.encode(state) == before, event
        phases.add(state.phase)
        return result

    monkeypatch.setattr(replica_machine, "step", checked_step)
    faults = ["crash at=4 slot=1", "break at=9", "corrupt at=11 slot=0", "raise at=15 slot=all"]
    runs.run(Scenario.parse("\n".join(["steps=80 save_steps=500", *faults])))
    assert phases >= {"fetching", "announcing", "confirming", "rescuing", "saving"}


@pytest.mark.parametrize(
    ("replicas", "phase", "depth", "budget"),
    [(2, "voting", 8, 1), (2, "confirming", 5, 2), (3, "voting", 5, 1), (3, "confirming", 4, 1)],
)
def test_every_order_of_events_keeps_the_rules(replicas, phase, depth, budget):
    assert search.search(search.world_at(Settings(replicas=replicas), phase), depth, budget, 100) > 500


def test_the_search_finds_a_fork(monkeypatch):
    monkeypatch.setattr(verdict, "_missing", lambda *_: "")
    monkeypatch.setattr(verdict, "_settle_doubt", lambda *_: None)
    with pytest.raises(search.Found, match="rule 1"):
        search.search(search.world_at(Settings(), "confirming"), 12, 1, 20)


def leave_out_anyone_who_is_late(monkeypatch):
    monkeypatch.setattr(verdict, "_missing", lambda *_: "")


def kill_the_last_copy(monkeypatch):
    monkeypatch.setattr(failures, "_is_last_copy", lambda *_: False)


def wait_in_silence(monkeypatch):
    monkeypatch.setattr(roster_machine, "_describe_wait", lambda *_: "")


def read_one_shard_everywhere(monkeypatch):
    step_standby = heal.step_standby

    def take_slot_0(state, effects):
        step_standby(state, effects)
        for number, effect in enumerate(effects):
            if isinstance(effect, fx.BecomeMember):
                effects[number] = replace(effect, member=effect.member._replace(slot=0))

    monkeypatch.setattr(heal, "step_standby", take_slot_0)


def never_readmit(monkeypatch):
    monkeypatch.setattr(membership, "_readmit", lambda s, *_: s)


@pytest.mark.parametrize(
    ("rule", "sabotage"),
    [
        (1, leave_out_anyone_who_is_late),
        (2, kill_the_last_copy),
        (3, wait_in_silence),
        (4, read_one_shard_everywhere),
        (5, never_readmit),
    ],
)
def test_seeded_runs_catch_code_that_breaks_a_rule(monkeypatch, rule, sabotage):
    sabotage(monkeypatch)
    small = (each for each in map(plans.scenario_for, range(200)) if each.settings.replicas < 4)
    assert any(isinstance(error, Violation) and error.rule == rule for error in map(runs.failure_of, small))


def test_a_failure_is_shortened_to_the_faults_that_matter(monkeypatch):
    kill_the_last_copy(monkeypatch)
    scenario = Scenario.parse(
        "save_steps=0\nbreak at=3\nkill_lighthouse at=4\nraise at=20 slot=all\nlose at=5"
    )
    text = runs.report(runs.shorten(scenario))
    assert [fault.kind for fault in Scenario.parse(text).faults] == ["raise"]
    assert "FAULT    raise" in text and "rule 2" in text
