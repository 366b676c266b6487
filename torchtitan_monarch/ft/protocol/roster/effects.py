"""The roster's machine does no I/O. It returns these effects, and its host carries them out."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.memory import StoreOrders
from torchtitan_monarch.ft.protocol.messages import Failure, Orders
from torchtitan_monarch.ft.protocol.roster.requests import Answer
from torchtitan_monarch.store import events


class SendOrders(Struct, frozen=True):
    """Send these orders to a replica's rank 0. They may be lost, since the roster repeats them."""

    name: str
    orders: Orders


class SendStoreOrders(Struct, frozen=True):
    """Send these orders to a host's copy store. They may be lost, since the roster repeats them."""

    name: str
    orders: StoreOrders


class RecordEvent(Struct, frozen=True):
    """Write an event into the run's log."""

    event: events.RunEvent


class Reply(Struct, frozen=True):
    """Give this answer to the request that `RequestReceived` has just brought."""

    answer: Answer


class Kill(Struct, frozen=True):
    """End a replica, and report `Gone`. If the host cannot kill, the replica obeys `Orders.quit`."""

    name: str
    failure: Failure


class BlameHost(Struct, frozen=True):
    """Count the failure that `Gone` has just reported against the host that it happened on."""

    name: str


class ClearHostFailure(Struct, frozen=True):
    """Take back the last failure of this replica's host. `Gone` has just shown it to be the data's doing."""

    name: str


class ReleaseHosts(Struct, frozen=True):
    """Give up all the hosts of the replica that `Gone` has just reported, because it was drained."""

    name: str
    is_slow: bool


class BarHost(Struct, frozen=True):
    """Start nothing more on this host."""

    host: str


class ReplaceLighthouse(Struct, frozen=True):
    """End the Lighthouse, start another, and report `LighthouseMoved`."""

    detail: str


LauncherEffect = Kill | BlameHost | ClearHostFailure | ReleaseHosts | BarHost | ReplaceLighthouse
"""The controller and torchrun's `lighthouse` command each carry these out in their own way."""

RosterEffect = SendOrders | SendStoreOrders | RecordEvent | Reply | LauncherEffect
