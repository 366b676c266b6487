"""Real folders under scripted and random histories, with no trainer."""

import dataclasses
import errno
import json
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from checkpoint_files import contents_of, flip_a_bit, layout_with, manifest_with, write_plain
from operating import command

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.controller.run_lock import RunLock
from torchtitan_monarch.observe.events import EventLog
from torchtitan_monarch.store import files, lineage, rollback, run_folder
from torchtitan_monarch.store import folders as drafts
from torchtitan_monarch.store.control_folder import ControlFolder
from torchtitan_monarch.store.folders import Draft, folders_of, open_epoch, try_storage
from torchtitan_monarch.store.lineage import Lineage, step_to_restore
from torchtitan_monarch.store.schemas import MANIFEST
from torchtitan_monarch.store.settings import CheckpointSettings

LAYOUT = layout_with(num_replicas=2)


class Run:
    """Uses the folders in the order that a job's replicas do."""

    def __init__(self, run_dir, **settings):
        self.config = CheckpointSettings(
            run_dir=str(run_dir), folder="checkpoint", is_enabled=True, is_load_only=False, interval=1,
            saves_first_commit=False, num_kept=0, load_step=None, excluded=(),
        )  # fmt: skip
        identity = run_folder.identify(Path(run_dir))
        self.id = identity.id if identity else ""
        self.set(**settings)
        self.root, self.epoch = self.folders[0].root, 0

    def set(self, **settings):
        self.config = dataclasses.replace(self.config, **settings)
        self.folders = folders_of(self.config)
        return self

    def look(self):
        return Lineage(self.folders, self.config)

    def open_epoch(self):
        lineage.restore_claims(self.folders)
        self.epoch = 1
        roster = f"{random.getrandbits(32):x}"
        while last := open_epoch(self.folders, self.epoch, roster):
            self.epoch = last + 1

    def choose(self):
        found = self.look()
        parent = next((each for each in found.candidates() if not each.find_damage()), None)
        parent_epoch = parent.epoch if parent and parent.manifest else None
        return found, found.fork_at(self.epoch, parent.step if parent else 0, parent_epoch, parent), parent

    def resume(self):
        self.open_epoch()
        found, fork, _ = self.choose()
        found.follow(fork)
        return fork.step

    def promote(self, step):
        parent_epoch = self.epoch
        self.open_epoch()
        found = self.look()
        found.follow(found.fork_at(self.epoch, step, parent_epoch))

    def write(self, step, folder=0, text="", format=3):
        draft = Draft.name(self.folders[folder], step, self.epoch, 0)
        checksum = files.write(draft.create() / "__0_0.distcp", (text or f"{self.epoch} {step}").encode())
        load_step = -1 if self.config.load_step is None else self.config.load_step
        manifest = manifest_with(
            format=format, step=step, epoch=self.epoch, run=self.id, load_step=load_step,
            digest=checksum, layout=LAYOUT, files={"__0_0.distcp": checksum},
        )  # fmt: skip
        files.write(draft.contents / MANIFEST, manifest.encode())
        return draft

    def publish(self, draft):
        path, _ = draft.publish(draft.folder.root / f"step-{draft.step}", replaces=False)
        draft.prune(Lineage([draft.folder], self.config).history, self.config.num_kept)
        draft.discard()
        return path

    def save(self, *steps, **options):
        return [self.publish(self.write(step, **options)) for step in steps]


@pytest.fixture(autouse=True)
def no_flushes(monkeypatch):
    """They are most of these tests' time, and no test here cuts the power."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path / "run")
    run.resume()
    return run


@pytest.mark.parametrize("later_load_step", [100, None])
def test_a_rollback_holds_even_if_the_job_stops_before_its_next_checkpoint(run, later_load_step):
    run.save(100, 200, 270)
    assert run.set(load_step=100).resume() == 100
    assert sorted(path.name for path in run.root.glob("set-aside/*/*")) == ["step-200", "step-270"]
    assert run.set(load_step=later_load_step, num_kept=2).resume() == 100
    run.save(150, 210)
    assert not (run.root / "step-100").exists()
    assert run.resume() == run.set(load_step=100).resume() == step_to_restore(run.config) == 210
    assert run.set(load_step=150).resume() == 150
    with pytest.raises(ConfigError, match=r"load_step is 100, but .* has steps \[150\]"):
        run.set(load_step=100).resume()


@pytest.mark.parametrize(("old", "new"), [('"writer"', '"renamed"'), ('"format": 3', '"format": 2')])
def test_a_checkpoint_whose_manifest_does_not_fit_the_schema_is_never_removed(run, old, new):
    older, _, newest = run.save(10, 20, 30)
    for path in (older, newest):
        (path / MANIFEST).write_text((path / MANIFEST).read_text().replace(old, new))
        (path / ".metadata").write_text("outer.rank0.record.")
    assert run.set(num_kept=1).resume() == 20
    run.save(30, 40)
    left = sorted(str(path.parent.relative_to(run.root)) for path in run.root.rglob("__0_0.distcp"))
    assert left == [f"set-aside/epoch-{run.epoch}/step-30", "step-10", "step-40"]


def test_a_rollback_of_format_1_is_not_made_again(tmp_path):
    run = Run(tmp_path)
    run.save(100, 200, 270, format=1)
    run.set(load_step=100).save(210, format=1)
    assert run.resume() == 210
    assert [each.step for each in run.set(load_step=None).look().history] == [210, 100]


def test_a_rollback_leaves_plain_checkpoints_in_place_and_behind(run):
    theirs = [write_plain(run.root / f"step-{step}") for step in (10, 20, 30)]
    before = contents_of(*theirs)
    assert run.set(is_enabled=False).resume() == 0
    with pytest.raises(ConfigError, match=r"need checkpoint\.enable"):
        run.set(load_step=10).resume()
    assert run.set(is_enabled=True, num_kept=1).resume() == 10
    assert run.save(15, 20)[-1].name == "step-20-ft"
    assert run.set(load_step=None).choose()[2].path.name == "step-20-ft"
    write_plain(run.root / "step-40")
    assert run.resume() == 40
    assert contents_of(*theirs) == before


def test_a_branch_that_was_set_aside_can_be_taken_up_again(run):
    run.save(10, 30)
    run.set(load_step=10).resume()
    run.save(20)
    next(run.root.glob("set-aside/*/step-30")).rename(run.root / "step-30")
    assert run.set(load_step=30).resume() == run.resume() == 30
    assert [each.step for each in run.look().history] == [30, 10]


def test_a_writer_that_is_paused_after_its_check_cannot_publish(run, monkeypatch):
    run.save(10)
    late, later = run.write(20), run.write(30)
    choose_name = drafts.free_path

    def pause(wanted):
        monkeypatch.setattr(drafts, "free_path", choose_name)
        run.resume()
        return choose_name(wanted)

    monkeypatch.setattr(drafts, "free_path", pause)
    with pytest.raises(FileNotFoundError):
        run.publish(late)
    later.create()
    with pytest.raises(drafts.SupersededError):
        run.publish(later)
    assert run.resume() == 10


def test_checkpoints_keep_their_order_in_another_run_folder(run, tmp_path):
    run.resume()
    run.save(10)
    shutil.copytree(run.root / "step-10", tmp_path / "copy" / "checkpoint" / "step-10")
    copy = Run(tmp_path / "copy")
    assert copy.resume() == 10 and copy.epoch > run.epoch


def test_an_epoch_that_could_not_record_its_fork_still_wins(run, tmp_path):
    run.set(fallback_folder=str(tmp_path / "spare")).save(10, 30)
    run.open_epoch()
    run.save(20, folder=1)
    assert run.resume() == 20
    assert Run(tmp_path / "other" / "run", fallback_folder=run.config.fallback_folder).resume() == 0


def test_nothing_starts_from_the_seed_behind_checkpoints_that_were_set_aside(run):
    run.save(30)
    run.promote(20)
    with pytest.raises(ConfigError, match="only checkpoints left"):
        run.resume()
    shutil.rmtree(run.root)
    assert run.resume() == 0


def test_a_launcher_foresees_damage_and_a_newer_format_is_refused(run):
    first, second, third = run.save(10, 20, 30)
    flip_a_bit(second)
    (third / MANIFEST).write_text("{")
    assert step_to_restore(run.config) == 10
    assert step_to_restore(run.set(load_step=20).config) is None
    (first / MANIFEST).write_text(json.dumps({"format": 99, "files": {}}))
    with pytest.raises(ConfigError, match="upgrade"):
        run.look()


@pytest.mark.parametrize("seed", range(30))
def test_a_resume_always_finds_the_newest_checkpoint_of_the_present_history(tmp_path, seed):
    choice = random.Random(seed)
    run = Run(tmp_path / "run", fallback_folder=str(tmp_path / "spare"), num_kept=choice.choice([0, 2, 3]))
    theirs = [write_plain(run.root / f"step-{step}") for step in choice.sample(range(1, 20), 3)]
    before = contents_of(*theirs)
    step = run.set(is_enabled=False).resume()
    history, stale, rolled_back_to = {}, [], None

    def on_disk():
        return [s for s, (path, _) in history.items() if path.exists()]

    for number in range(40):
        action = choice.choice(["save"] * 4 + ["stall", "promote", "resume", "roll back", "damage"])
        if action == "save" or not on_disk():
            step += choice.randint(1, 3)
            history[step] = run.save(step, folder=choice.random() < 0.3, text=f"#{number}")[0], f"#{number}"
            continue
        if action == "stall":
            stale.append(run.write(step + 1))
            continue
        if action == "promote":
            step = choice.randint(min(on_disk()), step)
            run.promote(step)
        else:
            step = max(on_disk())
            if action == "roll back":
                run.set(load_step=choice.choice([None, *on_disk()]))
                if run.config.load_step not in (None, rolled_back_to):
                    step = rolled_back_to = run.config.load_step
            elif action == "damage" and len(on_disk()) > 1:
                flip_a_bit(history.pop(step)[0])
                step = max(on_disk())
            run.open_epoch()
            # One replica looks first and acts last. Another may die with its fork written and nothing moved.
            slow, fast = run.choose(), run.choose()
            if choice.random() < 0.3:
                fast[0].all = [each for each in fast[0].all if each.owner != "us"]
            fast[0].follow(fast[1])
            late = run.choose()
            for found, fork, parent in (slow, late):
                assert (parent.path / "__0_0.distcp").read_text() == history[step][1]
                if choice.random() < 0.7:
                    found.follow(fork)
        history = {s: entry for s, entry in history.items() if s <= step}
        while stale:
            with pytest.raises(OSError):
                run.publish(stale.pop())
        assert [c.step for c in run.look().history if c.owner == "us"] == sorted(on_disk(), reverse=True)
    assert contents_of(*theirs) == before


def roll_back(run, *words, status=0):
    return command(SimpleNamespace(run_dir=run.config.run_dir), "rollback", "--to", *words, status=status)


@pytest.fixture
def stopped(run, tmp_path):
    """It has a folder of another name, and its newest checkpoint is in the fallback."""
    run.set(folder="saves", fallback_folder=str(tmp_path / "fallback")).resume()
    run.save(10, 20), run.save(30, folder=1)
    (control := ControlFolder(run.config.run_dir)).create()
    control.keep_checkpointing(run.config)
    return run


def test_the_rollback_command_sets_a_branch_aside_and_holds_once(stopped):
    late = stopped.write(40)
    assert "2 checkpoints went to" in roll_back(stopped, 10)
    assert roll_back(stopped, 10) == "The run will resume from step 10.\n"
    with pytest.raises(OSError):
        stopped.publish(late)
    assert "has been set aside" in roll_back(stopped, 20, status=2)
    assert stopped.resume() == 10
    stopped.save(15)
    assert stopped.resume() == 15


def test_a_rollback_that_cannot_work_changes_nothing(stopped):
    flip_a_bit(stopped.folders[0].root / "step-10")
    assert "fails its checksum" in roll_back(stopped, 10, status=2)
    assert "has steps [30, 20, 10]" in roll_back(stopped, 25, status=2)
    lock = RunLock(Path(stopped.config.run_dir), "paused")
    assert "a controller that takes no commands" in roll_back(stopped, 20, status=1)
    lock.release()
    assert stopped.resume() == 30


def test_an_order_for_a_live_job_waits_for_a_start_from_disk(stopped):
    rollback.order(stopped.config, 10, ())()
    assert step_to_restore(stopped.config) == 30
    rollback.order(stopped.config, 20, ())
    stopped.promote(35)
    assert stopped.resume() == 20
    stopped.save(25)
    assert stopped.resume() == 25


def test_skipped_data_is_that_of_the_present_history_and_is_skipped_at_each_restart(stopped):
    log = EventLog(stopped.config.run_dir)
    for epoch, step, data in [
        (1, 10, [0, 0, 10]),
        (1, 90, [0, 80, 90]),
        (2, 20, [0, 10, 20]),
        (2, 30, [1, 5, 9]),
    ]:
        log.append({"event": "commit", "epoch": epoch, "step": step, "data": [data]})
    log.close()
    assert "leave out --skip-data" in roll_back(stopped, 30, "--skip-data", status=2)
    roll_back(stopped, 10), roll_back(stopped, 10, "--skip-data")
    for _ in range(2):
        assert stopped.look().skipped_at(stopped.resume()) == ((0, 0, 20), (1, 0, 9))
    roll_back(stopped, 10)
    assert stopped.look().skipped_at(10) == ()


def test_a_rollback_checks_a_checkpoint_of_any_size(stopped):
    """A sparse file makes it large. Only its last byte is wrong."""
    path = stopped.folders[0].root / "step-10"
    manifest = json.loads((path / MANIFEST).read_text())
    with (path / "large").open("wb") as file:
        file.truncate(2**30 + 1)
    manifest["files"]["large"] = files.checksum(path / "large")
    (path / MANIFEST).write_text(json.dumps(manifest))
    with (path / "large").open("r+b") as file:
        file.seek(2**30)
        file.write(b"x")
    assert "large fails its checksum" in roll_back(stopped, 10, status=2)
    assert stopped.resume() == 30


def started(run_dir, **settings):
    run_folder.claim(run_dir)
    run = Run(run_dir, **settings)
    run.step = run.resume()
    return run


def steps_in(root):
    return sorted(int(path.name.split("-")[1]) for path in root.glob("step-*"))


def test_the_fallback_follows_a_run_and_not_its_path(tmp_path):
    fallback = {"fallback_folder": str(tmp_path / "fallback")}
    started(tmp_path / "run", **fallback).save(10, folder=1)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert started(tmp_path / "run", **fallback).step == 0
    assert started(shutil.copytree(moved, tmp_path / "copy"), **fallback).step == 0
    assert started(moved, **fallback).step == 10


def test_a_run_from_before_identities_keeps_its_part_of_the_fallback(tmp_path):
    fallback = {"fallback_folder": str(tmp_path / "fallback")}
    old = Run(tmp_path / "run", **fallback)
    old.resume(), old.save(10, folder=1)
    (tmp_path / "run" / "events.jsonl").touch()
    assert started(tmp_path / "run", **fallback).step == 10


def test_another_runs_checkpoint_is_loaded_only_if_named_or_alone_and_is_never_touched(tmp_path):
    other, run = started(tmp_path / "other"), started(tmp_path / "run", num_kept=2)
    theirs = other.save(20, 50)
    given = shutil.copytree(theirs[0], run.root / "step-20")
    assert run.resume() == 20
    run.save(30, 40)
    stray = shutil.copytree(theirs[1], run.root / "step-50")
    before = contents_of(given, stray)
    assert run.resume() == 40
    run.save(50, 60, 70)
    assert steps_in(run.root) == [20, 50, 60, 70]
    assert run.set(load_step=50).resume() == run.set(load_step=None).resume() == 50
    assert run.set(load_step=20).resume() == 20 and contents_of(given, stray) == before


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_copy_prunes_only_what_it_has_a_copy_of(tmp_path, is_linked):
    if is_linked:
        (tmp_path / "scratch").mkdir(), (tmp_path / "run").mkdir()
        (tmp_path / "run" / "checkpoint").symlink_to(tmp_path / "scratch")
    original = started(tmp_path / "run")
    original.save(10, 20)
    copy = started(shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=True), num_kept=2)
    assert copy.step == 20
    copy.save(30, 40, 50)
    assert steps_in(copy.root) == ([10, 20, 40, 50] if is_linked else [40, 50])
    assert original.resume() == 20


@pytest.mark.parametrize("seed", range(5))
def test_each_milestone_keeps_the_first_checkpoint_that_covers_it(run, seed):
    draw = random.Random(seed)
    run.set(interval=10, num_kept=2)
    step, written = 0, []
    while step < 400:
        last, step = step, step + draw.randint(3, 12)
        if step // 10 > last // 10:
            draft = run.write(step)
            draft.publish(run.root / f"step-{step}", replaces=False)
            spared = run.look().spared_steps(7, lambda step: step % 50 == 0)
            draft.prune(run.look().history, 2, spared)
            written.append(step)
    milestones = {min(each for each in written if each >= due) for due in range(50, step + 1, 50)}
    assert steps_in(run.root) == sorted(milestones | set(written[-2:]))


@pytest.mark.parametrize("call", ["write", "fsync", "rename"])
def test_the_trial_finds_each_call_that_a_save_needs(tmp_path, monkeypatch, call):
    """The failing call is the fake for a file system that lacks it, or is full."""
    run = Run(tmp_path / "run", fallback_folder=str(tmp_path / "fallback"))
    assert try_storage(run.config) == [] and not list(tmp_path.iterdir())

    def refuse(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        with pytest.raises(ConfigError, match="quota exceeded"):
            try_storage(run.config)
        assert len(try_storage(run.set(is_enabled=False).config)) == 2
