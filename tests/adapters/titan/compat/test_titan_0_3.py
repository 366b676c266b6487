import subprocess
import sys

import pytest

from torchtitan_monarch.adapters.titan import compat, host
from torchtitan_monarch.adapters.titan.patches import cpu, older_torch
from torchtitan_monarch.config_registry import check_files, load
from torchtitan_monarch.errors import ConfigError

pytestmark = pytest.mark.titan03


def test_a_config_reads_and_writes_as_one_of_0_4():
    flags = "--training.seq_len 16 --training.global_batch_size 12 --training.max_norm 3"
    flags += " --parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_microbatch_size 2"
    config = load("quickstart", [*flags.split(), "--training.disable_cuda_graphs"])
    view = compat.as_0_4(config)
    assert compat.as_0_4(view) is view and not hasattr(config, "optim")
    assert (view.model, view.checkpointer, view.optim.max_norm) == (
        config.model_spec.model,
        config.checkpoint,
        3,
    )
    assert (view.training.max_context_length, view.training.num_tokens_per_train_step) == (16, 12 * 16)
    assert view.training.num_tokens_per_microbatch_per_dp_rank == 2 * 16
    assert view.parallelism.num_pp_microbatches == 3

    view.training.num_tokens_per_train_step = 6 * 16
    view.training.steps = 5
    assert (config.training.global_batch_size, config.training.steps) == (6, 5)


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
    monkeypatch.setattr(older_torch, "RELEASE", release)
    monkeypatch.setattr(cpu, "is_selected", lambda: is_cpu)
    for check in (check_files, host.adapt):
        with pytest.raises(ConfigError, match=f"{model} .*{expected}"):
            check(config)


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
