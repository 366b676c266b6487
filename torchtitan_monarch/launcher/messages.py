"""What the controller and its actors tell each other."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torchtitan_monarch.config.schema import Fault
from torchtitan_monarch.supervision import Member, View


@dataclass(frozen=True)
class Report:
    """From an actor. The sender's name is never reused, so a stale process is easily refused."""

    sender: str
    rank: int
    kind: str
    fields: dict[str, Any] = field(default_factory=dict)


def sender(port: Any) -> Callable[[Report], None]:
    """A `send` for any number of threads. A Monarch port raises if two use it at once."""
    lock = threading.Lock()

    def send(report: Report) -> None:
        with lock:
            port.send(report)

    return send


@dataclass(frozen=True)
class Orders:
    """To a replica's ranks, whenever something changes. They also renew its lease."""

    view: View = field(default_factory=View)
    member: Member | None = None
    faults: dict[int, Fault] = field(default_factory=dict)
    job_step: int = 0


@dataclass(frozen=True)
class ProcessId:
    """The start time tells a process from a later one with the same pid."""

    pid: int
    started: float
