"""A stored run of the text loader goes on with the files that it had, where today's rule gives others."""

import gzip
import json
import shutil
import zlib
from itertools import islice

import pytest
import release1_runs
import release2_runs
import torch.distributed.checkpoint as dcp
from token_data import build, labels_of

from torchtitan_monarch.config_registry import load
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.recipes import startup
from torchtitan_monarch.recipes.dataloader import LocalTextLoader
from torchtitan_monarch.recipes.tokenizer import ByteTokenizer
from torchtitan_monarch.store.schemas import SchemaError

# Each folder's files, of which a document is one batch, and those that releases 1 and 2 read.
FOLDERS = {
    "a linked folder": (["link/a.jsonl", "m.jsonl", "z.jsonl"], ["m.jsonl", "z.jsonl"]),
    "paperwork": (["a.jsonl", "stats.json"], ["a.jsonl", "stats.json"]),
    "a file in two forms": (["a.jsonl", "a.jsonl.gz"], ["a.jsonl", "a.jsonl.gz"]),
}


def fill(tmp_path, names):
    (tmp_path / "elsewhere").mkdir()
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "link").symlink_to(tmp_path / "elsewhere")
    for file, name in enumerate(names):
        lines = "".join(f'{{"text": "text {file}{line}"}}\n' for line in range(10)).encode()
        (folder / name).write_bytes(gzip.compress(lines) if name.endswith(".gz") else lines)
    return folder


def loader(path, state=None, own_list=None):
    config = LocalTextLoader.Config(dataset_path=str(path), infinite=False, _own_list=own_list)
    built = build(config, shape=(1, 8))
    built.load_state_dict(state)
    return built


def texts(batches, count=None):
    return [ByteTokenizer().decode(labels_of([batch])) for batch in islice(batches, count)]


def as_release_1(state, paths):
    place = state["dp_rank_0"] | {"position": int(json.loads(state["dp_rank_0"]["position"])[0])}
    sizes = [path.stat().st_size for path in paths]
    return state | {"dp_rank_0": place, "fingerprint": zlib.crc32(str(sizes).encode())}


def as_release_2(state, paths):
    fingerprint = json.loads(state["fingerprint"]) | {"version": 2}
    del fingerprint["files"]
    return state | {"fingerprint": json.dumps(fingerprint)}


@pytest.mark.parametrize("as_stored", [as_release_1, as_release_2])
@pytest.mark.parametrize("kind", FOLDERS)
def test_an_older_state_reads_each_of_its_documents_once_through_two_resumes(tmp_path, kind, as_stored):
    names, old_names = FOLDERS[kind]
    folder = fill(tmp_path, names)
    old = loader(folder, own_list=tuple(old_names))
    seen = texts(old, 4)
    state = as_stored(old.state_dict(), [folder / name for name in old_names])

    resumed = loader(folder, state)
    seen += texts(resumed, 9)
    assert json.loads(resumed.state_dict()["fingerprint"])["files"] == old_names
    seen += texts(loader(folder.rename(tmp_path / "moved"), resumed.state_dict()))

    assert seen == [f"text {names.index(name)}{line}" for name in old_names for line in range(10)]


def test_a_new_run_reads_a_linked_folder_and_keeps_no_list(tmp_path):
    folder = fill(tmp_path, ["link/a.jsonl", "m.jsonl"])
    new = loader(folder)
    seen = texts(new, 4)
    assert json.loads(new.state_dict()["fingerprint"])["files"] is None
    seen += texts(loader(folder, new.state_dict()))
    assert seen == [f"text {number:02}" for number in range(20)]


def test_an_older_state_gets_no_list_if_the_rule_gives_its_files(tmp_path):
    folder = fill(tmp_path, ["a.jsonl", "b.jsonl"])
    state = loader(folder).state_dict()
    assert loader(folder, as_release_2(state, [])).state_dict() == state


@pytest.mark.parametrize("as_stored", [as_release_1, as_release_2])
def test_an_older_run_goes_on_when_its_folder_later_gains_a_linked_folder(tmp_path, as_stored):
    folder = fill(tmp_path, ["train.jsonl", "val.jsonl"])
    old = loader(folder)
    seen = texts(old, 4)
    resumed = loader(folder, as_stored(old.state_dict(), sorted(folder.glob("*.jsonl"))))
    seen += texts(resumed, 4)
    state = resumed.state_dict()
    shutil.copy(folder / "val.jsonl", folder / "link/a.jsonl")
    assert seen + texts(loader(folder, state)) == [f"text {number:02}" for number in range(20)]


@pytest.mark.parametrize("as_stored", [as_release_1, as_release_2])
def test_an_older_run_goes_on_when_a_file_has_moved_behind_a_link(tmp_path, as_stored):
    folder = fill(tmp_path, ["a.jsonl", "m.jsonl"])
    old = loader(folder)
    seen = texts(old, 4)
    state = as_stored(old.state_dict(), sorted(folder.glob("*.jsonl")))
    (folder / "a.jsonl").rename(folder / "link/a.jsonl")
    assert seen + texts(loader(folder, state)) == [f"text {number:02}" for number in range(20)]


def test_a_listed_file_may_be_renamed_and_a_narrower_glob_is_refused(tmp_path):
    folder = fill(tmp_path, ["m.jsonl", "z.jsonl", "link/a.jsonl"])
    old = loader(folder, own_list=("m.jsonl", "z.jsonl"))
    seen = texts(old, 4)
    with pytest.raises(ConfigError, match="is not the data that this run was saved with"):
        loader(folder / "m*", old.state_dict())
    (folder / "m.jsonl").rename(folder / "n.jsonl")
    assert seen + texts(loader(folder, old.state_dict())) == [f"text {number:02}" for number in range(20)]


def test_a_run_with_the_flag_off_goes_on_in_a_folder_that_a_new_run_is_refused(tmp_path):
    folder = fill(tmp_path, ["train.jsonl", "val.jsonl", "link/a.jsonl"])
    state = as_release_2(loader(folder, own_list=("train.jsonl", "val.jsonl")).state_dict(), [])
    dcp.save({"dataloader": state}, checkpoint_id=tmp_path / "run/checkpoint/step-4", no_dist=True)
    flags = [f"--dump_folder={tmp_path / 'run'}", f"--dataloader.dataset_path={folder}"]
    flags += ["--monarch.no-enable", "--fault_tolerance.no-enable", "--checkpoint.enable"]

    config = load("quickstart", flags)
    startup.check_training_data(config)
    assert startup.with_job_defaults(config).dataloader.files().own_list == ("train.jsonl", "val.jsonl")
    starts_again = load("quickstart", [*flags, "--checkpoint.exclude_from_loading=dataloader"])
    with pytest.raises(ConfigError, match="held-out data"):
        startup.check_training_data(starts_again)


def test_a_listed_file_that_is_gone_is_refused(tmp_path):
    folder = fill(tmp_path, ["link/a.jsonl", "m.jsonl", "z.jsonl"])
    state = loader(folder, own_list=("m.jsonl", "z.jsonl")).state_dict()
    (folder / "z.jsonl").unlink()
    with pytest.raises(ConfigError, match="is not the data that this run was saved with"):
        loader(folder, state)


def test_a_state_that_lacks_a_key_is_refused_by_its_name(tmp_path):
    folder = fill(tmp_path, ["a.jsonl"])
    state = loader(folder).state_dict()
    del state["dp_rank_0"]["token"]
    with pytest.raises(SchemaError, match="missing required field `token`"):
        loader(folder, state)


@pytest.mark.titan03
@pytest.mark.parametrize(
    ("runs", "name"), [(release1_runs, "stored_defaults"), (release2_runs, "diloco_text")]
)
def test_a_job_takes_the_list_from_a_stored_run_before_it_checks_the_data(new_job, runs, name, monkeypatch):
    job = runs.prepare_resume(new_job(), name)
    monkeypatch.chdir(job.folder)
    release2_runs.put_text_beside_a_linked_folder(job)

    def started(*flags):
        flags = ["--dump_folder=run", "--dataloader.dataset_path=corpus", "--validator.enable", *flags]
        held_out = ["--validator.dataloader.type=local_text"]
        return startup.with_job_defaults(load("job.toml", [*flags, *held_out]))

    def files_of(loader):
        return [path.name for path in loader.files().paths]

    config = started()
    config.dataloader.check()
    assert files_of(config.dataloader) == files_of(config.validator.dataloader) == ["text.jsonl"]
    assert "link/bad.jsonl (this run keeps the files that it began with)" in config.dataloader.describe(1)[1]

    checkpoint = max(job.run_dir.glob("checkpoint/step-*"))
    shutil.copytree(checkpoint, "given")
    flags = ["--dump_folder=new", "--checkpoint.initial_load_path=given"]
    assert files_of(started(*flags, "--checkpoint.no-initial_load_model_only").dataloader) == ["text.jsonl"]
    for starts_again in (flags, ["--checkpoint.exclude_from_loading=dataloader"]):
        assert files_of(started(*starts_again).dataloader) == ["bad.jsonl", "text.jsonl"]
