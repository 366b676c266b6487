import logging
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from jobs import offline_hub
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from torchtitan_monarch.adapters import versions
from torchtitan_monarch.adapters.titan import host
from torchtitan_monarch.adapters.titan.patches import cpu, cpu_attention
from torchtitan_monarch.adapters.titan.patches import older_torch as old_torch
from torchtitan_monarch.config_registry import check_files, load
from torchtitan_monarch.errors import ConfigError

GOOD = {"torch": "2.13.0", "torchtitan": "0.3.0", "torchft": "0.2.0", "torchmonarch": "0.7.0"}


@pytest.mark.parametrize("version", ["2.11.0+rocm7.2", "2.16.0", "2.12.0a0+git1"])
def test_supported_versions_pass(version):
    assert versions.check((GOOD | {"torch": version}).__getitem__) is None


@pytest.mark.parametrize(
    ("name", "version"),
    [("torch", "2.9.1"), ("torch", "2.17.0"), ("torchtitan", "0.2.2"), ("torchft", "1.2")],
)
def test_an_unsupported_version_is_named(name, version):
    with pytest.raises(ConfigError, match=f"^{name} {version} is not supported; run pip install '{name}>="):
        versions.check((GOOD | {name: version}).__getitem__)


@pytest.mark.parametrize("version", ["2.9.1+rocm6.4", "2.17.0.dev1+rocm10.0"])
def test_the_advice_never_replaces_a_rocm_torch(version):
    with pytest.raises(ConfigError, match="install a ROCm build from") as caught:
        versions.check((GOOD | {"torch": version}).__getitem__)
    assert "pip install" not in str(caught.value)


def test_the_ranges_are_those_of_the_package():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    for name, (oldest, newest) in versions.SUPPORTED.items():
        least = f"{name}>={oldest[0]}.{oldest[1]}"
        wanted = least if name == "torch" else f"{least}.0,<{newest[0]}.{newest[1] + 1}"
        assert wanted in project["dependencies"]


@pytest.mark.parametrize(
    ("model", "release", "is_cpu", "expected"),
    [
        ("transformers_modeling_backend", (2, 13), False, "install torch 2.14"),
        ("muse_glimmer", (2, 13), False, "install torch 2.14"),
        ("transformers_modeling_backend", (2, 14), True, "needs a GPU"),
    ],
)
def test_a_model_that_cannot_run_here_is_refused_by_name(monkeypatch, model, release, is_cpu, expected):
    config = load("quickstart")
    config.model_spec.name = model
    monkeypatch.setattr(old_torch, "RELEASE", release)
    monkeypatch.setattr(cpu, "is_selected", lambda: is_cpu)
    for check in (check_files, host.adapt):
        with pytest.raises(ConfigError, match=f"{model} .*{expected}"):
            check(config)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("with_score_mod", [False, True])
def test_cpu_attention_matches_flex_attention(with_score_mod):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, heads, 8, 16, generator=generator) for heads in (4, 2, 2))
    document = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 2], [0] * 8])

    def mask_mod(b, h, q_index, kv_index):
        return (q_index >= kv_index) & (document[b, q_index] == document[b, kv_index])

    score_mod = (lambda score, b, h, q_index, kv_index: score - h * kv_index) if with_score_mod else None
    options = {"score_mod": score_mod, "scale": None, "enable_gqa": True}
    options["return_aux"] = AuxRequest(lse=with_score_mod)
    expected, expected_aux = flex_attention(
        q, k, v, block_mask=create_block_mask(mask_mod, 2, None, 8, 8, device="cpu"), **options
    )
    actual, aux = cpu_attention.attend(
        q, k, v, block_mask=cpu_attention.create_block_mask(mask_mod, 2, None, 8, 8), **options
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(aux.lse, expected_aux.lse)


def test_adapt_logs_each_change_once(monkeypatch, caplog):
    config = load("quickstart")
    monkeypatch.setattr(cpu, "is_selected", lambda: True)
    with caplog.at_level(logging.INFO, host.logger.name):
        host.adapt(host.adapt(config))
    assert config.training.mixed_precision_param == "float32"
    assert caplog.text.count("training.mixed_precision_param is set to 'float32'") == 1
    with pytest.raises(ConfigError, match="Context parallelism needs GPUs"):
        host.adapt(load("quickstart", ["--parallelism.context_parallel_degree", "2"]))


def test_adapt_on_a_gpu_changes_only_what_the_release_needs(monkeypatch):
    new, old = (load("quickstart", ["--loss.type", "chunked"]) for _ in range(2))
    monkeypatch.setattr(cpu, "is_selected", lambda: False)
    monkeypatch.setattr(old_torch, "RELEASE", (2, 14))
    monkeypatch.setattr(torch.distributed.fsdp, "DataParallelMeshDims", object)
    host.adapt(new)
    assert (new.training, new.parallelism, new.loss) == (old.training, old.parallelism, old.loss)

    monkeypatch.setattr(old_torch, "RELEASE", (2, 11))
    monkeypatch.setattr(torch.distributed.fsdp, "DataParallelMeshDims", old_torch.DataParallelMeshDims)
    host.adapt(old)
    assert (old.parallelism.spmd_backend, old.training.disable_cuda_graphs) == ("partial_dtensor", True)
    assert old.loss == new.loss.loss_fn


def test_torchtitan_imports_without_triton():
    script = """
import sys
sys.modules["triton"] = None
from torchtitan_monarch.adapters.titan import patches
assert "torch" not in sys.modules
patches.install()
import torchft, torchtitan.trainer
from torchtitan.distributed.minimal_async_ep.kernels import any_kernel
any_kernel()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("any_kernel needs Triton; run pip install triton.\n"), result.stderr


def test_datasets_is_imported_by_the_first_loader_that_needs_it(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "data.json").write_text('{"text": "one two three four"}\n' * 8)
    script = """
import sys
from torchtitan_monarch.adapters.titan import patches
patches.install()
import torchtitan_monarch.adapters.titan.trainer
from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataset
from torchtitan_monarch.recipes.quickstart import quickstart
tokenizer = quickstart().tokenizer.build(tokenizer_path=".")
assert "datasets" not in sys.modules

dataset = HuggingFaceTextDataset("c4_test", "data", tokenizer, seq_len=8)
inputs, _ = next(iter(dataset))
print(tokenizer.decode(inputs["input"].tolist()), dataset.state_dict()["sample_idx"])
"""
    offline = offline_hub(tmp_path / "hf")
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, env=os.environ | offline
    )
    assert result.stdout == "one two 1\n", result.stderr
