"""Defines `Scheduler`, the base class of every source of hosts, and what a scheduler gives the controller."""

import abc
from dataclasses import dataclass, field

from torchtitan_monarch.errors import EXIT_STOPPED
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.store import events


@dataclass(frozen=True)
class Placement:
    """Says how a replica's processes use one host."""

    devices: tuple[int, ...] | None = None
    """Indices among the GPUs that the host's worker sees. None is all of them."""

    shares_devices: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    """Defaults for the ranks' variables. The worker's own environment wins."""


@dataclass(eq=False)
class LeasedHost:
    """Holds one host, from `Scheduler.acquire` to `Scheduler.release`."""

    name: str
    """The lease's name, which is unique in the job. See `lease_name`."""

    worker: str
    """The address of the host's Monarch worker."""

    host: str
    """The name that `status` shows and `Scheduler.retire` takes. See `ft/protocol/host_names.py`."""

    rack: str | None = None
    """Hosts in one rack may fail together. None if the scheduler does not say."""

    placement: Placement = field(default_factory=Placement)
    has_notice: bool = False
    """The host will soon be taken back, and its ranks have been told. `why_lost` keeps it current."""

    is_surplus: bool = False
    """Set before a release that no `acquire` will follow, so that the scheduler keeps nothing."""


def lease_name(request: str, index: int) -> str:
    """Name the lease of one of the hosts that `Scheduler.acquire` gets under the name `request`."""
    return f"{request}n{index}"


def ignore_event(event: events.RunEvent) -> None:
    """Stand in for `report` where nobody listens."""


class Scheduler(abc.ABC):
    """Gets hosts for the controller, each with a Monarch worker running.

    Hosts are asked for in gangs, such as a whole replica's, and from then on each is held, lost and released
    by itself. The controller calls `start` once, then `acquire` and `release` as it needs, and last `close`.
    It decides itself what runs on the hosts and when a host is at fault, so a scheduler needs no policy.

    `acquire` and `release` each run on a thread of their own, several at once, and may wait. The controller's
    loop calls the other methods, so those between `start` and `close` must not block.

    To add a scheduler:

    1. Subclass `ClusterScheduler`. It implements all of this interface, given methods that start the host
       daemon on the cluster's nodes and stop it again. `hosts.py` is the shortest example.
    2. Add the name to `MonarchConfig.scheduler`, and a table of settings to `config/clusters.py`.
    3. Add a case to `scheduler_class`.
    4. If the controller must itself run inside the cluster, override `is_outside` and `submit`.
    """

    exit_status_after_stop = EXIT_STOPPED
    """The controller exits with this status after a `stop` command. The cluster must not start it again."""

    def __init__(self, job: Job, report: events.EventSink = ignore_event) -> None:
        """Start nothing yet. Any thread may tell `report` why the scheduler waits, and what hosts have."""
        self._job = job
        self._report = report

    @classmethod
    def is_outside(cls) -> bool:
        """Return whether the controller belongs inside the cluster, and this process is not there."""
        return False

    @classmethod
    def submit(cls, job: Job) -> int:
        """Run this process's command inside the cluster, and return its exit status. See `is_outside`."""
        raise NotImplementedError(f"{cls.__name__} runs its controller in this process")

    @abc.abstractmethod
    def describe(self) -> str:
        """Say what `acquire` would submit, for `--dry-run`."""

    @abc.abstractmethod
    def start(self) -> str:
        """Check the set-up, and clear what a killed controller left. The run folder's lock is held.

        Returns the address of this host that the replicas can reach.
        """

    @abc.abstractmethod
    def authority_key(self) -> bytes | None:
        """Return the key under which Monarch speaks TLS, or None if Monarch stays on this machine."""

    @abc.abstractmethod
    def acquire(self, name: str, count: int) -> list[LeasedHost]:
        """Get `count` hosts, all or none. This may wait in a queue for days.

        `name` is unique in the job. Raises `ConfigError` if asking again cannot help.
        """

    @abc.abstractmethod
    def cancel(self, name: str) -> None:
        """Make that `acquire` raise soon, unless it is about to return."""

    @abc.abstractmethod
    def capacity(self) -> int | None:
        """Return the most hosts that the job could hold, not counting retired hosts, if that is known."""

    @abc.abstractmethod
    def why_lost(self, host: LeasedHost) -> str | None:
        """Say why the host is gone, or return None while it is not. It is called at every tick."""

    @abc.abstractmethod
    def retire(self, host: str, num_hosts_needed: int) -> bool:
        """Lease this host no more. Does nothing and returns False if that would leave too few hosts."""

    @abc.abstractmethod
    def reinstate(self, host: str) -> None:
        """Undo `retire`."""

    @abc.abstractmethod
    def release(self, host: LeasedHost) -> None:
        """End everything that runs on the host, and give it back. The other hosts of its gang go on."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release all hosts, and withdraw all requests. A second call does no harm."""
