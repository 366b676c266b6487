"""Whether a host may hold a replica. Its GPUs are fake."""

import os

import pytest

from torchtitan_monarch.config.fitness import Needs
from torchtitan_monarch.rocm import health, libraries
from torchtitan_monarch.rocm.doctor import judge_this_host


@pytest.fixture
def faults(monkeypatch):
    """What the probe finds, by the index of the GPU."""
    faults = {}
    monkeypatch.setattr(
        health, "probe_devices", lambda indices: next(filter(None, map(faults.get, indices)), None)
    )
    return faults


def judge(num_ranks=8, wants_gpus=True, transport="auto"):
    return judge_this_host(Needs(num_ranks, wants_gpus, "auto", transport))


def test_a_sound_host_says_what_it_has(machine, faults):
    machine.with_rocm(8)
    fitness = judge()
    assert (fitness.platform, fitness.problems) == ("rocm", [])
    assert fitness.facts["devices"] == "rocm, 8 x gfx942" and "rccl 2.27.7" in fitness.facts["versions"]
    assert "no RDMA NIC" in judge(transport="rdma").why_unfit


def test_a_missing_or_faulty_gpu_counts_only_if_a_rank_needs_it(machine, faults):
    machine.with_rocm(7)
    assert "7 usable GPUs for 8 ranks" in judge().why_unfit
    faults[6] = health.DeviceFault("GPU 6: another process still holds 90.0 of 192.0 GiB", 90 << 30)
    assert faults[6].detail in judge(7).why_unfit and judge(7).held_bytes == 90 << 30
    assert not judge(6).why_unfit


@pytest.mark.parametrize(
    ("build_of_torch", "wants_gpus", "is_fit"),
    [
        ("rocm", True, False),
        ("rocm", None, False),
        ("cuda", None, False),
        ("cpu", True, False),
        ("cpu", None, True),
        ("cuda", False, True),
    ],
)
def test_a_host_with_no_gpu_trains_on_its_cpu_only_if_that_was_meant(
    machine, build_of_torch, wants_gpus, is_fit
):
    if build_of_torch != "cpu":
        getattr(machine, f"with_{build_of_torch}")(0)
    assert ("no usable GPU" in judge(wants_gpus=wants_gpus).why_unfit) != is_fit
    os.environ["GPU_PLATFORM"] = "cpu"
    fitness = judge(wants_gpus=wants_gpus)
    assert not fitness.why_unfit and len(fitness.problems) == bool(wants_gpus)


def test_the_libraries_of_rocm_10_are_found(machine, tmp_path):
    library = tmp_path / "rocm/core-10.0/lib/libamdhip64.so.8"
    library.parent.mkdir(parents=True)
    library.touch()
    os.environ["ROCM_PATH"] = str(tmp_path / "rocm")
    assert libraries.find_library("libamdhip64.so.7") == str(library)
    os.environ.update(ROCM_PATH=str(tmp_path), LD_LIBRARY_PATH=str(library.parent))
    assert libraries.find_library("libamdhip64.so.7") == str(library)
