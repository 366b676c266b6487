"""What every transport promises. It runs on TCP here, and on RDMA in the Soft-RoCE lab."""

import contextlib
import functools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import state_donors
import torch
from state_donors import Donor, make_block, same

from torchtitan_monarch.transport import Block, TransferError, blocks, rdma
from torchtitan_monarch.transport.blocks import StagingBuffer, staging_pool
from torchtitan_monarch.transport.rdma import RdmaBuffer

TRANSPORT = os.environ.get("CONTRACT_TRANSPORT", "tcp")
client = functools.partial(state_donors.joiner, transport=TRANSPORT)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK_BYTES", 4096)
    yield
    # Both keep buffers of that size.
    rdma.open_endpoint.cache_clear()
    staging_pool.cache_clear()


@pytest.fixture
def donors():
    with contextlib.ExitStack() as stack:
        yield lambda block: stack.enter_context(Donor(block, transport=TRANSPORT))


def test_state_arrives_in_the_joiners_own_tensors(donors):
    source, target = make_block(0), make_block(1)
    joiner = client(donors(source).address)
    assert joiner.manifest() == {"step": 7}
    joiner.fetch(target, set())
    assert same(source, target)
    assert joiner.transport == TRANSPORT
    assert joiner.bytes_received == sum(t.nbytes for group in source.groups for t in group)


def test_a_wrong_token_is_refused_and_gets_nothing(donors):
    donor, target = donors(make_block(0)), make_block(1)
    with pytest.raises(TransferError, match="token"):
        client(donor.address, token="guess").fetch(target, set())
    assert donor.chunks_read == 0
    assert same(target, make_block(1))


def test_other_shapes_are_refused(donors):
    with pytest.raises(TransferError, match="other shapes"):
        client(donors(make_block(0)).address).fetch(Block("state", [[torch.zeros(3)]]), set())


def test_a_corrupt_chunk_is_refused_before_it_is_written(donors, monkeypatch):
    kind = RdmaBuffer if TRANSPORT == "rdma" else StagingBuffer
    checksum = kind.checksum

    def flip_a_bit_after_the_donors_checksum(self, size):
        result = checksum(self, size)
        if threading.current_thread().name == "state server connection":
            self.memory[2000] ^= 1
        return result

    monkeypatch.setattr(kind, "checksum", flip_a_bit_after_the_donors_checksum)
    donor, target = donors(Block("state", [[torch.ones(1000)]])), torch.zeros(1000)
    with pytest.raises(TransferError, match="checksum"):
        client(donor.address).fetch(Block("state", [[target]]), set())
    assert not target.any()


def test_a_fetch_resumes_from_another_donor(donors):
    source, target, done = make_block(0), make_block(1), set()
    first, second = donors(source), donors(source)
    with pytest.raises(TransferError):
        client(first.address).fetch(target, done, after_chunk=first.server.close)
    kept = len(done)
    assert 0 < kept < source.num_chunks
    client(second.address).fetch(target, done)
    assert same(source, target)
    assert second.chunks_read == source.num_chunks - kept


def test_a_fetch_yields_to_a_commit_that_is_due_and_goes_on_later(donors):
    source, target, done = make_block(0), make_block(1), set()
    donor = donors(source)
    donor.is_due = lambda: True
    joiner = client(donor.address)
    while (before := len(done)) < source.num_chunks:
        joiner.fetch(target, done, yields=True)
        assert 1 <= len(done) - before <= 3  # One for each stream.
    assert same(source, target)
    assert donor.chunks_read == source.num_chunks

    whole = make_block(2)
    joiner.fetch(whole, set())
    assert same(source, whole)


def test_a_fetch_from_a_frozen_donor_can_be_cancelled(donors):
    donor, thaw = donors(make_block(0)), threading.Event()
    donor.on_chunk = thaw.wait
    with pytest.raises(TransferError, match="gone"):
        client(donor.address).fetch(make_block(1), set(), cancelled=lambda: donor.chunks_read > 0)
    thaw.set()


def test_a_chunk_is_never_read_in_the_middle_of_a_change(donors):
    count, first, second = torch.tensor(1), torch.ones(100), torch.zeros(100)
    donor = donors(Block("state", [[first, second]], count))

    def finish_the_change():
        second.fill_(1)
        count.add_(1)

    donor.on_chunk = threading.Timer(0.05, finish_the_change).start
    target = [torch.zeros(100), torch.zeros(100)]
    client(donor.address).fetch(Block("state", [target]), set())
    assert target[0].all() and target[1].all()


def test_an_offer_that_ends_stops_the_fetch_with_its_reason(donors):
    donor = donors(make_block(0))

    def withdraw():
        if donor.chunks_read > 4:
            raise TransferError("no longer on offer")

    donor.on_chunk = withdraw
    with pytest.raises(TransferError, match="no longer on offer"):
        client(donor.address, num_streams=1).fetch(make_block(1), set())


def test_joiners_share_a_donor_that_has_fewer_buffers_than_they_have_streams(donors):
    source, targets = make_block(0), [make_block(seed) for seed in (1, 2, 3)]
    address = donors(source).address
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda target: client(address).fetch(target, set()), targets))
    assert all(same(source, target) for target in targets)


def hold_until(donor, is_ready):
    """After its first chunk the donor waits, so that it cannot do its helpers' share."""

    def wait():
        deadline = time.monotonic() + 20
        while donor.chunks_read > 1 and not is_ready() and time.monotonic() < deadline:
            time.sleep(0.001)

    donor.on_chunk = wait


def test_helpers_share_a_fetch_and_no_group_is_split_between_donors(donors):
    def moments(value):
        return Block("state", [[torch.full((20_000,), value), torch.full((20_000,), -value)]])

    donor, first, second = (donors(moments(value)) for value in (1.0, 2.0, 3.0))
    for each in (donor, first, second):
        hold_until(each, lambda: first.chunks_read and second.chunks_read)
    target = moments(0.0)
    joiner = client(donor.address, helpers=[first.address, second.address])
    joiner.fetch(target, set())
    [[mean, square]] = target.groups
    assert set(mean.tolist()) == {1, 2, 3} and torch.equal(mean, -square)
    assert donor.chunks_read + first.chunks_read + second.chunks_read == target.num_chunks
    assert joiner.bytes_received == mean.nbytes + square.nbytes


@pytest.mark.parametrize("trouble", ["dies", "freezes", "withdraws", "commits"])
def test_the_donor_makes_up_for_a_helper_that_fails_in_mid_fetch(donors, trouble):
    source, target, helpers_copy, thaw = make_block(0), make_block(1), make_block(0), threading.Event()
    donor, helper = donors(source), donors(helpers_copy)

    def withdraw():
        raise TransferError("no longer on offer")

    def commit():
        helper.version = lambda: "second"
        for group in helpers_copy.groups:
            group[0].add_(1)

    strike = {"dies": helper.server.close, "freezes": thaw.wait, "withdraws": withdraw, "commits": commit}
    helper.on_chunk = lambda: helper.chunks_read == 2 and strike[trouble]()
    hold_until(donor, lambda: helper.chunks_read == 2)
    client(donor.address, helpers=[helper.address], num_streams=2).fetch(target, set())
    thaw.set()
    assert helper.chunks_read == 2 and same(source, target)


def test_the_death_of_the_donor_fails_a_fetch_that_has_helpers(donors):
    donor, helper = donors(make_block(0)), donors(make_block(0))
    donor.on_chunk = donor.server.close
    with pytest.raises(TransferError, match=donor.address):
        client(donor.address, helpers=[helper.address]).fetch(make_block(1), set())
    assert helper.chunks_read == 0


def test_a_caller_that_has_a_digest_gets_the_same_bytes_with_no_checksums_over_tcp(donors, monkeypatch):
    monkeypatch.delattr(StagingBuffer, "checksum")
    source, target = make_block(0), make_block(1)
    client(donors(source).address).fetch(target, set(), checks=False)
    assert same(source, target)


def test_a_layout_stays_what_checkpoints_have_stored():
    assert make_block(0).layout() == "7b212e7bcca6cbb8"
