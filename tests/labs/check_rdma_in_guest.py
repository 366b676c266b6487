"""What only the RDMA transport does. test_soft_roce_lab.py runs this in its guest."""

import contextlib
import functools
import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from copy_stores import FakeRoster, StoreHost, contents_of, wait_until
from state_donors import CPU, Donor, joiner, make_block, same

from torchtitan_monarch import transport
from torchtitan_monarch.ft.memory import client as store_client
from torchtitan_monarch.ft.memory import partners
from torchtitan_monarch.rocm import doctor
from torchtitan_monarch.transport import Block, TransferError, blocks, rdma, verbs, wire
from torchtitan_monarch.transport.wire import RdmaError

EXCHANGE = Path(os.environ["LAB_EXCHANGE"])


@pytest.fixture(autouse=True)
def fresh_endpoint():
    yield
    rdma.open_endpoint.cache_clear()
    blocks.staging_pool.cache_clear()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK_BYTES", 8192)


@contextlib.contextmanager
def donor_process(*offered):
    """Forked, because importing torch again takes half a minute here."""
    ours, theirs = multiprocessing.Pipe()

    def serve():
        transport.open_endpoint = functools.cache(rdma.open_endpoint.__wrapped__)  # Not the parent's port.
        theirs.send(Donor(*offered, transport="rdma").address)
        signal.pause()

    process = multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    theirs.close()
    try:
        yield process, ours.recv()
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def connected(rdma_sender, **overrides):
    reader = rdma.RdmaReader(rdma.open_endpoint(CPU))
    with contextlib.closing(reader), rdma_sender.admit(reader.pair.address) as address:
        reader.pair.connect(address | overrides, readable=False)
        yield reader


def read(reader, header, size):
    reader.pair.read(header["region"], reader.region, size, lambda: None)
    return bytes(reader.buffer.memory[:size])


def test_doctor_finds_the_nic_and_its_ipv4_gid(capsys):
    assert doctor.main(True, None) == 0
    report = json.loads(capsys.readouterr().out)
    [nic] = report["nics"]
    assert (nic["name"], nic["usable"], report["transport"]) == ("rxe0", True, "rdma")
    gid = Path(f"/sys/class/infiniband/rxe0/ports/1/gids/{nic['gid_index']}").read_text()
    assert gid.strip().endswith("ffff:c000:0201")


def test_our_constants_are_those_of_pyverbs(small_chunks):
    rdma.open_endpoint(CPU)
    from pyverbs import enums

    ours = {name: value for name, value in vars(verbs).items() if name.startswith("IBV_")}
    assert ours and ours == {name: getattr(enums, name) for name in ours}


def test_a_replicas_state_reaches_another_process():
    """The test outside the guest trained this state, and compares the digests of what arrives."""
    state = torch.load(EXCHANGE / "donor.pt")
    copy = {
        name: [[torch.zeros_like(tensor) for tensor in group] for group in groups]
        for name, groups in state.items()
    }
    with donor_process(*(Block(name, groups) for name, groups in state.items())) as (_, address):
        client = joiner(address, transport="auto")
        for name, groups in copy.items():
            client.fetch(Block(name, groups), set())
    assert (client.transport, client.reason) == ("rdma", "rxe0, from host memory")
    torch.save(copy, EXCHANGE / "joiner.pt")


@pytest.mark.parametrize("host_is_lost", [False, True])
def test_a_donor_killed_during_a_read_gives_an_error_and_another_finishes(
    small_chunks, monkeypatch, host_is_lost
):
    source, target, done = make_block(0), make_block(1), set()
    with donor_process(source) as (process, address), monkeypatch.context() as patch:
        client, post = joiner(address, transport="rdma", num_streams=1), verbs.QueuePair._post

        def kill_at_the_third_chunk(*arguments):
            if len(done) == 2:
                process.kill()
                process.join()
            post(*arguments)

        patch.setattr(verbs.QueuePair, "_post", kill_at_the_third_chunk)
        if host_is_lost:  # Nothing closes a lost host's sockets, so only the NIC's retries can tell.
            patch.setattr(wire.TransferConnection, "require_open", lambda self: None)
        with pytest.raises(TransferError, match="(?i)retry" if host_is_lost else "closed"):
            client.fetch(target, done)
    assert done == {0, 1}
    with Donor(source, transport="rdma") as second:
        joiner(second.address, transport="rdma").fetch(target, done)
    assert same(source, target)


def test_a_donor_without_rdma_gets_tcp_under_auto_and_an_error_under_rdma(small_chunks):
    source, target = make_block(0), make_block(1)
    with Donor(source, transport="tcp") as donor:
        with pytest.raises(TransferError, match="the donor has no RDMA"):
            joiner(donor.address, transport="rdma").fetch(target, set())
        client = joiner(donor.address, transport="auto")
        client.fetch(target, set())
    assert same(source, target)
    assert client.transport == "tcp" and "the donor has no RDMA" in client.reason


def test_a_joiner_without_rdma_is_served_over_tcp(small_chunks):
    source, target = make_block(0), make_block(1)
    with Donor(source, transport="auto") as donor:
        joiner(donor.address, transport="tcp").fetch(target, set())
    assert same(source, target)


def test_auto_falls_back_when_the_fabric_does_not_reach_the_donor(small_chunks, monkeypatch):
    source, target = make_block(0), make_block(1)
    with Donor(source, transport="auto") as donor:
        client, connect = joiner(donor.address, transport="auto"), verbs.QueuePair.connect

        def misroute(self, peer, *, readable):
            connect(self, peer | {"gid": peer["gid"][:-2] + "63"}, readable=readable)

        monkeypatch.setattr(verbs.QueuePair, "connect", misroute)
        client.fetch(target, set())
    assert same(source, target)
    assert client.transport == "tcp" and "RDMA read failed" in client.reason


def test_reads_respect_the_peers_message_limit_and_overlap(small_chunks, monkeypatch):
    """Soft-RoCE accepts any size, so this looks at what is posted."""
    rdma_sender, data = (
        rdma.RdmaSender(rdma.open_endpoint(CPU), 1),
        torch.randint(256, (8000,), dtype=torch.uint8),
    )
    with connected(rdma_sender, max_message_bytes=300) as reader, rdma_sender.offer([data], None) as header:
        lengths, posted_by_poll = [], []
        post, completions = reader.pair._post, reader.pair._completions

        class Watched:
            def poll(self, count):
                posted_by_poll.append(len(lengths))
                return completions.poll(count)

        monkeypatch.setattr(reader.pair, "_post", lambda *what: (lengths.append(what[-1]), post(*what)))
        monkeypatch.setattr(reader.pair, "_completions", Watched())
        assert read(reader, header, 8000) == data.numpy().tobytes()
    assert lengths == [300] * 26 + [200]
    assert posted_by_poll[0] == verbs.READS_IN_FLIGHT


def test_a_buffer_cannot_be_read_once_its_joiners_have_left(small_chunks):
    rdma_sender = rdma.RdmaSender(rdma.open_endpoint(CPU), 1)
    with (
        connected(rdma_sender) as reader,
        rdma_sender.offer([torch.ones(64, dtype=torch.uint8)], None) as header,
    ):
        assert read(reader, header, 64) == b"\1" * 64
    with connected(rdma_sender) as reader, pytest.raises(RdmaError, match=r"(?i)remote access"):
        read(reader, header, 64)


def test_a_buffer_cannot_be_written(small_chunks, monkeypatch):
    rdma_sender = rdma.RdmaSender(rdma.open_endpoint(CPU), 1)
    from pyverbs.enums import IBV_WR_RDMA_WRITE

    with (
        connected(rdma_sender) as reader,
        rdma_sender.offer([torch.ones(64, dtype=torch.uint8)], None) as header,
    ):
        with connected(rdma_sender) as writer, monkeypatch.context() as patch:
            patch.setattr(verbs, "IBV_WR_RDMA_READ", IBV_WR_RDMA_WRITE)
            with pytest.raises(RdmaError, match=r"(?i)remote"):
                read(writer, header, 64)
        assert read(reader, header, 64) == b"\1" * 64


def test_a_memory_copy_reaches_a_partner_and_a_new_hosts_rank(small_chunks, monkeypatch):
    monkeypatch.setattr(store_client, "ANSWER_SECONDS", 60.0)
    monkeypatch.setattr(partners, "STALL_SECONDS", 60.0)
    size = 100_001
    sizes_read = []
    read_chunk = rdma.RdmaReader.read
    monkeypatch.setattr(
        rdma.RdmaReader, "read", lambda *what: (sizes_read.append(what[-1]), read_chunk(*what))
    )
    with contextlib.ExitStack() as stack:
        roster = stack.enter_context(contextlib.closing(FakeRoster()))
        host, partner = (StoreHost(roster, name, transport="rdma") for name in ("host", "partner"))
        for each in (host, partner):
            stack.callback(each.server.close)
        roster.order(host, partner=partner.address)
        rank = host.attach().reserve(size)
        part = rank.take(1)
        wait_until(lambda: roster.reports[partner.name].for_partner == (part,))
        window = memoryview(bytearray(size - 7))
        rank.client.fetch(partner.place_of(part), window, offset=7)
    assert window == contents_of(part, size)[7:] and sum(sizes_read) == size + len(window)


class FakeGpu:
    """Stands in for a GPU whose dma-buf the NIC refuses."""

    def __init__(self):
        self.pinned = 0

    def pin(self, address, size):
        self.pinned += size
        return lambda: None

    def export(self, address):
        return os.memfd_create("not-a-dma-buf"), 0


def test_pinned_staging_takes_over_when_the_nic_refuses_a_dma_buf(small_chunks):
    gpu = FakeGpu()
    endpoint = rdma.RdmaEndpoint(rdma.open_endpoint(CPU).port, CPU, gpu)
    assert not endpoint.direct and gpu.pinned
    assert "could not register GPU memory" in endpoint.description
