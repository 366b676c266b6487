"""A host's copy store, with real sockets and real shared memory. The roster and the limits are fakes."""

import contextlib
import functools
import gc
import itertools
import os
import socket
import subprocess
import sys
import threading
import time

import copy_stores
import psutil
import pytest
import strangers
from copy_stores import MB, FakeRoster, StoreHost, contents_of, holders_of, name_of, wait_until

from torchtitan_monarch import net
from torchtitan_monarch.background import in_background
from torchtitan_monarch.ft.memory import client, partners, spill, transfer
from torchtitan_monarch.ft.memory.pacing import CopyPacer
from torchtitan_monarch.ft.memory.parts import CopyStoreError, MemoryFile, NoRoomError
from torchtitan_monarch.ft.memory.wire import Footprint, HoldProgress, Settled, TransferTerms
from torchtitan_monarch.ft.protocol.memory import MemorySource, Spill, SpillResult
from torchtitan_monarch.ft.roster.link.wire import DoNotRestart
from torchtitan_monarch.ft.state.memory_limits import bytes_in_memory_copies


@pytest.fixture
def roster():
    with contextlib.closing(FakeRoster()) as roster:
        yield roster


@pytest.fixture
def new_host(roster, monkeypatch):
    """This process's own peak is no rank's. Nothing here is to time out because the machine is busy."""
    monkeypatch.setattr(client, "_measure_footprint", lambda: Footprint(0, 0))
    monkeypatch.setattr(client, "ANSWER_SECONDS", 60.0)
    monkeypatch.setattr(partners, "STALL_SECONDS", 60.0)
    hosts = []

    def make(*arguments, **keywords):
        hosts.append(StoreHost(roster, f"host{len(hosts)}", *arguments, **keywords))
        return hosts[-1]

    yield make
    for host in hosts:
        host.server.close()


def steps(parts):
    return sorted(part.name.step for part in parts)


def test_two_generations_are_kept_and_a_torn_copy_is_never_offered(roster, new_host):
    host = new_host()
    rank = host.attach().reserve()
    assert roster.order(host).part_bytes == MB
    rank.take_and_settle(1)
    second = rank.take_and_settle(2, keep=1)
    assert steps(roster.order(host).own) == [1, 2]

    # While a checkpoint is written from step 2, later copies take turns in the other buffer.
    for step in (3, 4):
        rank.take_and_settle(step, keep=2)
        assert steps(roster.order(host).own) == [2, step]
    torn = rank.take(5, keep=2, is_torn=True)
    assert not rank.client.is_settled(torn.name)
    assert roster.order(host).own == (second,) and host.held_bytes == 2 * MB

    # The successor's state has grown. It finds the old part whole, and its predecessor can write no more.
    successor = host.attach().reserve(3 * MB)
    held = successor.client.open(host.place_of(second))
    assert (held.description, held.memory) == (b"step 2", contents_of(second, MB))
    with pytest.raises(CopyStoreError, match="no longer holds rank 0's part of step 5"):
        successor.client.open(host.place_of(torn))
    with pytest.raises(CopyStoreError, match="Another process"):
        rank.take(6, keep=4)
    third = successor.take_and_settle(3, keep=2)
    assert steps(roster.order(host).own) == [2, 3] and host.held_bytes == 6 * MB

    successor.client.discard(host.place_of(third))
    assert roster.order(host).own == (second,)
    assert roster.order(host, void=(second.name,)).own == ()


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_a_partner_holds_the_same_generations_and_any_rank_can_read_them(
    roster, new_host, monkeypatch, transport
):
    """With "auto" the hosts are told that they have RDMA. `transport/` finds none, and falls back."""
    monkeypatch.setattr(transfer, "tries_rdma", lambda transport: transport == "auto")
    monkeypatch.setattr(transfer, "_without_rdma", set())
    size = 40 * MB + 1
    host, partner, spare = (new_host(transport=transport) for _ in range(3))
    rank = host.attach().reserve(size)
    first = rank.take_and_settle(1)
    roster.order(host, partner=partner.address)
    wait_until(lambda: roster.reports[partner.name].for_partner == (first,))
    for step, keep, expected in ((2, 1, [1, 2]), (3, 2, [2, 3]), (4, 2, [2, 4])):
        part = rank.take_and_settle(step, keep)
        assert steps(roster.order(partner).for_partner) == expected
    assert partner.held_bytes == 2 * size

    host.server.close()
    reader = spare.attach().reserve(size)
    place = partner.place_of(part)
    assert not reader.client.is_local(place) and reader.client.describe(place) == (b"step 4", size)
    reader.client.fetch(place, reader.buffers[0])
    assert bytes(reader.buffers[0]) == contents_of(part, size)
    assert transfer._without_rdma == ({host.address, partner.address} if transport == "auto" else set())
    transfer._without_rdma.clear()
    window = memoryview(bytearray(1000))
    reader.client.fetch(place, window, offset=size - 1000)
    assert window == contents_of(part, size)[-1000:]
    with pytest.raises(CopyStoreError):
        reader.client.fetch(place, window, offset=size - 999)
    with pytest.raises(CopyStoreError):
        reader.client.fetch(host.place_of(part), window)

    reader.client.discard(place)
    assert steps(roster.order(partner).for_partner) == [2]


def test_a_partners_void_parts_leave_their_buffers_to_the_next(roster, new_host):
    host, spare = new_host(), new_host()
    roster.order(host, partner=spare.address)
    rank = host.attach().reserve()
    names = tuple(rank.take_and_settle(step, keep=step - 1).name for step in (1, 2))
    assert roster.order(spare, void=names).for_partner == () and spare.held_bytes == 2 * MB
    spare.attach().reserve()
    assert spare.held_bytes == 2 * MB


def test_a_spare_that_takes_its_partners_place_needs_no_more_memory(roster, new_host):
    host, spare = new_host(), new_host()
    roster.order(host, partner=spare.address)
    rank = host.attach().reserve()
    rank.take_and_settle(1)
    part = rank.take_and_settle(2, keep=1)
    successor = spare.attach().reserve()
    assert successor.client.is_local(spare.place_of(part))
    assert successor.client.open(spare.place_of(part)).memory == contents_of(part, MB)
    successor.take_and_settle(3, keep=2)
    assert steps(roster.order(spare).own) == [2, 3] and spare.held_bytes == 2 * MB


def test_a_new_sender_does_not_displace_the_last_copy_of_a_lost_host(roster, new_host):
    lost, other, partner = new_host(), new_host(), new_host()
    roster.order(lost, partner=partner.address)
    ranks = [lost.attach(rank=0).reserve(), other.attach(rank=1).reserve()]
    for step in (1, 2):
        last, _ = (rank.take_and_settle(step, keep=step - 1) for rank in ranks)
    roster.order(other, partner=partner.address)
    newer = ranks[1].take_and_settle(3, keep=2)
    wait_until(lambda: set(roster.reports[partner.name].for_partner) == {last, newer})


def test_a_part_that_is_overwritten_on_its_way_is_not_sealed(roster, new_host, monkeypatch):
    host, partner = new_host(), new_host()
    roster.order(host, partner=partner.address)
    rank = host.attach().reserve()
    first = rank.take_and_settle(1)
    has_arrived, is_overwritten = threading.Event(), threading.Event()
    fetch = transfer.fetch

    def fetch_and_linger(*arguments):
        fetch(*arguments)
        has_arrived.set()
        is_overwritten.wait()

    monkeypatch.setattr(transfer, "fetch", fetch_and_linger)
    second = rank.take(2, keep=1)
    has_arrived.wait()
    assert not rank.client.is_settled(second.name)
    rank.take(3, keep=1, is_torn=True)
    is_overwritten.set()
    with partner.server.store._receiver._turns[0]:
        assert roster.order(partner).for_partner == (first,)
    rank.take_and_settle(4, keep=1)
    assert steps(roster.order(partner).for_partner) == [1, 4]


@pytest.mark.parametrize(("num_positions", "rest_seconds"), [(1, 900), (2, 0)])
def test_a_replica_on_several_hosts_leaves_the_network_to_training_between_transfers(
    roster, new_host, monkeypatch, num_positions, rest_seconds
):
    """The replica has two ranks, and the partner says that a part took 100 s."""
    host, partner = new_host(), new_host()
    monkeypatch.setattr(partner.server.store._receiver, "_fetch", lambda *_: Settled(100.0))
    roster.order(host, partner=partner.address)
    rank = host.attach(num_positions=num_positions).reserve()
    began = time.monotonic()
    rank.take_and_settle(1)
    until = rank.client.network_rests_until
    assert began + rest_seconds <= until <= time.monotonic() + rest_seconds

    pacer = CopyPacer(max_steps=None)
    assert pacer.is_due(1, until - 1, until), "the first copy after a restore does not wait"
    pacer.note_copy(1, now=until - 100)
    assert [pacer.is_due(2, now, until) for now in (until - 1, until)] == [False, True]


def test_a_partner_that_is_too_slow_to_wait_for_does_not_fill_the_network(roster, new_host, monkeypatch):
    host, partner = new_host(), new_host()
    monkeypatch.setattr(partner.server.store._receiver, "_fetch", fake_fetch_that_trickles)
    monkeypatch.setattr(partners, "network_rest_seconds", lambda *_: 3600.0)
    roster.order(host, partner=partner.address)
    rank = host.attach().reserve()
    part = rank.take(1)
    wait_until(lambda: partner.server.store._receiver._latest)
    monkeypatch.setattr(partners, "STALL_SECONDS", 0.0)
    wait_until(lambda: rank.client.is_settled(part.name))
    for step in (2, 3):
        rank.take_and_settle(step, keep=step - 1)
    wait_until(lambda: host.server.store._senders[0]._not_before > time.monotonic() + 1800)


def fake_fetch_that_trickles(channel, request):
    for num_bytes in itertools.count():
        channel.send(HoldProgress(num_bytes))
        if channel.is_readable(0.01):
            raise CopyStoreError("the sender has hung up")


@pytest.mark.parametrize("trouble", ["dead", "silent", "stalled", "slow", "full"])
def test_a_partner_in_trouble_holds_no_copy_up_and_the_next_gets_the_newest(
    roster, new_host, monkeypatch, trouble
):
    host, replacement = new_host(), new_host()
    partner = new_host(limit_bytes=MB) if trouble == "full" else new_host()
    address = partner.address
    with contextlib.ExitStack() as stack:
        if trouble == "dead":
            partner.server.close()
        elif trouble == "silent":
            address = "{}:{}".format(*stack.enter_context(net.listen(net.LOOPBACK)).getsockname())
        elif trouble == "stalled":
            stack.enter_context(partner.server.store._receiver._turns.setdefault(0, threading.Lock()))
        elif trouble == "slow":
            monkeypatch.setattr(partner.server.store._receiver, "_fetch", fake_fetch_that_trickles)
        if trouble in ("silent", "stalled", "slow"):
            monkeypatch.setattr(partners, "STALL_SECONDS", 0.2)
        roster.order(host, partner=address)
        rank = host.attach().reserve()
        rank.take_and_settle(1)

        # Once it is known to fail, it is not waited for again, however long the store's patience.
        monkeypatch.setattr(partners, "STALL_SECONDS", 3600.0 if trouble != "silent" else 1.0)
        newest = rank.take_and_settle(2, keep=1)
        if trouble == "full":
            wait_until(lambda: roster.warnings)
            assert "host2 has too little memory for another host's" in roster.warnings[0]
            assert partner.held_bytes == 0
        roster.order(host, partner=replacement.address)
        wait_until(lambda: roster.reports[replacement.name].for_partner == (newest,))


def test_too_little_memory_is_refused_with_the_figures_and_nothing_is_kept(roster, new_host, monkeypatch):
    monkeypatch.setattr(client, "_measure_footprint", lambda: Footprint(15 * MB, 20 * MB))
    host = new_host(limit_bytes=1000 * MB)
    host.used_bytes = 850 * MB
    with pytest.raises(NoRoomError) as refusal:
        host.attach(num_positions=2).reserve(20 * MB)
    assert str(refusal.value) == (
        "host0 has too little memory for its memory copies: they take 80 MB, and 110 MB must stay free for "
        "training. Of the 1.0 GB that the cgroup /fake allows, 850 MB is in use, 0 MB of it as shared "
        "memory. Give the job at least 40 MB more memory on each host (the pod's limit, or SLURM's --mem), "
        "or set fault_tolerance.enable_memory_copies = false."
    )
    report = roster.order(host)
    assert (report.shortage, report.part_bytes, host.held_bytes) == (str(refusal.value), 0, 0)

    host.attach(num_positions=2).reserve(10 * MB)
    report = roster.order(host)
    assert (report.shortage, report.part_bytes) == ("", 10 * MB)
    assert bytes_in_memory_copies() >= 20 * MB

    # A partner gets neither what the rank has needed at its peak, nor what it frees by dying.
    wait_until(lambda: roster.reports[host.name].room_bytes == 25 * MB)
    host.used_bytes -= 15 * MB
    wait_until(lambda: roster.reports[host.name].room_bytes == 40 * MB)
    successor = host.attach(num_positions=2)
    wait_until(lambda: roster.reports[host.name].room_bytes == 25 * MB)
    successor.client.release()
    wait_until(lambda: host.held_bytes == 0)


def test_own_copies_come_before_a_partners_and_training_before_both(roster, new_host):
    host, other = new_host(limit_bytes=100 * MB), new_host()
    roster.order(other, partner=host.address)
    sender = other.attach(rank=1).reserve(10 * MB)
    sender.take_and_settle(1)
    host.used_bytes = 65 * MB
    rank = host.attach().reserve(10 * MB)
    assert roster.order(host).for_partner == () and host.held_bytes == 20 * MB

    host.used_bytes = 0
    part = rank.take_and_settle(2)
    sender.take_and_settle(2, keep=1)
    roster.order(host, needed=part.name.commit_index)
    host.used_bytes = 99 * MB
    wait_until(lambda: roster.reports[host.name].room_bytes == 0)
    assert host.held_bytes == 30 * MB, "the job's last copy is kept at any price"

    roster.order(host)
    wait_until(lambda: rank.client.problem and roster.warnings)
    assert "gives up another host's memory copies, 10 MB" in roster.warnings[0]
    assert "gives up its memory copies, 20 MB" in rank.client.problem and host.held_bytes == 0
    assert contents_of(part, 10 * MB) in map(bytes, rank.buffers), "a checkpoint may be reading them"


def test_a_store_that_dies_or_freezes_only_makes_calls_fail(roster, new_host, monkeypatch):
    host = new_host()
    rank = host.attach().reserve()
    monkeypatch.setattr(client, "ANSWER_SECONDS", 0.2)
    with host.server.store.buffers._lock:
        with pytest.raises(CopyStoreError, match="does not answer"):
            rank.take(1)
        monkeypatch.setattr(client, "_result", None)  # It does not wait a second time.
        with pytest.raises(CopyStoreError, match="does not answer"):
            rank.take(2)
    monkeypatch.undo()
    assert rank.client.problem is None

    host.server.close()
    wait_until(lambda: rank.client.problem)
    for late in (rank, host.attach()):
        with pytest.raises(CopyStoreError, match="copy store is gone"):
            late.reserve()
    new_host().attach().reserve()


def test_a_fork_keeps_no_memory_alive_and_the_last_user_frees_it(roster, new_host):
    host = new_host()
    rank = host.attach().reserve()
    held = rank.client.open(host.place_of(rank.take_and_settle(1)))
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        ours.close()
        theirs.send(b".")
        theirs.recv(1)
        os._exit(0)
    with ours, theirs:
        ours.recv(1)
        holders = holders_of(roster.job, [psutil.Process(), psutil.Process(pid)])
    os.waitpid(pid, 0)
    assert holders == [psutil.Process()]

    assert roster.order(host, void=(held.part.name,)).own == ()
    rank.client.release()
    del rank, held
    wait_until(lambda: gc.collect() is not None and not holders_of(roster.job, [psutil.Process()]))


def test_the_suites_check_finds_a_process_that_keeps_an_ended_jobs_memory(new_job, monkeypatch):
    job = new_job()
    monkeypatch.setattr(copy_stores, "has_ended", lambda job: True)
    monkeypatch.setattr(copy_stores, "wait_until", functools.partial(wait_until, seconds=0))
    file = MemoryFile.create("leaked")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fd], env=job.environment):
        wait_until(job.processes)
        with pytest.raises(AssertionError, match="still false"):
            copy_stores.assert_no_memory_is_left(job, set(os.listdir("/dev/shm")))


def test_a_stranger_can_read_and_write_nothing(roster, new_host):
    host = new_host()
    part = host.attach().reserve().take_and_settle(1)
    wrong = TransferTerms("6" * 64, "tcp", num_streams=1)
    window = memoryview(bytearray(100))
    with pytest.raises(CopyStoreError, match="another secret"):
        transfer.fetch(host.address, part, window, 0, wrong, lambda: False)
    with pytest.raises(CopyStoreError, match="another secret"):
        transfer.discard(host.address, part, wrong)
    if os.geteuid() == 0:
        name = host.path.replace("\0", "@")
        assert strangers.try_as_another_user([name]) == {name: "refused"}
    wait_until(lambda: roster.warnings)
    assert f"The copy store at {host.address} refused" in roster.warnings[0]
    assert window == bytes(100) and roster.order(host).own == (part,)


def test_a_store_spills_on_an_order_and_else_only_what_no_roster_or_rank_will_save(
    roster, new_host, monkeypatch
):
    """The writing itself is a fake here."""
    written = []

    def fake_write_ordered(order, roster, parts):
        written.append([each.part for each in parts])
        return SpillResult(order.epoch, is_published=order.epoch == 2, problem="bad" * (order.epoch == 3))

    monkeypatch.setattr(spill, "write_ordered", fake_write_ordered)
    monkeypatch.setattr(
        spill, "write_unsaved", lambda parts, *_: written.append(steps(p.part for p in parts))
    )
    host, orderly, spare, needed = (new_host() for _ in range(4))
    rank = host.attach().reserve()
    for partner in (spare, needed):
        roster.order(host, partner=partner.address)
        rank.take_and_settle(1 + (partner is needed))
    part = rank.take_and_settle(3, keep=2)
    source = MemorySource(part.name.commit_index, 3, ((host.place_of(part),), ()))
    for epoch in (2, 3):
        roster.order(host, spill=Spill(epoch, source))
        wait_until(lambda: roster.reports[host.name].spill)
        assert roster.reports[host.name].spill.is_published == (epoch == 2)
    assert written == [[part], [part]]
    assert steps(roster.order(host).own) == [2], "a part that fails its digest is dropped"

    leaver = orderly.attach().reserve()
    leaver.take_and_settle(1)
    leaver.client.leave(is_saved=True)
    roster.order(needed, needed=name_of(3).commit_index)
    written.clear()
    host.server.store.save_if_roster_is_dead()
    assert written == []
    roster.close()
    for each in (host, orderly, spare, needed):
        each.server.store.save_if_roster_is_dead()
    assert written == [[2], [2, 3]]


def test_a_store_that_leaves_saves_a_lone_replicas_copy_and_stays_while_it_is_needed(
    roster, new_host, monkeypatch
):
    """The writing itself is a fake here."""
    written = []
    monkeypatch.setattr(spill, "write_unsaved", lambda parts, *_: written.append(parts[0].part.name.step))
    hosts = with_peers, alone, needed = [new_host() for _ in range(3)]
    for step, host in enumerate(hosts):
        rank = host.attach().reserve()
        rank.take_and_settle(step)
        assert host.server.has_ranks
        rank.client.leave(is_saved=False)
        assert not host.server.has_ranks
    roster.order(alone, partner=new_host().address)
    for host in (with_peers, alone):
        host.server.store.save_before_leaving(0.0)
    assert written == [1]

    roster.order(needed, needed=name_of(2).commit_index)
    leaving = in_background("leave", lambda: needed.server.store.save_before_leaving(0.0))
    wait_until(lambda: needed.name in roster.leaving)
    assert written == [1, 2] and not leaving.done()
    roster.order(needed)
    leaving.result()

    roster.send(alone, DoNotRestart())
    wait_until(lambda: alone.server.has_job_ended)


def test_a_store_that_has_run_out_of_threads_serves_the_next_rank(new_host, monkeypatch):
    host = new_host()
    with monkeypatch.context() as patch:
        patch.setattr(host.server, "_admit", lambda sock: (sock.close(), 1 / 0))
        turned_away = host.attach()
        wait_until(lambda: turned_away.client.problem)
    host.attach().reserve()


def test_a_store_imports_no_torch():
    modules = "torchtitan_monarch.launcher.torchrun.copy_store, torchtitan_monarch.ft.memory.spill"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True
    )
