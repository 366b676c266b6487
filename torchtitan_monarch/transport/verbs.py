"""Makes one-sided reads over reliable connections, with pyverbs. It knows addresses, and no tensors."""

import contextlib
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchtitan_monarch.transport.wire import QueuePairAddress, RdmaError, RegionAddress

if TYPE_CHECKING:
    from pyverbs.mr import MR

READ_BYTES = 4 << 20
READS_IN_FLIGHT = 8
_READ_TIMEOUT_SECONDS = 30.0
_POLL_SECONDS = 0.0002

# From the kernel's ABI. pyverbs has moved its names for them between releases.
IBV_ACCESS_LOCAL_WRITE = 1
IBV_ACCESS_REMOTE_READ = 4
IBV_LINK_LAYER_ETHERNET = 2
IBV_QPT_RC = 2
IBV_WR_RDMA_READ = 4
IBV_SEND_SIGNALED = 2

# A silent peer is given up after 7 tries of 4.096 us * 2**17, about 4 s.
_ACK_TIMEOUT = 17
_RETRIES = 6


def split(size: int, limit: int) -> list[tuple[int, int]]:
    """Return the offset and the length of each read, of at most `limit` bytes."""
    return [(offset, min(limit, size - offset)) for offset in range(0, size, limit)]


@contextlib.contextmanager
def _attempt(action: str) -> Iterator[None]:
    from pyverbs.pyverbs_error import PyverbsError

    try:
        yield
    except PyverbsError as error:
        raise RdmaError(f"could not {action}: {error}") from error


@dataclass(frozen=True)
class Region:
    """A region is memory that is registered with the NIC. `address` is where the NIC sees its first byte."""

    address: int
    registration: "MR"

    def describe(self) -> RegionAddress:
        """Return what a peer needs to read the region."""
        return {"address": self.address, "key": self.registration.rkey}

    def close(self) -> None:
        with _attempt("deregister memory"):
            self.registration.close()


class Port:
    """Holds a NIC's port open, with the protection domain in which memory is registered."""

    def __init__(
        self, name: str, number: int, gid_index: int, service_level: int, traffic_class: int, pkey_index: int
    ) -> None:
        from pyverbs.device import Context
        from pyverbs.pd import PD

        self.name = name
        self.number = number
        self.gid_index = gid_index
        self.service_level = service_level
        self.traffic_class = traffic_class
        self.pkey_index = pkey_index
        with _attempt(f"open {name}, whose provider may be missing from libibverbs"):
            self.context = Context(name=name)
            self.domain = PD(self.context)

    def register(self, address: int, size: int, access: int) -> Region:
        from pyverbs.mr import MR

        with _attempt(f"register {size} bytes (see `ulimit -l`)"):
            return Region(address, MR(self.domain, size, access, address=address))

    def register_dmabuf(self, descriptor: int, offset: int, size: int, access: int) -> Region:
        from pyverbs.mr import DmaBufMR

        with _attempt("register GPU memory"):
            # pyverbs has the NIC address a dma-buf by offset.
            return Region(offset, DmaBufMR(self.domain, size, access, dmabuf=descriptor, offset=offset))


class QueuePair:
    """A queue pair is one end of a reliable connection. One thread uses it.

    To connect two ends, give each the other's `address`.
    """

    def __init__(self, port: Port) -> None:
        from pyverbs.cq import CQ
        from pyverbs.qp import QP, QPCap, QPInitAttr

        self._port = port
        self._read_bytes = 0
        with _attempt(f"create a reliable connection on {port.name}"), contextlib.ExitStack() as opened:
            device = port.context.query_device()
            link = port.context.query_port(port.number)
            self._completions = opened.enter_context(CQ(port.context, 2 * READS_IN_FLIGHT))
            wanted = QPInitAttr(
                qp_type=IBV_QPT_RC,
                scq=self._completions,
                rcq=self._completions,
                cap=QPCap(max_send_wr=READS_IN_FLIGHT, max_recv_wr=1),
            )
            self._pair = opened.enter_context(QP(port.domain, wanted))
            self.address: QueuePairAddress = {
                "ethernet": link.link_layer == IBV_LINK_LAYER_ETHERNET,
                "gid": port.context.query_gid(port.number, port.gid_index).gid,
                "lid": link.lid,
                "number": self._pair.qp_num,
                "sequence": secrets.randbits(24),
                "mtu": link.active_mtu,
                "max_message_bytes": link.max_msg_sz,
                "depth": min(READS_IN_FLIGHT, device.max_qp_rd_atom, device.max_qp_init_rd_atom),
            }
            self._opened = opened.pop_all()

    def connect(self, peer: QueuePairAddress, *, readable: bool) -> None:
        """With `readable`, the peer may read the regions that allow it. It may never write."""
        from pyverbs.addr import GID, AHAttr, GlobalRoute
        from pyverbs.qp import QPAttr

        port = self._port
        mine = self.address
        if peer["ethernet"] != mine["ethernet"]:
            raise RdmaError("one end is on InfiniBand and the other on RoCE")
        self._read_bytes = min(READ_BYTES, mine["max_message_bytes"], peer["max_message_bytes"])
        with _attempt(f"connect {port.name} to {peer['gid']}"):
            attributes = QPAttr(port_num=port.number, path_mtu=min(mine["mtu"], peer["mtu"]))
            attributes.pkey_index = port.pkey_index
            attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ if readable else 0
            attributes.dest_qp_num = peer["number"]
            attributes.sq_psn = mine["sequence"]
            attributes.rq_psn = peer["sequence"]
            attributes.max_rd_atomic = attributes.max_dest_rd_atomic = min(mine["depth"], peer["depth"])
            attributes.timeout = _ACK_TIMEOUT
            attributes.retry_cnt = _RETRIES
            # The default hop limit of 1 would end at the first router.
            route = GlobalRoute(
                dgid=GID(peer["gid"]),
                sgid_index=port.gid_index,
                hop_limit=255,
                traffic_class=port.traffic_class,
            )
            attributes.ah_attr = AHAttr(
                port_num=port.number,
                sl=port.service_level,
                dlid=peer["lid"],
                is_global=int(mine["ethernet"]),
                gr=route,
            )
            self._pair.to_rts(attributes)

    def read(self, remote: RegionAddress, local: Region, size: int, check: Callable[[], None]) -> None:
        """Copy the start of the peer's region. `check` is called while waiting, and may raise.

        After an error, reads may still land in `local` until the queue pair is closed.
        """
        from pyverbs.cq import cqe_status_to_str

        unposted = deque(split(size, self._read_bytes))
        in_flight = 0
        deadline = time.monotonic() + _READ_TIMEOUT_SECONDS
        with _attempt("read from the donor"):
            while unposted or in_flight:
                while unposted and in_flight < READS_IN_FLIGHT:
                    self._post(remote, local, *unposted.popleft())
                    in_flight += 1
                count, completions = self._completions.poll(READS_IN_FLIGHT)
                for completion in completions:
                    if completion.status:
                        raise RdmaError(f"an RDMA read failed: {cqe_status_to_str(completion.status)}")
                in_flight -= count
                if not count:
                    check()
                    if time.monotonic() > deadline:
                        raise RdmaError(f"an RDMA read took more than {_READ_TIMEOUT_SECONDS:g} s")
                    time.sleep(_POLL_SECONDS)

    def _post(self, remote: RegionAddress, local: Region, offset: int, length: int) -> None:
        from pyverbs.wr import SGE, SendWR

        # pyverbs frees an SGE only when it is closed.
        with SGE(local.address + offset, length, local.registration.lkey) as target:
            request = SendWR(opcode=IBV_WR_RDMA_READ, num_sge=1, sg=[target], send_flags=IBV_SEND_SIGNALED)
        request.set_wr_rdma(remote["key"], remote["address"] + offset)
        self._pair.post_send(request)

    def close(self) -> None:
        with _attempt("close a connection"):
            self._opened.close()
