"""The keys on disk: today's writers give exactly these, and a reader refuses a dropped or renamed key."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.checkpoint.record import RankRecord
from torchtitan_monarch.store import descriptions, run_folder, schemas
from torchtitan_monarch.store.control_folder import ControlFolder
from torchtitan_monarch.store.exports import ExportFolder
from torchtitan_monarch.store.folders import folders_of, inspect
from torchtitan_monarch.store.lineage import Lineage

# Every value differs from its field's default in memory, so a conversion that drops a field shows.
RECORD = """{
 "ledger": {
  "commit": {
   "mark": [2, 3], "id": "id", "step": 12, "members": [[0, 1, 2]], "member_steps": [4], "digest": "whole",
   "data_end_step": 30, "bound_step": 40, "is_winding_up": true, "stops": true,
   "deal": {"free": [[[0, 17, 99]]], "hands": {"1": [0, 2, [[0, 11, 17]]]}, "samples_per_epoch": 99},
   "pace": [11, 32.0], "total_tokens": 704, "num_skipped": 5, "yardsticks": {"0": [0.25, 0.5]},
   "outer": [0.7, 0.9, true], "is_from_release_1": true, "outer_memory": [true, 0.25], "lighthouse": "address"
  },
  "digests": {"0": "part"}, "cursors": {"1": "AQ=="}, "bookmarks": {"0": {"11": "Ag=="}},
  "additions": {"synced": ["a"], "optimized": ["b"]}
 },
 "progress": {
  "cursor": "Aw==", "synced_tokens": [352], "unsynced_efforts": [0.125], "num_steps": 1, "data": [[0, 11, 12]]
 },
 "changes": {
  "switches": {"0": [7, true]},
  "groups": [{"optimizer": 1, "index": 2, "names": ["b"], "options": {"0": 0.5}}]
 }
}"""
MANIFEST = """{
 "format": 3, "step": 12, "epoch": 2, "form": "dcp", "job": "job", "run": "run", "load_step": -1,
 "digest": "whole", "digest_version": 2, "writer": 1,
 "layout": {
  "num_ranks": 1, "num_replicas": 2, "semi_sync_method": "diloco", "sync_steps": 4, "num_fragments": 1,
  "data_ranks": [0], "model": "m", "sharding": "s", "is_indexed": false, "batch_tokens": 32
 },
 "lr": 0.5, "files": {}, "settings": {}
}"""
ORDER = '{"id": "id", "step": 8, "skipped": [[0, 0, 9]], "after_epoch": 1}'
FORK = f"""{{
 "epoch": 3, "step": 8, "load_step": 8, "rollback": {ORDER}, "abandoned": ["16-a"], "adopted": ["8-b"]
}}"""
CHECKPOINTING = """{
 "run_dir": "RUN_DIR", "folder": "saves", "is_enabled": true, "is_load_only": true, "interval": 8,
 "saves_first_commit": true, "num_kept": 2, "load_step": 8, "excluded": ["optimizer"],
 "fallback_folder": "/fallback", "initial_path": "initial", "is_initial_model_only": false,
 "export_form": "hf", "settings": {}, "fixed_keys": ["model.name"]
}"""
NAMING = '{"scheme": "torchtitan", "prefix": "model.", "is_interleaved": true, "refusal": "why"}'
IDENTITY = '{"format": 1, "id": "a", "path": "RUN_DIR", "inode": 1, "ancestors": ["b"], "fallback_part": "c"}'
SHARD = """{
 "size": [4], "dtype": "float32", "starts": [0], "lengths": [4],
 "runs": [{"offset": 9, "num_bytes": 16, "dtype": "float32"}]
}"""
OWNER = '{"machine": "m", "run": "a", "folder": [1, 2]}'
LOCAL_HOSTS = f'{{"owner": {OWNER}, "controller": {{"pid": 1, "started": 2.5}}, "sockets": "folder"}}'
PEER = '{"type": "Peer", "name": "a", "slot": 1, "beacon": "address", "run": "b"}'
PREPARED = """{
 "num_tokens": 9, "digest": "a",
 "tally": {"num_documents": 3, "num_too_long": 2, "num_unanswered": 1, "skipped": [[4, "why"]]}
}"""
# Release 2 did not write these, so their absence means an older record.
LATER_KEYS = {
    "manifest": {"run"},
    "record": {"changes", "additions", "outer_memory"},
    "order": {"after_epoch"},
}
LATER_KEYS["fork"] = {"adopted", "after_epoch"}


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def lineage_of(run_dir):
    config = ControlFolder(run_dir).checkpointing()
    return Lineage(folders_of(config), config)


# Each of these reads a record as a job does, and returns what today's writer makes of the result.


def record(run_dir, text):
    manifest = schemas.decode_manifest(run_dir, MANIFEST.encode())
    return RankRecord.decode(run_dir, manifest, text).encode()


def manifest(run_dir, text):
    put(run_dir / "manifest.json", text)
    found = inspect(run_dir)
    if found.manifest is None:
        raise ConfigError(found.find_damage())
    return found.manifest.encode()


def fork(run_dir, text):
    put(run_dir / "checkpoint/.lineage/3.json", text)
    return msgspec.json.encode(lineage_of(run_dir).fork)


def order(run_dir, text):
    put(run_dir / "checkpoint/.lineage/rollback.json", text)
    return msgspec.json.encode(lineage_of(run_dir).rollback)


def checkpointing(run_dir, text):
    control = ControlFolder(run_dir)
    put(control.path / "checkpointing.json", text)
    control.keep_checkpointing(control.checkpointing())
    return (control.path / "checkpointing.json").read_text()


def size(run_dir, text):
    control = ControlFolder(run_dir)
    put(control.path / "size.json", text)
    control.keep_size(2, control.size(FaultToleranceConfig(num_replicas=2)))
    return (control.path / "size.json").read_text()


def naming(run_dir, text):
    put(run_dir / "naming.json", text)
    found = descriptions.naming_in(run_dir)
    descriptions.keep(run_dir, 1, lambda folder: found)
    return (descriptions.find(run_dir, 1) / "naming.json").read_text()


def identity(run_dir, text):
    put(run_dir / "identity.json", text)
    return run_folder.identify(run_dir).encode()


def only_as(schema):
    def read(run_dir, text):
        return msgspec.json.encode(schemas.decode(text, schema, run_dir))

    read.__name__ = schema.__name__
    return read


each_record = pytest.mark.parametrize(
    ("read_and_write", "text"),
    [
        pytest.param(function, text, id=function.__name__)
        for function, text in [
            (record, RECORD),
            (manifest, MANIFEST),
            (fork, FORK),
            (order, ORDER),
            (checkpointing, CHECKPOINTING),
            (size, '{"configured": 2, "asked": 5}'),
            (naming, NAMING),
            (identity, IDENTITY),
            (only_as(schemas.StoredShard), SHARD),
            (only_as(schemas.StoredLocalHosts), LOCAL_HOSTS),
            (only_as(schemas.StoredPeer), PEER),
            (only_as(schemas.StoredOrigin), '{"name": "a/b", "revision": "c"}'),
            (only_as(schemas.StoredPreparedSummary), PREPARED),
            (only_as(schemas.ExportReceipt), '{"origin": "a", "step": 8, "files": {}}'),
            (only_as(schemas.FinalExportReceipt), '{"step": 8, "digest": "a", "form": "hf"}'),
        ]
    ],
)


def paths_of_keys(value, path=()):
    """The keys of a mapping by slot or by name are data, and are digits above. `type` is only a tag."""
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        if isinstance(key, str) and not key.isdigit() and key != "type":
            yield (*path, key)
        if isinstance(child, dict | list):
            yield from paths_of_keys(child, (*path, key))


def without(fields, path, new_key=None):
    parent = fields = copy.deepcopy(fields)
    for key in path[:-1]:
        parent = parent[key]
    value = parent.pop(path[-1])
    if new_key:
        parent[new_key] = value
    return json.dumps(fields)


@each_record
def test_todays_writer_gives_exactly_the_stored_keys_in_their_order(tmp_path, read_and_write, text):
    text = text.replace("RUN_DIR", str(tmp_path))
    assert json.dumps(json.loads(read_and_write(tmp_path, text))) == json.dumps(json.loads(text))


@each_record
@pytest.mark.parametrize("new_key", [None, "renamed"])
def test_a_dropped_or_renamed_key_is_refused_by_name(tmp_path, read_and_write, text, new_key):
    fields = json.loads(text)
    for path in paths_of_keys(fields):
        key = path[-1]
        if new_key is None and key in LATER_KEYS.get(read_and_write.__name__, ()):
            continue
        # Without either of these keys, it is another program's manifest.json.
        is_a_strangers = read_and_write is manifest and key in ("format", "files")
        named = "manifest.json is missing or cannot be read" if is_a_strangers else f"[`']{key}[`']"
        with pytest.raises(ConfigError, match=named):
            read_and_write(tmp_path, without(fields, path, new_key))


@pytest.mark.parametrize(
    ("read_and_write", "text", "path", "supplied"),
    [
        (manifest, MANIFEST, ["run"], '"run": ""'),
        (record, RECORD, ["changes"], '"changes": null'),
        (record, RECORD, ["ledger", "additions"], '"additions": {"synced": [], "optimized": []}'),
        (record, RECORD, ["ledger", "commit", "outer_memory"], '"outer_memory": [true, null]'),
        (order, ORDER, ["after_epoch"], '"after_epoch": 0'),
        (fork, FORK, ["rollback", "after_epoch"], '"after_epoch": 0'),
        (fork, FORK, ["adopted"], '"adopted": []'),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_key_that_release_2_lacked_is_supplied(tmp_path, read_and_write, text, path, supplied):
    assert supplied in json.dumps(json.loads(read_and_write(tmp_path, without(json.loads(text), path))))


@pytest.mark.parametrize(
    ("format", "message"),
    [
        (2, "no release has written format 2; resume it with release 2"),
        (4, "has format 4, and this version reads up to 3; upgrade"),
    ],
)
def test_a_format_that_cannot_be_read_is_refused_with_the_way_out(tmp_path, format, message):
    with pytest.raises(ConfigError, match=message):
        manifest(tmp_path, MANIFEST.replace('"format": 3', f'"format": {format}'))


def test_settings_that_a_recipe_gave_as_other_numbers_are_read_back(tmp_path):
    text = CHECKPOINTING.replace("RUN_DIR", str(tmp_path))
    loose = text.replace('"interval": 8', '"interval": 8.0').replace('"is_enabled": true', '"is_enabled": 1')
    assert json.dumps(json.loads(checkpointing(tmp_path, loose))) == json.dumps(json.loads(text))


def test_another_programs_receipt_does_not_make_a_folder_an_export(tmp_path):
    put(tmp_path / ".export.json", '{"tool": "other"}')
    with pytest.raises(ConfigError, match=r"not from an export \(\.export\.json\)"):
        ExportFolder(str(tmp_path))


def test_only_the_reader_of_tensors_imports_torch():
    names = {path.stem for path in Path(schemas.__file__).parent.glob("*.py")} - {"__init__", "tensors"}
    code = f"from torchtitan_monarch.store import {', '.join(names)}\n"
    code += "import sys; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_the_upgrade_names_an_older_release():
    package = Path(schemas.__file__).parents[1]
    found = [path for path in package.rglob("*.py") if re.search(r"(?i)release[ _][12]", path.read_text())]
    assert found == [package / "store/upgrade.py"]
