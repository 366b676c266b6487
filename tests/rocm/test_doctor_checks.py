import json
import os
import subprocess
import sys

import pytest
from fake_sysfs import LINK_LOCAL_GID, ROCE_GIDS, add_amd_gpu, add_nic, add_pci_device, write

from torchtitan_monarch import rocm
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.rocm import doctor, libraries, rdma, topology
from torchtitan_monarch.rocm.masks import CUDA, HIP, ROCR


def report_of(capsys, root=None):
    status = doctor.main(True, root and str(root))
    return status, json.loads(capsys.readouterr().out)


def test_a_captured_tree_is_read_in_place_of_this_host(machine, tmp_path, capsys):
    root = tmp_path / "capture"
    for index, target in enumerate([90010] + [90402] * 10 + [90500]):
        add_amd_gpu(root, None, index, target)
    os.environ.update({"GPU_PLATFORM": "cuda", ROCR: "0"})
    status, report = report_of(capsys, root)
    assert (status, report["platform"], report["nics"], report["problems"]) == (0, "rocm", [], [])
    assert [gpu["arch"] for gpu in report["gpus"]] == ["gfx90a"] + ["gfx942"] * 10 + ["gfx950"]
    assert len(report["visible_gpus"]) == 12


def test_a_folder_that_is_no_sysfs_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="copy of /sys"):
        doctor.main(False, str(tmp_path))


def test_partitions_share_their_cards_pci_address(machine, capsys):
    for node, location in enumerate([0x0A00, 0x0A01, 0x0A03]):
        properties = f"simd_count 80\ngfx_target_version 90402\nlocation_id {location}\ndomain 1"
        write(machine.sysfs / topology.KFD_NODES / f"{node}/properties", properties)
    doctor.main(False, str(machine.sysfs))
    assert "0001:0a:00.0, 3 partitions" in capsys.readouterr().out


def test_each_gpu_gets_the_nic_behind_its_switch_or_else_on_its_numa_node(machine, capsys):
    machine.with_rocm(3)
    sysfs, dev = machine.sysfs, machine.dev
    add_pci_device(sysfs, "pci0000:00/0000:00:01.0/0000:01:00.0/0000:10:00.0")
    add_pci_device(sysfs, "pci0000:00/0000:00:02.0/0000:02:00.0/0000:11:00.0")
    add_pci_device(sysfs, "pci0000:80/0000:80:01.0/0000:12:00.0", numa_node=1)
    for name, path, numa_node, state in [
        ("bnxt_re0", "pci0000:00/0000:00:02.0/0000:02:00.0/0000:20:00.0", 0, "4: ACTIVE"),
        ("bnxt_re1", "pci0000:00/0000:00:01.0/0000:01:00.0/0000:21:00.0", 0, "4: ACTIVE"),
        ("ionic_0", "pci0000:80/0000:80:01.0/0000:22:00.0", 1, "1: DOWN"),
        ("mlx5_0", "pci0000:c0/0000:c0:01.0/0000:23:00.0", 1, "4: ACTIVE"),
    ]:
        add_nic(sysfs, dev, name, device=add_pci_device(sysfs, path, numa_node), state=state)
    _, report = report_of(capsys)
    assert [gpu["nic"] for gpu in report["gpus"]] == ["bnxt_re1", "bnxt_re0", "mlx5_0"]
    assert (report["transport"], report["problems"]) == ("rdma", [])
    assert report["versions"] == {"torch": "2.13.0+rocm", "hip": "7.2", "rccl": "2.27.7"}


@pytest.mark.parametrize(
    ("gids", "expected"),
    [
        (ROCE_GIDS, 3),
        (ROCE_GIDS[:2], 1),
        ([*ROCE_GIDS[:2], ("2001:db8::1", "RoCE v2")], 2),
        ([(LINK_LOCAL_GID, "IB/RoCE v1"), ("fe80::", "")], 0),
    ],
)
def test_the_gid_is_the_most_routable_one(machine, gids, expected):
    add_nic(machine.sysfs, machine.dev, "mlx5_0", gids=gids)
    assert rocm.find_rdma_path(None).gid_index == expected


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("", "mlx5_10"),
        ("mlx5_1", "mlx5_10"),
        ("=mlx5_1", "mlx5_1"),
        ("^mlx5", "rdma0"),
        ("mlx5:2,rdma0:1", "rdma0"),
    ],
)
def test_the_fastest_nic_that_nccls_settings_admit_is_used(machine, selection, expected):
    for name, rate in [("mlx5_1", 200), ("mlx5_10", 400), ("rdma0", 100)]:
        add_nic(machine.sysfs, machine.dev, name, rate=rate)
    os.environ.update(NCCL_IB_HCA=selection, NCCL_IB_GID_INDEX="1", NCCL_IB_TC="0x68", NCCL_IB_PKEY="2")
    path = rocm.find_rdma_path(None)
    assert (path.nic, path.gid_index, path.traffic_class, path.service_level) == (expected, 1, 104, 0)
    assert path.pkey_index == 2


def test_a_fabric_setting_that_is_no_number_is_refused(machine):
    add_nic(machine.sysfs, machine.dev, "mlx5_0")
    os.environ["NCCL_IB_TC"] = "high"
    with pytest.raises(ConfigError, match='NCCL_IB_TC is "high"'):
        rocm.find_rdma_path(None)


@pytest.mark.parametrize("fix", ["ib_uverbs", "bring up its link", "NCCL_IB_HCA", "ulimit -l"])
def test_an_unusable_nic_warns_under_auto_and_stops_rdma(machine, monkeypatch, fix):
    dev = None if fix == "ib_uverbs" else machine.dev
    add_nic(machine.sysfs, dev, "mlx5_0", state="1: DOWN" if "link" in fix else "4: ACTIVE")
    os.environ["NCCL_IB_HCA"] = "bnxt" if fix == "NCCL_IB_HCA" else ""
    monkeypatch.setattr(rdma.resource, "getrlimit", lambda _: (65536, 65536))
    [warning] = rocm.preflight("auto", "auto")
    assert fix in warning and fix in rocm.find_rdma_path(None)
    assert rocm.preflight("auto", "tcp") == []
    with pytest.raises(ConfigError, match=fix):
        rocm.preflight("auto", "rdma")


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        (None, "pyverbs is not installed"),
        ([], "pyverbs does not import"),
        (["device", "pd", "cq", "qp", "mr", "wr", "addr"], "None"),
    ],
)
def test_pyverbs_comes_from_the_distribution_and_leaves_logging_alone(tmp_path, modules, expected):
    for name in [] if modules is None else ["__init__", *modules]:
        write(
            tmp_path / f"pyverbs/{name}.py",
            "" if name == "__init__" else "import logging; logging.basicConfig()",
        )
    code = (
        "import logging; from torchtitan_monarch.rocm import rdma; "
        f"rdma.DISTRIBUTION_FOLDERS = [{str(tmp_path)!r}]; "
        "print(rdma.pyverbs_obstacle(), logging.root.handlers)"
    )
    root = os.path.dirname(os.path.dirname(rocm.__path__[0]))
    output = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=root, text=True)
    assert output.startswith(expected) and output.endswith(" []\n")


def test_gpus_that_cannot_be_opened_stop_a_launch_unless_the_cpu_was_asked_for(machine, capsys):
    machine.with_rocm(8, accessible=False)
    assert doctor.main(False, None) == 1
    assert "Error: This host has AMD GPUs, but /dev/kfd" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="render and video"):
        rocm.preflight("auto", "auto")
    os.environ["GPU_PLATFORM"] = "cpu"
    assert rocm.preflight("auto", "auto") == []


def test_the_wrong_build_of_torch_is_named(machine):
    add_amd_gpu(machine.sysfs, machine.dev, 0)
    machine.with_cuda(0)
    [warning] = rocm.preflight("auto", "auto")
    assert "install a ROCm build of torch" in warning


@pytest.mark.parametrize(
    ("environ", "fatal", "text"),
    [
        ({ROCR: "1", HIP: "2"}, True, "name 1 GPUs but leave 0"),
        ({ROCR: "0,9"}, False, "name 2 GPUs but leave 1"),
        ({HIP: ""}, False, "hide every GPU"),
        ({HIP: "0", CUDA: "1"}, False, "CUDA_VISIBLE_DEVICES is ignored"),
        ({"GPU_DEVICE_ORDINAL": "0"}, False, "set ROCR_VISIBLE_DEVICES instead"),
        ({"GPU_MAX_HW_QUEUES": "2"}, False, "GPU_MAX_HW_QUEUES=2, as some of AMD's images"),
        ({"GPU_PLATFORM": "cuda"}, True, "install a cuda build"),
    ],
)
def test_problems_in_the_environment(machine, capsys, environ, fatal, text):
    machine.with_rocm(4)
    os.environ.update(environ)
    status, report = report_of(capsys)
    [problem] = report["problems"]
    assert (status, problem["fatal"]) == (int(fatal), fatal) and text in problem["message"]


def test_a_torch_that_is_newer_than_any_tested_only_warns(machine):
    machine.with_rocm(1)
    machine.torch = libraries.TorchBuild("2.17.0.dev1+rocm10.2", "rocm", "7.2.1", machine.torch.site_packages)
    os.environ["GPU_MAX_HW_QUEUES"] = "4"
    [warning] = rocm.preflight("auto", "auto")
    assert warning.startswith("torch 2.17.0.dev1+rocm10.2 is newer than 2.16")


def test_slurms_masks_are_no_problem(machine):
    machine.with_rocm(4)
    os.environ.update({ROCR: "2,3", CUDA: "2,3"})
    assert rocm.preflight("rccl", "auto") == []


@pytest.mark.parametrize(
    ("hip", "versions", "fatal", "text"),
    [
        ("6.4.1", {}, True, "ROCm 7.0 or later"),
        ("7.2.1", {"driver": [7, 0]}, False, "built for version 7.2.1, but the GPU runtime is 7.0"),
        ("7.2.1", {"driver": "The GPU driver library is unusable"}, True, "unusable"),
        ("7.2.1", {"collectives": [2, 22, 3]}, True, "RCCL 2.22.3 cannot abort"),
    ],
)
def test_version_clashes(machine, capsys, hip, versions, fatal, text):
    machine.with_rocm(1, hip=hip)
    machine.versions |= versions
    [problem] = report_of(capsys)[1]["problems"]
    assert problem["fatal"] == fatal and text in problem["message"]


@pytest.mark.parametrize(
    ("mode", "balancing", "fixes"), [("identity", 0, []), ("DMA-FQ", 1, ["iommu=pt", "sysctl"])]
)
def test_kernel_settings(machine, mode, balancing, fixes):
    machine.with_rocm(1)
    write(add_pci_device(machine.sysfs, "pci0000:00/0000:10:00.0") / "iommu_group/type", mode)
    write(topology.PROC / "sys/kernel/numa_balancing", balancing)
    warnings = rocm.preflight("auto", "auto")
    assert all(fix in warning for fix, warning in zip(fixes, warnings, strict=True))
