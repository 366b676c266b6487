import socket
import threading

import pytest
import torch

from torchtitan_monarch import net
from torchtitan_monarch.config.schema import FaultToleranceConfig
from torchtitan_monarch.transport import Block, TransferError, blocks, open_client, open_server

CPU = torch.device("cpu")
SETTINGS = FaultToleranceConfig(transport="tcp", num_streams=3)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK_BYTES", 4096)


def make_block(seed, write_count=None):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    groups = [[random(5000), random(5000).bfloat16()], [random()], [random(0)], [random(33, 77)]]
    return Block("state", groups, write_count)


def same(left, right):
    return all(
        torch.equal(a, b)
        for x, y in zip(left.groups, right.groups, strict=True)
        for a, b in zip(x, y, strict=True)
    )


class Donor:
    def __init__(self, block):
        self._block = block
        self.chunks_read = 0
        self.on_chunk = lambda: None
        self.server = open_server(self, host=net.LOOPBACK, token="secret", device=CPU, settings=SETTINGS)

    def manifest(self):
        return {"step": 7}

    def block(self, name):
        return self._block

    def before_chunk(self):
        self.chunks_read += 1
        self.on_chunk()


@pytest.fixture
def donors():
    started = []

    def start(block):
        started.append(Donor(block))
        return started[-1]

    yield start
    for donor in started:
        donor.server.close()


def client(address, token="secret"):
    return open_client(address, token=token, device=CPU, settings=SETTINGS)


def test_state_arrives_in_the_joiners_own_tensors(donors):
    source, target = make_block(0), make_block(1)
    joiner = client(donors(source).server.address)
    assert joiner.manifest() == {"step": 7}
    joiner.fetch(target, set())
    assert same(source, target)
    assert joiner.bytes_received == sum(t.nbytes for group in source.groups for t in group)


def test_a_wrong_token_is_refused_and_gets_nothing(donors):
    donor, target = donors(make_block(0)), make_block(1)
    with pytest.raises(TransferError, match="token"):
        client(donor.server.address, "guess").fetch(target, set())
    assert donor.chunks_read == 0
    assert same(target, make_block(1))


def test_other_shapes_are_refused(donors):
    with pytest.raises(TransferError, match="other shapes"):
        client(donors(make_block(0)).server.address).fetch(Block("state", [[torch.zeros(3)]]), set())


def test_a_corrupt_chunk_is_refused_before_it_is_written(donors):
    donor = donors(Block("state", [[torch.ones(1000)]]))
    listener = net.listen(net.LOOPBACK)

    def pump(source, sink, flip_at):
        position = 0
        while data := bytearray(source.recv(512)):
            if position <= flip_at < position + len(data):
                data[flip_at - position] ^= 1
            position += len(data)
            sink.sendall(data)

    def faulty_wire():
        near, _ = listener.accept()
        far = socket.create_connection(net.split_address(donor.server.address))
        threading.Thread(target=pump, args=(far, near, 2000), daemon=True).start()
        pump(near, far, -1)

    threading.Thread(target=faulty_wire, daemon=True).start()
    target = torch.zeros(1000)
    with listener, pytest.raises(TransferError, match="checksum"):
        client(f"{net.LOOPBACK}:{listener.getsockname()[1]}").fetch(Block("state", [[target]]), set())
    assert not target.any()


def test_a_fetch_resumes_from_another_donor(donors):
    source, target, done = make_block(0), make_block(1), set()
    first, second = donors(source), donors(source)
    with pytest.raises(TransferError):
        client(first.server.address).fetch(target, done, after_chunk=first.server.close)
    kept = len(done)
    assert 0 < kept < len(source.chunks())
    client(second.server.address).fetch(target, done)
    assert same(source, target)
    assert second.chunks_read == len(source.chunks()) - kept


def test_a_fetch_from_a_frozen_donor_can_be_cancelled(donors):
    donor, thaw = donors(make_block(0)), threading.Event()
    donor.on_chunk = thaw.wait
    with pytest.raises(TransferError, match="gone"):
        client(donor.server.address).fetch(make_block(1), set(), cancelled=lambda: donor.chunks_read > 0)
    thaw.set()


def test_a_chunk_is_never_read_in_the_middle_of_a_change(donors):
    count, first, second = torch.tensor(1), torch.ones(100), torch.zeros(100)
    donor = donors(Block("state", [[first, second]], count))

    def finish_the_change():
        second.fill_(1)
        count.add_(1)

    donor.on_chunk = threading.Timer(0.05, finish_the_change).start
    target = [torch.zeros(100), torch.zeros(100)]
    client(donor.server.address).fetch(Block("state", [target]), set())
    assert target[0].all() and target[1].all()
