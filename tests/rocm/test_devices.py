import os
import subprocess
import sys

import pytest
import torch.cuda.nccl
import torch.distributed

from torchtitan_monarch import rocm
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.rocm import libraries
from torchtitan_monarch.rocm.masks import CUDA, HIP, ROCR


@pytest.fixture
def fake_collectives(monkeypatch):
    def install(*version):
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: bool(version))
        monkeypatch.setattr(torch.cuda.nccl, "version", lambda: version)

    install(2, 27, 7)
    return install


def test_detection_and_the_launch_checks_do_not_import_torch():
    code = (
        "import sys; from torchtitan_monarch import rocm; rocm.count_devices(); "
        "rocm.preflight('auto', 'auto'); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_build_is_what_torch_says():
    found = libraries.torch_build()
    assert (found.version, found.toolkit) == (torch.__version__, torch.version.hip or torch.version.cuda)


@pytest.mark.parametrize("platform", ["rocm", "cuda"])
@pytest.mark.parametrize("override", ["GPU_PLATFORM", "MONARCH_GPU_PLATFORM"])
def test_the_platform_is_torchs_unless_overridden(machine, platform, override):
    getattr(machine, f"with_{platform}")(12)
    assert (rocm.detect_platform(), rocm.count_devices()) == (platform, 12)
    os.environ[override] = "cpu"
    assert (rocm.detect_platform(), rocm.count_devices()) == ("cpu", 0)
    os.environ[override] = platform.upper()
    assert rocm.detect_platform() == platform


def test_a_gpu_build_with_no_gpu_is_the_cpu_unless_a_gpu_was_asked_for(machine):
    machine.with_rocm(2, accessible=False)
    assert rocm.detect_platform() == "cpu"
    os.environ["GPU_PLATFORM"] = "rocm"
    with pytest.raises(ConfigError, match=r"no AMD GPU.*doctor"):
        rocm.detect_platform()


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"GPU_PLATFORM": "tpu"}, "set it to rocm, cuda or cpu"),
        ({"GPU_PLATFORM": "cuda"}, "is a rocm build; install a cuda build"),
        ({"GPU_PLATFORM": "cpu", "MONARCH_GPU_PLATFORM": "rocm"}, "disagree"),
        ({"GPU_PLATFORM": "rocm", ROCR: "1", HIP: "2"}, "masks hide every GPU"),
    ],
)
def test_an_override_that_the_host_cannot_meet_is_refused(machine, environ, message):
    machine.with_rocm(4)
    os.environ.update(environ)
    with pytest.raises(ConfigError, match=message):
        rocm.detect_platform()


def test_a_container_numbers_only_the_gpus_that_it_was_given(machine):
    machine.with_rocm(4)
    for minor in (128, 130):
        (machine.dev / f"dri/renderD{minor}").unlink()
    os.environ[ROCR] = "GPU-0000000000abc003"
    assert rocm.device_environment([0])[ROCR] == "1"


@pytest.mark.parametrize("process_group", ["auto", "nccl", "rccl"])
def test_a_rocm_worker_gets_its_mask_and_the_defaults_that_are_unset(
    machine, fake_collectives, process_group
):
    machine.with_rocm(8)
    os.environ.update({ROCR: "4,5", CUDA: "4,5", "HSA_NO_SCRATCH_RECLAIM": "0"})
    assert rocm.prepare_worker([1], process_group, None) == "nccl"
    assert {name: value for name, value in os.environ.items() if not name.startswith(("PATH", "PYTEST"))} == {
        ROCR: "5",
        "HSA_NO_SCRATCH_RECLAIM": "0",
        "HIP_FORCE_DEV_KERNARG": "1",
        "TORCH_NCCL_HIGH_PRIORITY": "1",
    }


def test_a_worker_that_keeps_its_gpus_loses_only_slurms_second_copy_of_the_mask(machine):
    machine.with_rocm(8)
    os.environ.update({ROCR: "4,5", CUDA: "4,5"})
    assert rocm.prepare_worker(None, "gloo", None) == "gloo"
    assert (os.environ[ROCR], os.environ.get(CUDA)) == ("4,5", None)


def test_a_cuda_worker_on_a_shared_gpu_claims_a_host_of_its_own(machine, fake_collectives):
    machine.with_cuda(1)
    assert rocm.prepare_worker([0], "rccl", "slot1") == "nccl"
    assert (os.environ[CUDA], os.environ["NCCL_HOSTID"]) == ("0", "slot1")
    assert "HSA_NO_SCRATCH_RECLAIM" not in os.environ


def test_a_cpu_worker_sees_no_gpu_and_cannot_have_nccl(machine):
    machine.with_rocm(2)
    os.environ["GPU_PLATFORM"] = "cpu"
    assert rocm.prepare_worker(None, "auto", None) == "gloo"
    assert [os.environ[name] for name in (ROCR, HIP, CUDA)] == ["", "", ""]
    with pytest.raises(ConfigError, match="needs a GPU"):
        rocm.prepare_worker(None, "rccl", None)


@pytest.mark.parametrize(
    ("version", "message"), [((2, 22, 3), "RCCL 2.22.3 cannot abort"), ((), "without RCCL")]
)
def test_a_library_that_cannot_abort_is_refused(machine, fake_collectives, version, message):
    machine.with_rocm(1)
    fake_collectives(*version)
    with pytest.raises(ConfigError, match=message):
        rocm.prepare_worker([0], "auto", None)


def test_a_mask_that_comes_too_late_is_refused(machine, monkeypatch):
    machine.with_rocm(2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(ConfigError, match="before this worker got its device mask"):
        rocm.prepare_worker([1], "gloo", None)
