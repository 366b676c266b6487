"""Bad cluster settings are refused with their fix, and the shipped cluster configs fit their GPUs."""

import re
from pathlib import Path

import pytest

from torchtitan_monarch import config_registry, plugin
from torchtitan_monarch.adapters.titan.compat import as_0_4
from torchtitan_monarch.adapters.titan.config import queries
from torchtitan_monarch.config import files
from torchtitan_monarch.config.clusters import limit_seconds
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.schedulers import open_scheduler, slurm_commands, submit_if_outside


def volume(path, **source):
    return {"mount_path": path, "source": source or {"nfs": {}}}


def on_kubernetes(*volumes):
    return {"scheduler": "kubernetes", "kubernetes": {"image": "i", "volumes": list(volumes)}}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"scheduler": "pbs"}, '"slurm"'),
        ({"scheduler": "hosts", "hosts": {"addresses": ["a"]}}, "need 2 hosts"),
        ({"hosts": {"addresses": ["a", "a:26700"]}}, "twice"),
        ({"hosts": {"addresses": ["a:99999"]}}, "HOST:PORT"),
        ({"hosts": {"addresses": ["a; reboot"]}}, "HOST:PORT"),
        ({"slurm": {"time_limit": "12h"}}, "12:00:00"),
        ({"slurm": {"time_limit": "5"}}, "no time to train"),
        ({"slurm": {"extra_args": ["--constraint", "ib"]}}, "--option=value"),
        ({"slurm": {"extra_args": ["-N4"]}}, "the controller decides"),
        ({"slurm": {"gpus_per_node": -1}}, "from 0"),
        ({"scheduler": "kubernetes"}, "image is not set"),
        ({"kubernetes": {"name": "My Run"}}, "lowercase"),
        ({"kubernetes": {"namespace": "a/../b"}}, "lowercase"),
        ({"kubernetes": {"volumes": [volume("shared")]}}, "absolute mount_path"),
        (on_kubernetes(volume("/shared/run-2")), "not on a volume"),
        (on_kubernetes(volume("/shared", emptyDir={})), "not on a volume"),
        (on_kubernetes(volume("/shared"), {**volume("/shared/run"), "read_only": True}), "not on a volume"),
        ({"skypilot": {"environment": {"A B": "c"}}}, "letters, digits"),
        ({"skypilot": {"num_spare_nodes": -1}}, "0 or more"),
        ({"scheduler": "skypilot", "num_spare_hosts": 2, "skypilot": {"num_spare_nodes": 1}}, "same setting"),
        ({"scheduler": "hosts", "num_spare_hosts": 1, "hosts": {"addresses": ["a", "b"]}}, "need 3 hosts"),
    ],
)
def test_bad_settings(cluster_job, table, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        open_scheduler(cluster_job(Path("/shared/run"), **table))


@pytest.mark.parametrize(
    ("table", "program"),
    [
        ({"scheduler": "slurm"}, "sbatch"),
        (on_kubernetes(volume("/")), "kubectl"),
        ({"scheduler": "skypilot"}, "sky"),
    ],
)
def test_a_missing_client_is_named(cluster_job, monkeypatch, table, program):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("sys.argv", ["torchtitan-monarch", "train", "quickstart"])
    job = cluster_job(Path("/shared/run"), **table)
    with pytest.raises(ConfigError, match=f"{program} is not on PATH"):
        submit_if_outside(job) or open_scheduler(job).start()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 5400), ("2:30", 150), ("1:02:03", 3723), ("2-1", 176400), ("1-0:01", 86460), ("1-0:0:5", 86405)],
)
def test_time_limits_are_read_as_sbatch_reads_them(text, seconds):
    assert limit_seconds(text) == seconds


def test_a_slurm_that_is_too_old_is_told_the_version_needed():
    slurm_commands.check_version("slurm-wlm 22.05.8\n")
    with pytest.raises(ConfigError, match=r"SLURM 19\.05, and 20\.02 or later"):
        slurm_commands.check_version("slurm 19.05.5\n")


@pytest.mark.parametrize(
    ("name", "launch", "capacity"),
    [("llama3_8b_mi300_slurm", "16 job(s)", 192), ("llama3_8b_mi355_kubernetes", "32 pod(s)", 288)],
)
def test_the_8b_configs_load_and_their_memory_sums_follow_from_the_model(monkeypatch, name, launch, capacity):
    import torch

    monkeypatch.setattr("sys.argv", ["torchtitan-monarch", "train", name])
    config = config_registry.load(name)
    plugin.validate(config)
    assert launch in plugin.describe_launch(config)

    with torch.device("meta"):
        shapes = [weight.shape for weight in as_0_4(config).model.build().parameters()]
    parameters, (vocabulary, width) = sum(shape.numel() for shape in shapes), shapes[0]
    tokens = queries.pass_tokens(config)
    sharded = (16 + 8 + 4) * parameters / config.monarch.procs_per_host
    activations = tokens * len(as_0_4(config).model.layers) * 2 * (7 * width + 4 * 1024 + 4 * 14336)
    total = (sharded + 2 * parameters + activations + tokens * vocabulary * 8) / 1e9
    stated = re.search(rf"at most +([\d.]+) of {capacity}", files.shipped()[name].read_text())
    assert float(stated[1]) == pytest.approx(total, abs=0.2) and total < 0.85 * capacity

    copies = 2 * (12 + 8) * parameters / 1e9
    stated = re.search(r"= ([\d.]+) GB of\n# each host", files.shipped()[name].read_text())
    assert float(stated[1]) == pytest.approx(copies, abs=0.2)
    if pods := config.monarch.kubernetes.requests:
        sizes = (pods["memory"], config.monarch.kubernetes.shared_memory)
        request, shared = (int(size.removesuffix("Gi")) * 2**30 / 1e9 for size in sizes)
        assert copies + shared < 0.75 * request
