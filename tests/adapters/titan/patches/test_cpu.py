"""The stock trainer, really training on two Gloo ranks."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from config_files import TINY, write
from jobs import CPU_TRAINER, Job

from torchtitan_monarch.adapters.titan.patches import older_torch
from torchtitan_monarch.adapters.versions import is_0_4

# The group makes one worker train for all of them.
pytestmark = [pytest.mark.main, pytest.mark.xdist_group("cpu_training")]

SHORT = """
[training]
steps = 4
seq_len = 32
local_batch_size = 2
disable_cuda_graphs = true
[lr_scheduler]
warmup_steps = 1
[metrics]
log_freq = 1
[validator]
enable = true
steps = 1
"""
JOBS = {
    "fsdp": "",
    "replicated": "--parallelism.data_parallel_replicate_degree 2",
    "tied": "--base.flavor tiny_tied",
    "recomputed": "--activation_checkpoint.type selective --loss.type chunked",
    "experts": "--base.flavor tiny_moe --training.steps 6",
}
# TorchTitan 0.4 runs these only on a recent torch, so they are all that 0.3 is tested with.
MODEL_PARALLEL_JOBS = {
    "tensor parallel": "--parallelism.tensor_parallel_degree 2",
    "pipeline": "--parallelism.pipeline_parallel_degree 2",
}
if older_torch.RELEASE >= (2, 13):
    MODEL_PARALLEL_JOBS["expert parallel"] = f"{JOBS['experts']} --parallelism.expert_parallel_degree 2"
if not is_0_4():
    JOBS = MODEL_PARALLEL_JOBS
elif older_torch.RELEASE >= (2, 15):
    JOBS |= MODEL_PARALLEL_JOBS
SAVING = "--checkpoint.enable --checkpoint.interval 2"


@pytest.fixture(scope="module")
def losses(tmp_path_factory, job_variables, warm_server):
    folder = tmp_path_factory.mktemp("cpu_training")
    path = write(folder, TINY + SHORT, "short.toml")
    flags = dict(JOBS)
    if is_0_4():
        flags |= {"saved": SAVING, "resumed": f"{SAVING} --checkpoint.load_step 2"}
    jobs = {name: [path, *words.split()] for name, words in flags.items()}
    with contextlib.closing(Job(folder)) as job:
        job.environment |= job_variables
        job.server = warm_server
        job.start_ranks([*CPU_TRAINER, json.dumps(jobs)], num_ranks=2).finish()
    return json.loads((folder / "losses.json").read_text())


@pytest.mark.parametrize("name", JOBS)
def test_the_loss_falls(losses, name):
    first, *_, last = losses[name]["train"]
    (validation,) = losses[name]["validation"]
    assert last < first - 0.2
    assert 4 < validation < 6


@pytest.mark.titan04
def test_recomputing_and_chunking_change_nothing(losses):
    assert losses["recomputed"]["train"] == pytest.approx(losses["fsdp"]["train"], rel=1e-5)


@pytest.mark.titan04
def test_a_checkpoint_resumes_each_ranks_data(losses):
    assert losses["resumed"]["train"] == losses["saved"]["train"][2:]


def test_the_gpus_are_hidden_before_the_other_patches_are_imported():
    """Their imports may start the driver, which reads CUDA_VISIBLE_DEVICES only once."""
    script = """
import os, sys
from torchtitan_monarch.adapters.titan import patches

def report(event, arguments):
    if event == "import" and arguments[0] == f"{patches.__name__}.older_torch":
        print(repr(os.environ["CUDA_VISIBLE_DEVICES"]), flush=True)
        os._exit(0)

sys.addaudithook(report)
patches.install()
"""
    environment = os.environ | {"GPU_PLATFORM": "cpu", "CUDA_VISIBLE_DEVICES": "0"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "''\n"
