"""What the docs and the image give to a newcomer must be able to run."""

import re
from pathlib import Path

import pytest
from config_files import write

from torchtitan_monarch import config_registry
from torchtitan_monarch.adapters.titan.compat import as_0_4

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/configuration.md"])
def test_an_8b_recipe_gets_a_batch_that_fits_a_gpu(tmp_path, page):
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (job,) = [block for block in blocks if '"llama3_8b"' in block]
    training = as_0_4(config_registry.load(write(tmp_path, job))).training
    assert training.num_tokens_per_microbatch_per_dp_rank == 8192


def test_the_rocm_image_has_every_parallelism_and_the_default_queues():
    from torchtitan_monarch.adapters.titan.compat.older_torch import _OLDEST_TORCH

    dockerfile = (ROOT / "deploy" / "Dockerfile.rocm").read_text()
    release = re.search(r"^ARG BASE_IMAGE=.*pytorch_release_(\d+)\.(\d+)", dockerfile, re.MULTILINE)
    assert tuple(map(int, release.groups())) >= max(_OLDEST_TORCH.values())
    assert "\nENV GPU_MAX_HW_QUEUES=4\n" in dockerfile
