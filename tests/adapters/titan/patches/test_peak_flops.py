"""The devices here are fakes: a name and a number of compute units."""

import logging
from types import SimpleNamespace

import pytest
import torch

from torchtitan_monarch.adapters.titan import host
from torchtitan_monarch.adapters.versions import is_0_4
from torchtitan_monarch.config_registry import load


@pytest.mark.parametrize(
    ("name", "num_units", "teraflops"),
    [
        ("AMD Instinct MI350X", 256, 2300),
        ("AMD Instinct MI355X", 256, 2500),
        ("AMD Instinct MI300A", 228, 980.6),
        ("AMD Instinct MI300X VF", 304, 1300),
        ("AMD Instinct MI300X", 38, 162.5),  # One of eight partitions.
        ("AMD Instinct MI250X/MI250", 110, 191.5),
        ("AMD Instinct MI250X/MI250", 104, 181),
        ("AMD Instinct MI308X", 80, None),
        ("AMD Radeon Graphics", 304, None),
        ("NVIDIA A100-SXM4-80GB", 108, 312),
        ("NVIDIA H200", 132, 989),
        ("NVIDIA GeForce RTX 4090", 128, None),
        ("CPU", 0, None),
    ],
)
@pytest.mark.main
def test_mfu_is_of_the_devices_own_peak_or_absent(monkeypatch, caplog, name, num_units, teraflops):
    config = host.adapt(load("quickstart"))
    from torchtitan.tools import utils

    from torchtitan_monarch.adapters.titan.upstream import metrics

    properties = SimpleNamespace(name=name, total_memory=2**36, multi_processor_count=num_units)
    monkeypatch.setattr(utils.device_module, "get_device_name", lambda device: name)
    monkeypatch.setattr(utils.device_module, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("PATH", "")  # TorchTitan prefers what lspci says of this host.
    config.metrics.enable_tensorboard = False
    dims = SimpleNamespace(non_data_parallel_size=1, pp_enabled=False)
    logged = {}
    with caplog.at_level(logging.INFO):
        if is_0_4():
            monitor = metrics.build_device_memory_monitor()
            processor = config.metrics.build(parallelism_context=dims, device_memory_monitor=monitor)
        else:
            processor = config.metrics.build(parallel_dims=dims)
        processor.logger = SimpleNamespace(log=lambda values, step: logged.update(values))
        processor.num_flops_per_token, processor.ntokens_since_last_log = 10**9, 1000
        if is_0_4():
            processor.step_last_log = 0
        processor.data_loading_times.append(0.1)
        processor.log(1, 1.0, 1.0, 1.0)
    assert "fallback to A100" not in caplog.text
    if teraflops is None:
        assert "mfu(%)" not in logged and "mfu: N/A" in caplog.text
    else:
        assert logged["mfu(%)"] == pytest.approx(100 * logged["tflops"] / teraflops, rel=1e-3)
