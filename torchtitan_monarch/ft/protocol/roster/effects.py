"""What the roster asks of its host."""

from msgspec import Struct

from torchtitan_monarch.ft.protocol.messages import Failure, Orders
from torchtitan_monarch.ft.protocol.roster.requests import Answer
from torchtitan_monarch.store import events


class RosterEffect(Struct, frozen=True):
    pass


class SendOrders(RosterEffect, frozen=True):
    name: str
    orders: Orders


class RecordEvent(RosterEffect, frozen=True):
    event: events.RunEvent


class Kill(RosterEffect, frozen=True):
    """`Gone` follows. A host that cannot kill does nothing, and the process obeys `Orders.quit`."""

    name: str
    failure: Failure


class BlameHost(RosterEffect, frozen=True):
    """Count the failure that `Gone` has just reported against the host that it happened on."""

    name: str


class ClearHostFailure(RosterEffect, frozen=True):
    """The failure that `Gone` has just reported shows that its host's last one was the data's doing."""

    name: str


class ReleaseHosts(RosterEffect, frozen=True):
    """The replica that `Gone` has just reported was drained, so give its hosts up."""

    name: str
    is_slow: bool


class BarHost(RosterEffect, frozen=True):
    """Start nothing more there."""

    host: str


class Reply(RosterEffect, frozen=True):
    answer: Answer


class ReplaceLighthouse(RosterEffect, frozen=True):
    detail: str
