"""Everything that needs a real GPU, AMD's or NVIDIA's. Run it on an idle host, from the checkout:

    python -m pytest -v -s tests/hardware/check_gpu.py

Its name keeps it out of the ordinary test run.
"""

import gc
import os
import subprocess
import sys
import time
from pathlib import Path

import offload_check
import outer_kernel_check
import pytest
import torch
from state_donors import Donor, joiner, same

from torchtitan_monarch import net, rocm
from torchtitan_monarch.ft.state.digest import digest
from torchtitan_monarch.rocm import checks, doctor, health, libraries, table, topology
from torchtitan_monarch.rocm.driver import DriverError, load_driver
from torchtitan_monarch.rocm.rdma import GpuMemoryMapper
from torchtitan_monarch.transport import Block
from torchtitan_monarch.transport.rdma import RdmaBuffer

ROOT = Path(__file__).parents[2]
GPU = torch.device("cuda", 0)
PLATFORM = rocm.detect_platform()
PYTHONPATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="module", autouse=True)
def replicas():
    """Started first, so that their imports overlap the other checks."""
    if PLATFORM == "cpu":
        doctor.main(False, None)
        pytest.exit("This check needs a GPU, and torch can use none here.", returncode=1)
    environ = {**os.environ, "PYTHONPATH": PYTHONPATH, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    command = [sys.executable, ROOT / "tests/support/abort_drill.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, rank], env=environ, **pipes) for rank in "01"]
    yield processes
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def report():
    return doctor.build_report(checks.read_this_host())


@pytest.fixture
def driver():
    return load_driver(PLATFORM)


def test_doctor_finds_nothing_fatal(report):
    print("\n" + doctor.render(report))
    assert report["gpus"] and not any(problem["fatal"] for problem in report["problems"])
    assert report["versions"][report["process_group"]].startswith("{}.{}".format(*torch.cuda.nccl.version()))


def test_the_probe_passes_an_idle_gpu():
    started = time.monotonic()
    assert rocm.probe_devices([0], shared=False) is None
    print(f"\nThe probe took {time.monotonic() - started:.2f} s.")


def test_we_count_the_gpus_that_torch_and_the_driver_count(driver):
    assert rocm.count_devices() == driver.count_devices() == torch.cuda.device_count()


def test_the_driver_is_the_copy_that_torch_loaded(driver):
    torch.ones(1, device=GPU)
    assert len(libraries.loaded_copies(table.SONAMES[PLATFORM].partition(".so")[0])) == 1
    assert driver.version() >= ((7, 0) if PLATFORM == "rocm" else (12, 0))


def test_the_driver_torch_and_the_topology_agree_on_each_pci_address(driver):
    listed = {gpu.pci_address for gpu in topology.usable_gpus(PLATFORM)}
    for index in range(rocm.count_devices()):
        known = torch.cuda.get_device_properties(index)
        expected = f"{known.pci_domain_id:04x}:{known.pci_bus_id:02x}:{known.pci_device_id:02x}.0"
        assert driver.pci_address(index) == expected and expected in listed


def test_a_mask_gives_a_process_exactly_the_chosen_gpus(driver):
    indices = list(range(rocm.count_devices()))[::-2]
    masked = {**os.environ, "PYTHONPATH": PYTHONPATH, **rocm.device_environment(indices)}
    code = (
        f"from torchtitan_monarch.rocm.driver import load_driver; driver = load_driver({PLATFORM!r}); "
        "print(*map(driver.pci_address, range(driver.count_devices())))"
    )
    environ = {name: value for name, value in masked.items() if value is not None}
    seen = subprocess.check_output([sys.executable, "-c", code], env=environ, text=True)
    assert seen.split() == [driver.pci_address(index) for index in indices]


def test_held_memory_fails_the_probe_unless_the_gpu_is_shared(driver):
    size = 2 * health.GIB + torch.cuda.get_device_properties(0).total_memory // 20
    held = torch.empty(size, dtype=torch.uint8, device=GPU)
    assert "still holds" in health.check_device(driver, 0, shared=False, seconds=0).detail
    assert health.check_device(driver, 0, shared=True) is None
    del held
    torch.cuda.empty_cache()


def test_a_failed_driver_call_does_not_become_torchs_error(driver):
    with driver.context(0), pytest.raises(DriverError) as failure:
        driver.cuMemAlloc(table.DevicePointer(), 1 << 46)
    assert failure.value.status == driver.CUDA_ERROR_OUT_OF_MEMORY
    assert torch.ones(3, device=GPU).sum().item() == 3


def test_pinned_and_device_windows_hold_the_same_chunk(driver):
    data = torch.randint(256, (5_000_003,), dtype=torch.uint8, device=GPU)
    copy = torch.zeros_like(data)
    torch.cuda.synchronize()
    pinned, direct = (RdmaBuffer(GPU, GpuMemoryMapper(driver, 0), direct=direct) for direct in (False, True))
    pinned.read([data], None)
    direct.read([data], None)
    assert pinned.checksum(data.numel()) == direct.checksum(data.numel())
    direct.write([copy])
    assert torch.equal(copy, data)
    buffer = pinned._buffer
    assert buffer.is_pinned()
    del pinned
    gc.collect()
    assert not buffer.is_pinned()


def test_gpu_memory_exports_as_a_dma_buf_or_is_refused_cleanly(driver):
    """Some kernels and containers have no dma-buf. RDMA then goes through pinned memory."""
    tensor = torch.zeros(32 << 20, dtype=torch.uint8, device=GPU)
    try:
        descriptor, offset = GpuMemoryMapper(driver, 0).export(tensor[4096:].data_ptr())
    except DriverError as error:
        print(f"\ndma-buf: not available ({error})")
        assert "MemGetHandleForAddressRange" in str(error) and not tensor.any()
    else:
        print("\ndma-buf: exported")
        assert 4096 <= offset <= os.lseek(descriptor, 0, os.SEEK_END) - tensor[4096:].numel()
        os.close(descriptor)


def test_the_outer_step_kernel_matches_the_reference():
    outer_kernel_check.check(GPU)


@pytest.mark.parametrize("num_spilled_spans", [1, None])
@pytest.mark.parametrize("delta_dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_host_offload_changes_no_bit(monkeypatch, dtype, delta_dtype, num_spilled_spans):
    offload_check.use_small_spans(monkeypatch)
    offload_check.check(GPU, dtype, delta_dtype, num_spilled_spans)


def test_the_digest_is_the_same_on_the_gpu_and_on_the_host():
    import digest_kernel_check

    digest_kernel_check.check(GPU, [3, 600, 600, *[1, 2] * 200])
    on_host = [torch.randn(size).bfloat16() for size in (1 << 24, 1, 0, 70_001, 300_001, 5)]
    on_gpu = [tensor.to(GPU) for tensor in on_host]
    expected = digest(on_host, torch.device("cpu"))
    assert digest(on_gpu, GPU) == expected
    assert digest([tensor.pin_memory() for tensor in on_host], GPU) == expected
    assert digest([*on_gpu[:1], *on_host[1:4], *on_gpu[4:]], GPU) == expected
    assert digest([torch.cat([tensor[:1], tensor])[1:] for tensor in on_gpu], GPU) == expected


def test_the_digest_reads_gpu_memory_where_it_lies():
    tensors = [torch.rand(1 << 28, device=GPU), torch.rand(100_001, device=GPU)]
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    digest(tensors, GPU)
    assert torch.cuda.max_memory_allocated() - held < 1 << 20


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_state_moves_from_gpu_to_gpu_by_the_transport_that_doctor_names(report, transport):
    def block():
        groups = [[torch.randn(1 << 28, device=GPU), torch.randn(1 << 28, device=GPU)], [torch.randn(3)]]
        return Block("state", groups, torch.zeros((), dtype=torch.int64, device=GPU))

    source, target = block(), block()
    torch.cuda.synchronize()
    options = {"transport": transport, "device": GPU, "num_streams": 8}
    with Donor(source, **options) as donor:
        client = joiner(donor.address, **options)
        started = time.monotonic()
        client.fetch(target, set())
        rate = client.bytes_received / (time.monotonic() - started) / 1e9
    print(f"\n{client.transport} ({client.reason}): {rate:.1f} GB/s")
    assert same(source, target)
    assert client.transport == (report["transport"] if transport == "auto" else "tcp")


def test_a_collective_with_a_hung_peer_is_aborted_and_the_survivor_regroups(replicas):
    listener = net.listen(net.LOOPBACK)
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        net.LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    for process in replicas:
        print(f"{net.LOOPBACK}:{store.port}", file=process.stdin, flush=True)
    output, _ = replicas[0].communicate(timeout=120)
    assert {"sum 3", "aborted", "regrouped 5"} <= set(output.splitlines()), output
