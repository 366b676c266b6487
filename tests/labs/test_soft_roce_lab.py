"""The RDMA transport on real verbs. The guest is emulated and slow, so one boot serves every test."""

import json
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from lab_packages import run
from roce_guest import EXCHANGE, run_in_guest

pytestmark = [pytest.mark.lab, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
SUITES = ("tests/labs/check_rdma_in_guest.py", "tests/transport/test_transport_contract.py")


def replica(action, file, seed):
    torchrun = ("-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    environ = {**os.environ, "GPU_PLATFORM": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    script = ROOT / "tests/support/replica_state.py"
    output = run(sys.executable, *torchrun, script, action, file, seed, cwd=file.parent, env=environ)
    return json.loads(next(line for line in output.splitlines() if line.startswith('{"before"')))


@pytest.fixture(scope="module")
def exchange(tmp_path_factory):
    return tmp_path_factory.mktemp("exchange")


@pytest.fixture(scope="module")
def donor_digests(exchange):
    return replica("save", exchange / "donor.pt", seed=1)["after"]


@pytest.fixture(scope="module")
def guest_output(exchange, donor_digests):
    command = [
        *("env", "CONTRACT_TRANSPORT=rdma", f"LAB_EXCHANGE={EXCHANGE}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"),
        *(sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"),
        *(f"--junitxml={EXCHANGE}/results.xml", *SUITES),
    ]
    _, output = run_in_guest(command, cwd=ROOT, exchange=exchange, seconds=1200)
    assert (exchange / "results.xml").exists(), output
    return output


@pytest.mark.parametrize("suite", [Path(suite).stem for suite in SUITES])
def test_the_suite_passes_on_soft_roce(exchange, guest_output, suite):
    cases = ElementTree.parse(exchange / "results.xml").iter("testcase")
    outcomes = [[child.tag for child in case] for case in cases if case.get("classname").endswith(suite)]
    assert outcomes and not any(outcomes), guest_output


def test_a_replicas_state_arrives_with_equal_digests(exchange, donor_digests, guest_output):
    joiner = replica("load", exchange / "joiner.pt", seed=2)
    assert all(joiner["before"][name] != digest for name, digest in donor_digests.items())
    assert joiner["after"] == donor_digests
