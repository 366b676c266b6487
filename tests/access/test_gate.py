"""The handshake and the gate, over real sockets, with strangers and impostors at either end."""

import contextlib
import json
import queue
import select
import socket
import threading

import pytest
import strangers
from state_donors import Donor, joiner, make_block, same

from torchtitan_monarch import net
from torchtitan_monarch.access import gate, handshake
from torchtitan_monarch.access.handshake import HandshakeError
from torchtitan_monarch.ft.protocol.messages import Orders
from torchtitan_monarch.ft.roster.link import client, wire
from torchtitan_monarch.launcher.schedulers import lease
from torchtitan_monarch.transport import TransferError

SECRET = "the job's own"


class Door:
    """A gate, with what it has admitted and reported."""

    def __init__(self, purpose):
        self.admitted, self.reports = queue.Queue(), queue.Queue()
        self.gate = gate.Gate(
            "door",
            net.listen(net.LOOPBACK),
            purpose=purpose,
            secret=lambda: SECRET,
            admit=lambda *connection: self.admitted.put(connection),
            report=self.reports.put,
        )
        self.address = self.gate.address


@pytest.fixture
def held():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new_door(held):
    def make(purpose="test"):
        door = Door(purpose)
        held.callback(door.gate.close)
        return door

    return make


def call(held, address, secret=SECRET, purpose="test"):
    return handshake.call(held.enter_context(strangers.connect(address)), secret, purpose)


def serve_once(held, handle):
    listener = held.enter_context(net.listen(net.LOOPBACK))
    threading.Thread(target=lambda: handle(held.enter_context(listener.accept()[0])), daemon=True).start()
    return "{}:{}".format(*listener.getsockname())


def pass_on(held, target):
    """A stranger's port that hands everything on to `target`. Returns its address, and its two ends."""
    ends = queue.Queue()

    def handle(near):
        far = held.enter_context(strangers.connect(target))
        ends.put((near, far))
        with contextlib.suppress(OSError, ValueError):
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                assert SECRET.encode() not in data
                (far if source is near else near).sendall(data)

    return serve_once(held, handle), ends


def test_only_the_secret_and_the_purpose_open_it(held, new_door):
    door = new_door()
    for reason, terms in (("secret", {"secret": "a guess"}), ("purpose", {"purpose": "another"})):
        with pytest.raises(HandshakeError) as refusal:
            call(held, door.address, **terms)
        assert refusal.value.reason == reason
    for data in strangers.NONSENSE:
        assert "refused" in json.loads(strangers.answer_to(door.address, data))
    assert door.admitted.empty()

    ours = call(held, door.address)
    sock, theirs = door.admitted.get()
    sock.close()
    signature = ours.sign(b"once")
    theirs.check(signature, b"once")
    with pytest.raises(HandshakeError):
        theirs.check(signature, b"once")
    with pytest.raises(HandshakeError):
        ours.check(signature, b"once")


def test_a_recorded_handshake_opens_nothing(held, new_door):
    class Recorded(socket.socket):
        def sendall(self, data):
            lines.append(data)
            super().sendall(data)

    door, lines = new_door(), []
    sock = held.enter_context(Recorded())
    sock.connect(net.split_address(door.address))
    handshake.call(sock, SECRET, "test")
    door.admitted.get()[0].close()

    again = held.enter_context(strangers.connect(door.address))
    for line in lines:
        again.sendall(line)
        answer = json.loads(again.recv(1000))
    assert answer == {"refused": "secret"} and door.admitted.empty()


@pytest.mark.parametrize("last_word", [None, b'{"proof": "\xc3\xa9"}\n', b"{" * 100_000, b"\x80\x04K\x01."])
def test_a_caller_believes_no_impostor(held, last_word):
    def pose(sock):
        with contextlib.suppress(OSError):
            sock.sendall(sock.recv(1000))  # The caller's own nonce,
            proof = sock.recv(1000)
            sock.sendall(last_word or proof)  # and its own proof.

    with pytest.raises(HandshakeError):
        call(held, serve_once(held, pose))


def test_a_crowd_keeps_nobody_out_and_is_reported_at_a_bounded_rate(held, new_door, monkeypatch):
    monkeypatch.setattr(gate, "REPORT_SECONDS", 3600)
    door = new_door()
    crowd = [held.enter_context(strangers.connect(door.address)) for _ in range(3 * gate.MAX_UNPROVED)]
    call(held, door.address)
    door.admitted.get()[0].close()
    assert all(sock.recv(1) == b"" for sock in crowd[: 2 * gate.MAX_UNPROVED])
    assert f"at {door.address} refused a connection from 127.0.0.1" in door.reports.get()
    assert door.reports.empty()

    monkeypatch.setattr(gate, "REPORT_SECONDS", 0)
    strangers.answer_to(door.address, b"hello\n")
    assert f"refused {2 * gate.MAX_UNPROVED} more" in door.reports.get()


def test_a_silent_caller_is_sent_away(held, new_door, monkeypatch):
    monkeypatch.setattr(gate, "PROOF_SECONDS", 0)
    door = new_door()
    assert held.enter_context(strangers.connect(door.address)).recv(1) == b""
    assert "proved no secret" in door.reports.get()


def test_a_stranger_who_passes_a_handshake_on_cannot_add_orders(held, new_door):
    door = new_door(wire.PURPOSE)
    address, ends = pass_on(held, door.address)
    rank = client.connect(held.enter_context(strangers.connect(address)), SECRET)
    held.enter_context(door.admitted.get()[0])
    near, _ = ends.get()
    forger = wire.LinkSocket(
        held.enter_context(near.dup()), handshake.MessageSigner(b"a guess", b""), wire.UPWARD
    )
    forger.send(Orders(roster="forged", serial=1))
    select.select([rank.socket], [], [])
    with pytest.raises(HandshakeError):
        rank.receive()


def test_a_stranger_who_passes_a_handshake_on_cannot_take_the_lease(held, new_door):
    door = new_door(lease.PURPOSE)
    address, ends = pass_on(held, door.address)
    held.callback(lease.LeaseConnection.dial(net.split_address(address), SECRET).close)
    daemon = held.enter_context(contextlib.closing(lease.LeaseConnection(*door.admitted.get())))
    _, far = ends.get()
    lease.LeaseConnection(far, handshake.MessageSigner(b"a guess", b"")).send(preloader="os:abort")
    with pytest.raises(HandshakeError):
        daemon.receive(60)


def test_a_stranger_at_a_dead_donors_port_gets_no_state_from_a_live_one(held):
    target = make_block(1)
    with Donor(make_block(0), transport="tcp") as donor:
        address, _ = pass_on(held, donor.address)
        with pytest.raises(TransferError, match="no donor with this job's token"):
            joiner(address, transport="tcp").fetch(target, set())
        assert donor.chunks_read == 0 and same(target, make_block(1))
