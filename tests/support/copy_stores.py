"""Real copy stores and their clients in the test's own process, under a fake roster and fake limits."""

import contextlib
import functools
import os
import re
import socket
import threading
import uuid

import lab_network

from torchtitan_monarch import background, net
from torchtitan_monarch.ft.memory import client
from torchtitan_monarch.ft.memory.budget import MemoryBudget
from torchtitan_monarch.ft.memory.server import CopyStoreServer
from torchtitan_monarch.ft.memory.wire import RankPlace, StoreTerms, TransferTerms
from torchtitan_monarch.ft.protocol.ledger import CommitIndex
from torchtitan_monarch.ft.protocol.memory import CopyName, CopyPlace, RankCopy, StoreOrders
from torchtitan_monarch.ft.roster.event_loop import EventLoop
from torchtitan_monarch.ft.roster.link import wire
from torchtitan_monarch.ft.roster.link.server import LinkServer
from torchtitan_monarch.ft.state.memory_limits import COPY_FILE_PREFIX, MemoryLimit

SECRET = "5" * 64
MB = 1_000_000
wait_until = functools.partial(lab_network.wait_until, interval=0.01)


def name_of(step, epoch=1):
    return CopyName(CommitIndex(epoch, step), step, slot=0)


def contents_of(part, num_bytes):
    """Bytes that differ by rank, by step and by position."""
    pattern = f"<rank {part.rank}, step {part.name.step}>".encode() + bytes(range(251))
    return (pattern * (num_bytes // len(pattern) + 1))[:num_bytes]


def holders_of(job, processes):
    """The processes that keep memory of that job's copies alive, by a descriptor or by a mapping."""
    name = f"/memfd:{COPY_FILE_PREFIX}{job}"
    found = []
    for process in processes:
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/maps", errors="replace") as maps:
            if name in maps.read() or any(target.startswith(name) for target in open_files_of(process)):
                found.append(process)
    return found


def open_files_of(process):
    for number in os.listdir(f"/proc/{process.pid}/fd"):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/{process.pid}/fd/{number}")


def assert_no_memory_is_left(job, earlier_shared_files):
    """Other tests run alongside, so this looks only at what bears the job's mark, its id or a rank's pid."""
    if job.processes() and has_ended(job):
        wait_until(lambda: not holders_of("", job.processes()))
    if new_files := set(os.listdir("/dev/shm")) - earlier_shared_files:
        marks = {event.get("job") for event in job.events("job_started")}
        marks |= {str(pid) for event in job.events("replica_started") for pid in event["pids"]}
        assert [name for name in new_files if marks & set(re.split("[-_.]", name))] == []


def has_ended(job):
    """The ranks of a controller that was killed may still be held at a gate."""
    if job.process is not None and (job.process.poll() is None or job.process.returncode < 0):
        return False
    return [event["event"] for event in job.events()[-1:]] == ["job_finished"]


class FakeRoster:
    """The roster's end of the real link, with the test in place of the machine."""

    def __init__(self):
        self.job = uuid.uuid4().hex[:8]
        self.reports = {}
        self.warnings = []
        self.leaving = set()
        self._serial = 0
        self._loop = EventLoop()
        self._is_closed = threading.Event()
        listener = net.listen(net.LOOPBACK)
        self.address = "{}:{}".format(*listener.getsockname())
        welcome = [wire.Welcome(roster="fake")]
        self._server = LinkServer("roster", listener, SECRET, self._loop, lambda _: welcome, self._on_message)
        self._thread = background.start("fake roster", self._run)

    def send(self, host, message):
        self._loop.post(lambda: self._server.send(host.name, 0, message))

    def order(self, host, **fields):
        """Returns the first report that follows the orders."""
        wait_until(lambda: host.name in self.reports)
        self._serial += 1
        orders = StoreOrders(roster="fake", serial=self._serial, **fields)
        self.send(host, wire.OrdersToStore(orders))
        wait_until(lambda: self.reports[host.name].serial == orders.serial)
        return self.reports[host.name]

    def close(self):
        self._is_closed.set()
        self._thread.join()

    def _on_message(self, name, rank, message):
        if isinstance(message, wire.ReportOfStore):
            self.reports[name] = message.report
            if message.is_leaving:
                self.leaving.add(name)
        else:
            self.warnings.append(message.detail)

    def _run(self):
        while not self._is_closed.is_set():
            self._loop.run_for(0.02)
            self._server.flush()
        self._server.close()


class StoreHost:
    """A store whose fake cgroup has `limit_bytes`, of which training uses `used_bytes`."""

    def __init__(self, roster, name, limit_bytes=100_000 * MB, transport="tcp"):
        self.name = name
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.path = f"\0test-copies-{uuid.uuid4().hex}"
        self.transfers = TransferTerms(SECRET, transport, num_streams=3)
        self.server = None
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self.path)
        listener.listen()
        self.server = CopyStoreServer(listener, MemoryBudget(self._fake_limits))
        terms = StoreTerms(
            job=roster.job,
            name=name,
            host=name,
            roster=roster.address,
            roster_secret=SECRET,
            transfers=self.transfers,
            interface=None,
        )
        client.introduce(self.path, terms)
        # A new store may report before its server has it.
        wait_until(lambda: name in roster.reports and self.server.store is not None)
        self.address = roster.reports[name].address

    @property
    def held_bytes(self):
        store = self.server and self.server.store
        return store.buffers.allocated_bytes if store else 0

    def _fake_limits(self):
        free_bytes = self.limit_bytes - self.used_bytes - self.held_bytes
        return [MemoryLimit("the cgroup /fake", self.limit_bytes, free_bytes, self.held_bytes)]

    def attach(self, rank=0, position=0, num_positions=1):
        return Rank(self, RankPlace(rank, position, num_positions, num_positions))

    def place_of(self, part):
        return CopyPlace(part, self.name, self.address)


class Rank:
    """Takes copies as a rank does, of bytes that a test can tell apart."""

    def __init__(self, host, place):
        self.client = client.CopyStoreClient(host.path, place, host.transfers)
        self.rank = place.rank
        self.buffers = None

    def reserve(self, num_bytes=MB):
        self.buffers = self.client.reserve(num_bytes)
        return self

    def take(self, step, keep=None, is_torn=False):
        part = RankCopy(name_of(step), self.rank, num_ranks=2, digest=f"digest {step}")
        index = self.client.begin(None if keep is None else name_of(keep))
        self.buffers[index][:] = contents_of(part, len(self.buffers[index]))
        if not is_torn:
            self.client.seal(index, part, f"step {step}".encode())
        return part

    def take_and_settle(self, step, keep=None):
        part = self.take(step, keep)
        wait_until(lambda: self.client.is_settled(part.name))
        return part
