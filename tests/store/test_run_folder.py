"""A run's identity, and where a held folder's files go, with no job."""

import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.observe.events import EventLog, read_events
from torchtitan_monarch.store import run_folder


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "runs" / "run"
    run_folder.release(tmp_path / "runs" / "run")


@pytest.fixture
def held(path):
    held = run_folder.hold(path, run_folder.claim(path), "job")
    assert held.find() == path
    return held


def claim_together(path):
    with ThreadPoolExecutor(8) as pool:
        (id,) = {identity.id for identity in pool.map(run_folder.claim, [path] * 8)}
    return id


def test_a_run_keeps_its_id_when_it_is_moved_or_linked_and_a_copy_gets_its_own(path, tmp_path):
    id = claim_together(path)
    (tmp_path / "link").symlink_to(path)
    assert run_folder.claim(tmp_path / "link").id == id
    moved = path.rename(tmp_path / "moved")
    assert claim_together(moved) == id != claim_together(path)

    copy = shutil.copytree(moved, tmp_path / "copy")
    assert run_folder.original_of(copy) == moved and run_folder.original_of(moved) is None
    assert claim_together(copy) != id and run_folder.claim(copy).ancestors == [id]
    assert run_folder.original_of(copy) is None


@pytest.mark.parametrize("text", ["", "{", "[]", '{"id": 1}', '{"format": 2}'])
def test_a_damaged_identity_is_named_and_left(path, text):
    path.mkdir(parents=True)
    (path / "identity.json").write_text(text)
    with pytest.raises(ConfigError, match=r"identity\.json"):
        run_folder.claim(path)
    assert (path / "identity.json").read_text() == text


def test_an_identity_that_an_editor_has_saved_is_the_same(path):
    identity, file = run_folder.claim(path), path / "identity.json"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert run_folder.claim(path) == identity


def empty(path):
    for each in path.iterdir():
        each.unlink()


def restore_backup(path):
    backup = shutil.copytree(path, path.with_name("backup"))
    shutil.rmtree(path)
    shutil.copytree(backup, path)


def back_up_and_delete(path):
    shutil.copytree(path, path.with_name("backup"))
    shutil.rmtree(path)


def reuse(path):
    shutil.rmtree(path)
    run_folder.claim(path)


@pytest.mark.parametrize(
    "accident",
    [
        shutil.rmtree,
        lambda path: shutil.rmtree(path.parent),
        empty,
        reuse,
        restore_backup,
        back_up_and_delete,
    ],
)
def test_a_job_whose_folder_is_gone_writes_beside_it(path, held, accident):
    accident(path)
    before = set(path.parent.rglob("*"))
    log = EventLog(path)
    log.append({"event": "note"})
    assert log.close() == 0
    refuge = path.with_name("run.saved-job")
    assert {each for each in path.parent.rglob("*") if not each.is_relative_to(refuge)} == before
    assert len(list(read_events(refuge))) == 1 and run_folder.claim(refuge).id == held.identity.id


def test_a_moved_folder_is_followed_wherever_it_goes(path, held, tmp_path):
    far = path.rename(tmp_path / "far")
    assert run_folder.locate(path / "a" / "b") == far / "a" / "b"
    shutil.copytree(far, path)
    farther = far.rename(tmp_path / "farther")
    assert held.find() == farther and "was moved to" in held.explain(farther)
    assert run_folder.locate(tmp_path / "other") == tmp_path / "other"


def test_a_folder_whose_link_is_removed_is_followed(path, tmp_path):
    (real := tmp_path / "real").mkdir()
    path.parent.mkdir()
    path.symlink_to(real)
    held = run_folder.hold(path, run_folder.claim(path), "job")
    assert held.find() == path
    path.unlink()
    assert held.find() == real


def test_a_folder_that_is_deleted_behind_a_link_to_another_file_system_is_not_an_outage(path):
    path.parent.mkdir()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as real:
        path.symlink_to(real)
        held = run_folder.hold(path, run_folder.claim(path), "job")
        assert held.find() == path
    assert held.find() == path.with_name("run.saved-job")


def test_a_folder_that_was_never_seen_is_waited_for(path):
    """As on a host whose mount is not there yet."""
    identity = run_folder.claim(path)
    away = path.rename(path.with_name("away"))
    held = run_folder.hold(path, identity, "job")
    with pytest.raises(OSError, match="not mounted"):
        held.find()
    away.rename(path)
    assert held.find() == path and json.loads(run_folder.describe_hold(path / "log"))[2] == "job"
