"""The driver table and the checks against AMD's real HIP 7 and RCCL, on a host with no AMD GPU."""

import json
import os
import shutil
import textwrap
from pathlib import Path

import pytest
from fake_sysfs import add_amd_gpu
from lab_packages import run
from vendor_libraries import rocm_python, rocm_root

pytestmark = [pytest.mark.lab, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]


@pytest.fixture
def under_rocm(tmp_path):
    """Runs code that sets `result`, where HIP loads and a fake torch package says it is a ROCm build."""
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.13.0+rocm7.0'\nhip = '7.0.1'\n")
    python = rocm_python(tmp_path)
    environ = {"PATH": os.environ["PATH"], "PYTHONPATH": f"{ROOT}:{tmp_path}", "ROCM_PATH": str(tmp_path)}

    def execute(code):
        program = f"{textwrap.dedent(code)}\nimport json; print(json.dumps(result))"
        return json.loads(run(python, "-c", program, env=environ, cwd=tmp_path).splitlines()[-1])

    return execute


@pytest.fixture
def with_a_fake_gpu(under_rocm, tmp_path):
    """The same, with sysfs and /dev listing a GPU that the runtime will not find."""
    add_amd_gpu(tmp_path / "sys", tmp_path / "dev", 0)
    setup = """
        from pathlib import Path
        from torchtitan_monarch.rocm import topology
        topology.SYSFS, topology.DEV = Path("sys"), Path("dev")
    """
    return lambda code: under_rocm(textwrap.dedent(setup) + textwrap.dedent(code))


def test_every_routed_symbol_resolves_and_the_version_answers(under_rocm):
    version, unresolved = under_rocm("""
        import ctypes
        from torchtitan_monarch.rocm import table
        from torchtitan_monarch.rocm.driver import load_driver
        driver = load_driver("rocm")
        names = [row.rocm for row in table.FUNCTIONS.values()] + [table.CLEAR_ERROR["rocm"]]
        result = driver.version(), [name for name in names if not hasattr(ctypes.CDLL(driver.path), name)]
    """)
    assert 7 <= version[0] < 20 and unresolved == []


def test_no_device_gives_our_error(under_rocm):
    status, message = under_rocm("""
        from torchtitan_monarch.rocm.driver import DriverError, load_driver
        try:
            load_driver("rocm").count_devices()
        except DriverError as error:
            result = error.status, str(error)
    """)
    assert status == 100
    assert "hipInit failed with hipErrorNoDevice" in message and "torchtitan-monarch doctor" in message


@pytest.mark.parametrize("loaded_first", [True, False])
def test_the_copy_that_torch_loads_is_the_only_one(under_rocm, tmp_path, loaded_first):
    """Either it is mapped already, from anywhere, or it lies in torch's folder, to be loaded later."""
    copy = tmp_path / ("elsewhere" if loaded_first else "torch/lib") / "libamdhip64.so"
    copy.parent.mkdir()
    shutil.copy(rocm_root() / "usr/lib/x86_64-linux-gnu/libamdhip64.so.7", copy)
    steps = [f"ctypes.CDLL({str(copy)!r})", "load_driver('rocm')"]
    copies = under_rocm(f"""
        import ctypes
        from torchtitan_monarch.rocm.libraries import loaded_copies
        from torchtitan_monarch.rocm.driver import load_driver
        {"; ".join(steps if loaded_first else reversed(steps))}
        result = loaded_copies("libamdhip64")
    """)
    assert copies == [str(copy)]


def test_doctor_reads_both_versions_and_finds_rccl_able_to_abort(with_a_fake_gpu):
    report, loaded_here = with_a_fake_gpu("""
        from torchtitan_monarch.rocm import checks, doctor, libraries
        result = doctor.build_report(checks.read_this_host()), libraries.loaded_copies("libamdhip64")
    """)
    assert (report["platform"], report["process_group"]) == ("rocm", "rccl")
    assert int(report["versions"]["hip"].split(".")[0]) >= 7
    assert (2, 25) <= tuple(map(int, report["versions"]["rccl"].split("."))) < (10,)
    assert not any(problem["fatal"] for problem in report["problems"])
    assert loaded_here == []


def test_the_probe_reports_a_gpu_that_the_runtime_cannot_find(with_a_fake_gpu):
    verdict = with_a_fake_gpu("""
        from torchtitan_monarch import rocm
        result = rocm.probe_devices([0], shared=False).detail
    """)
    assert verdict.startswith("GPU 0: hipInit failed with hipErrorNoDevice")
