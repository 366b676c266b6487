import os
from pathlib import Path
from unittest import mock

import pytest
from fake_sysfs import add_amd_gpu

from torchtitan_monarch.rocm import checks, libraries, rdma, topology


class FakeMachine:
    """A host with GPUs and a build of torch that the test machine does not have."""

    def __init__(self, root: Path) -> None:
        self.sysfs, self.dev = root / "sys", root / "dev"
        self.sysfs.mkdir()
        self.torch = libraries.TorchBuild("2.13.0+cpu", "cpu", None, root)
        self.nvidia_gpus: tuple[topology.Gpu, ...] = ()
        self.versions: dict[str, list[int] | str] = {}

    def with_rocm(self, num_gpus: int, *, accessible: bool = True, hip: str = "7.2.1") -> None:
        self.torch = libraries.TorchBuild("2.13.0+rocm", "rocm", hip, self.torch.site_packages)
        self.versions = {"driver": [7, 2], "collectives": [2, 27, 7]}
        for index in range(num_gpus):
            add_amd_gpu(self.sysfs, self.dev if accessible else None, index)

    def with_cuda(self, num_gpus: int) -> None:
        self.torch = libraries.TorchBuild("2.13.0+cu130", "cuda", "13.0", self.torch.site_packages)
        self.versions = {"driver": [13, 0], "collectives": [2, 28, 9]}
        self.nvidia_gpus = tuple(
            topology.Gpu("sm_90", f"GPU-{index}-cafe", f"0000:{index:02x}:00.0") for index in range(num_gpus)
        )


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It starts with no GPU, a CPU build of torch and an environment that holds only PATH."""
    fake = FakeMachine(tmp_path)
    monkeypatch.setattr(topology, "SYSFS", fake.sysfs)
    monkeypatch.setattr(topology, "DEV", fake.dev)
    monkeypatch.setattr(topology, "PROC", tmp_path / "proc")
    monkeypatch.setattr(topology, "nvidia_gpus", lambda: fake.nvidia_gpus)
    monkeypatch.setattr(libraries, "torch_build", lambda: fake.torch)
    monkeypatch.setattr(checks, "library_versions", lambda platform: fake.versions)
    monkeypatch.setattr(rdma, "pyverbs_obstacle", lambda: None)
    monkeypatch.setattr(rdma.resource, "getrlimit", lambda _: (rdma.resource.RLIM_INFINITY,) * 2)
    with mock.patch.dict(os.environ, {"PATH": os.environ["PATH"]}, clear=True):
        yield fake
