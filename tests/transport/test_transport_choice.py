"""Choosing a transport on a host with no RDMA NIC, and the parts of RDMA that need none."""

import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from state_donors import CPU, Donor, joiner, make_block, same

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.rocm import topology
from torchtitan_monarch.transport import rdma, verbs
from torchtitan_monarch.transport.rdma import RdmaBuffer


@pytest.fixture
def no_nic(monkeypatch, tmp_path):
    monkeypatch.setattr(topology, "SYSFS", tmp_path)
    rdma.open_endpoint.cache_clear()
    yield
    rdma.open_endpoint.cache_clear()


def test_auto_uses_tcp_and_says_why(no_nic, caplog):
    source, target = make_block(0), make_block(1)
    with caplog.at_level(logging.INFO), Donor(source, transport="auto") as donor:
        client = joiner(donor.address, transport="auto")
        client.fetch(target, set())
    assert same(source, target)
    assert (client.transport, client.reason) == ("tcp", "this host has no RDMA NIC")
    assert "State is offered over TCP: this host has no RDMA NIC." in caplog.messages


def test_rdma_is_refused_at_both_ends_with_the_cause_and_the_fix(no_nic):
    with pytest.raises(ConfigError, match=r'no RDMA NIC.*"auto"'):
        Donor(make_block(0), transport="rdma")
    with pytest.raises(ConfigError, match=r'no RDMA NIC.*"auto"'):
        joiner("127.0.0.1:1", transport="rdma")


@settings(derandomize=True, deadline=None)
@given(size=st.integers(0, 5000), limit=st.integers(1, 6000))
def test_reads_cover_a_chunk_exactly_and_none_exceeds_the_limit(size, limit):
    reads = verbs.split(size, limit)
    assert all(0 < length <= limit for _, length in reads)
    assert [byte for offset, length in reads for byte in range(offset, offset + length)] == list(range(size))


@pytest.fixture(scope="module")
def buffers():
    """One that sums with NumPy, and one that sums with torch, as a buffer on a GPU does."""
    return RdmaBuffer(CPU, None, direct=False), RdmaBuffer(CPU, None, direct=True)


def checksum(buffer, data):
    buffer.read([data], None)
    return buffer.checksum(data.numel())


def noise(size):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))


@settings(derandomize=True, deadline=None)
@given(size=st.integers(1, 20_000), place=st.integers(0, 20_000), bit=st.integers(0, 7))
def test_both_checksums_agree_whatever_was_there_before_and_notice_one_bit(buffers, size, place, bit):
    host, direct = buffers
    host.read([noise(30_000)], None)
    data = noise(size)
    expected = checksum(direct, data)
    assert checksum(host, data) == expected
    data[place % size] ^= 1 << bit
    assert checksum(host, data) != expected


@pytest.mark.parametrize("shift", [8, 4096])
def test_the_checksum_notices_bytes_that_landed_in_the_wrong_place(buffers, shift):
    data = noise(4 * 4096)
    assert checksum(buffers[0], data.roll(shift)) != checksum(buffers[0], data)
