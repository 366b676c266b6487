"""`export` of a recipe's model, and what it does with its folders."""

import errno
import shutil
from dataclasses import replace
from pathlib import Path

import hf_models
import pytest
import torch
from checkpoint_files import contents_of, flip_a_bit
from titan_models import TOKENS, build, config_of, logits, save_run

from torchtitan_monarch import cli
from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.hf_models import writing
from torchtitan_monarch.store import rollback
from torchtitan_monarch.store.control_folder import ControlFolder
from torchtitan_monarch.store.exports import OpenCheckpoint

pytestmark = [pytest.mark.main, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


class Run:
    def __init__(self, folder, capsys, flavor="tiny"):
        self.config = config_of(
            folder, "--base.config=quickstart", "--base.module=torchtitan_monarch", f"--base.flavor={flavor}"
        )
        self.path, self.out, self._capsys = Path(self.config.dump_folder), folder / "my models/out", capsys
        self.models = {}

    def save(self, step, epoch=1):
        model = self.models[step] = build(as_0_4(self.config).model)
        for weight in model.parameters():
            torch.nn.init.normal_(weight, mean=weight.ndim == 1, std=0.15)
        return save_run(self.config, model, step, epoch)

    def export(self, *flags, status=0):
        self._capsys.readouterr()
        found = cli.main(["export", str(self.path), str(self.out), *flags])
        said = "".join(self._capsys.readouterr())
        assert found == status, said
        assert not list(self.out.parent.glob(".*"))
        return said

    def assert_exported(self, step):
        found = hf_models.load(self.out)(TOKENS[None]).logits[0]
        torch.testing.assert_close(found, logits(self.models[step]), rtol=0, atol=2e-4)


@pytest.fixture
def run(tmp_path, capsys):
    return Run(tmp_path, capsys)


def test_the_built_in_model_and_its_bytes_load_in_transformers(tmp_path, capsys, monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setattr(writing, "SHARD_BYTES", 100_000)
    run = Run(tmp_path, capsys, "tiny_tied")
    run.save(1)
    run.export()
    run.assert_exported(1)
    assert len(list(run.out.glob("model-*-of-*.safetensors"))) > 2
    assert len({path.stat().st_mode for path in run.out.iterdir()}) == 1

    ours, theirs = run.config.tokenizer.build(tokenizer_path="."), AutoTokenizer.from_pretrained(run.out)
    text = "".join(map(chr, range(300))) + " a , b 漢字 🙂\r\n"
    assert theirs.encode(text) == ours.encode(text, add_bos=True)
    assert theirs.decode([*theirs.encode(text), ours.eos_id], skip_special_tokens=True) == text
    assert theirs.eos_token_id == hf_models.load(run.out).generation_config.eos_token_id == ours.eos_id
    chat, asks = [{"role": "user", "content": "hi"}], {"add_generation_prompt": True}
    assert theirs.apply_chat_template(chat, tokenize=False, **asks) == ours.apply_chat_template(chat, **asks)


@pytest.mark.parametrize("rope", [{"scaling": "llama"}, {"scaling": "yarn", "rope_factor": 4.0}])
def test_each_checkpoint_keeps_the_config_that_it_was_trained_with(run, rope):
    layers = as_0_4(run.config).model.layers
    for layer in layers:  # With these norms it is a Qwen3, whose RoPE turns other pairs than transformers'.
        layer.attention.qk_norm = replace(layer.ffn_norm, normalized_shape=16)
    run.save(1)
    for layer in layers:
        layer.attention.rope = replace(layer.attention.rope, theta=300.0, **rope)
        layer.attention.qk_norm = layer.attention.qk_norm if rope["scaling"] == "yarn" else None
    run.save(2, epoch=2)
    for step in (1, 2):
        run.export(f"--step={step}")
        run.assert_exported(step)


def test_a_second_export_replaces_only_its_own_files(run):
    run.save(1)
    run.out.mkdir(parents=True)
    (run.out / "notes.txt").write_text("mine")
    assert "not from an export (notes.txt)" in run.export(status=2)
    (run.out / "notes.txt").rename(notes := run.path / "notes.txt")
    run.export()
    notes.rename(run.out / "notes.txt")
    before = contents_of(run.out)
    assert "holds step 1 already" in run.export()

    run.save(2)
    assert "since its export (notes.txt)" in run.export(status=2)
    assert contents_of(run.out) == before
    (run.out / "notes.txt").unlink()
    hf_models.edit(run.out / "config.json", mine=True)
    assert "since its export (config.json)" in run.export(status=2)
    (run.out / "config.json").unlink()
    (left := run.out.with_name(".out.partial") / "new").mkdir(parents=True)  # As by one that was killed.
    (left / "0").touch()
    assert "Step 2 is exported" in run.export()
    run.assert_exported(2)


def test_a_failed_write_leaves_the_last_export(run, monkeypatch):
    run.save(1)
    run.export()
    before = contents_of(run.out)
    run.save(2)

    def fill_the_disk(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writing, "save_file", fill_the_disk)
    assert "No space left" in run.export(status=1)
    assert contents_of(run.out) == before


@pytest.mark.parametrize(
    ("moment", "step"), [("before it is open", 2), ("once it is open", 1), ("on NFS", 2)]
)
def test_it_survives_the_pruning_of_its_checkpoint(run, monkeypatch, moment, step):
    first = run.save(1)
    name = "__enter__" if moment == "before it is open" else "read"
    method = getattr(OpenCheckpoint, name)

    def after_pruning(*arguments):
        if first.exists():
            run.save(2)
            shutil.rmtree(first)
            if moment == "on NFS":
                raise OSError(errno.ESTALE, "Stale file handle")
        return method(*arguments)

    monkeypatch.setattr(OpenCheckpoint, name, after_pruning)
    assert f"Step {step} is exported" in run.export()
    run.assert_exported(step)


def test_bad_input_names_its_cause_and_makes_no_folder(run, tmp_path, capsys):
    assert "is not a folder" in run.export(status=2)
    run.path.mkdir()
    assert "is not a run's folder" in run.export(status=2)
    (run.path / "events.jsonl").touch()
    assert "torchtitan-monarch save" in run.export(status=2)
    run.save(1)
    flip_a_bit(run.save(2))
    assert "has steps [1, 2]" in run.export("--step=3", status=2)
    assert "fails its checksum" in run.export("--step=2", status=2)
    (run.path / "model-config").rename(run.path / "aside")
    assert "Run the job's own command again" in run.export(status=2)
    assert not run.out.exists()

    (run.path / "aside").rename(run.path / "model-config")
    assert "step-2 is damaged" in run.export()
    run.assert_exported(1)
    run.out = run.path / "events.jsonl"
    assert "is a file" in run.export(status=2)


def test_a_model_with_no_twin_in_transformers_is_refused(run, tmp_path, capsys):
    layer = as_0_4(run.config).model.layers[1]
    layer.attention.rope = replace(layer.attention.rope, theta=300.0)
    run.save(1)
    assert "layers of its Llama3Model differ" in run.export(status=2)

    run = Run(tmp_path, capsys, "tiny_moe")
    run.save(2, epoch=2)
    assert "Qwen3Model is a mixture of experts" in run.export(status=2)


@pytest.mark.parametrize("url", ["s3://bucket/model", "gs://bucket", "s3:/bucket/model", "hf://me/model"])
def test_a_url_is_refused_and_makes_no_folder(run, tmp_path, monkeypatch, capsys, url):
    run.save(1)
    (cwd := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(cwd)
    assert cli.main(["export", str(run.path), url]) == 2
    assert "is a URL" in capsys.readouterr().err and not list(cwd.iterdir())


def test_a_rollback_counts_from_when_it_is_ordered(run):
    run.save(1), run.save(2)
    rollback.order(ControlFolder(run.path).checkpointing(), 1, ())
    assert "Step 1 is exported" in run.export()
    run.assert_exported(1)
