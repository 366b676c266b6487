"""This scheduler has a fixed pool of hosts, on each of which the user has started a daemon."""

import shlex
import time

from torchtitan_monarch.access.handshake import HandshakeError
from torchtitan_monarch.access.secret_files import user_secret_path
from torchtitan_monarch.config.clusters import split_host
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.launcher.job import Job
from torchtitan_monarch.launcher.schedulers.cluster import ClusterScheduler, Parting
from torchtitan_monarch.launcher.schedulers.lease import HOST_MODULE, Lease, LeaseConnection, end_leases
from torchtitan_monarch.store import events
from torchtitan_monarch.version import __version__

_REST_SECONDS = 2.0


class HostsScheduler(ClusterScheduler):
    """Leases hosts from the daemons at `addresses`, by default those of `monarch.hosts`."""

    starts_daemons = False

    def __init__(self, job: Job, report: events.EventSink, addresses: list[str] | None = None) -> None:
        super().__init__(job, report)
        if addresses is None:
            addresses = job.monarch.hosts.addresses
        self._addresses = addresses
        if len(addresses) < job.num_hosts:
            raise ConfigError(
                f"{job.num_allocations} replicas and standbys of {job.monarch.hosts_per_replica} host(s), "
                f"and {job.num_spare_hosts} spare host(s), need {job.num_hosts} hosts, but "
                f"monarch.{job.monarch.scheduler} has {len(addresses)}; add hosts, or lower "
                "fault_tolerance.num_replicas, monarch.num_standbys or monarch.num_spare_hosts."
            )
        # When each free host may be tried. A host that has just failed comes last.
        self._free = dict.fromkeys(addresses, 0.0)
        self._have_refused: set[str] = set()

    def describe(self) -> str:
        job = self._job
        lines = [
            f"{job.num_hosts - job.num_spare_hosts} host(s), {job.num_spare_hosts} spare host(s) and "
            f"{len(self._addresses) - job.num_hosts} in reserve. On each, start its daemon:"
        ]
        lines += [f"  python -m {HOST_MODULE} --listen {shlex.quote(host)}" for host in self._addresses]
        lines.append(f"First copy {user_secret_path()} to each that has another home folder.")
        return "\n".join(lines)

    def _known_hosts(self) -> set[str]:
        return set(self._addresses)

    def _wants_gpus(self) -> bool | None:
        return None

    def _prepare(self) -> str:
        return self._own_address([split_host(address)[0] for address in self._addresses])

    def _find_hosts(self, name: str, count: int, leases: list[Lease]) -> None:
        while not leases:
            self._pause(0)
            if not (hosts := self._take(count)):
                self._pause(0.2)
                continue
            try:
                for host in hosts:
                    leases.append(self._lease(LeaseConnection.dial(split_host(host), self.secret), host))
            except HandshakeError as error:
                self._on_refusal(host, error)
            except OSError as error:
                self._say_waiting(f"no lease from the daemon at {host}: {error.strerror or error}")
            finally:
                if len(leases) < len(hosts):
                    end_leases(leases)
                    self._put_back(hosts, failed=[hosts[len(leases)]])
                    leases.clear()

    def _on_refusal(self, host: str, error: HandshakeError) -> None:
        """Raise the first time that a daemon refuses the handshake, and only report later refusals.

        The error ends a job that has not begun. A job that trains goes on without the host.
        """
        if error.reason != "secret":
            advice = f"Install torchtitan-monarch {__version__} there, and start its daemon again."
        elif self.starts_daemons:  # Shared storage can be slow to show a new file.
            return self._say_waiting(f"the daemon at {host} does not see {self._job.secret_file}")
        else:
            advice = (
                f"Copy {user_secret_path()} to that host, over the file that its daemon named as it started."
            )
        problem = f"The daemon at {host} cannot be used: {error}. {advice}"
        if host not in self._have_refused:
            self._have_refused.add(host)
            raise ConfigError(problem)
        self._say_waiting(problem)

    def _give_back(self, lease: Lease, parting: Parting) -> None:
        has_failed = parting is Parting.SILENT or lease.has_notice
        self._put_back([lease.host], [lease.host] if has_failed else [])

    def _give_back_all(self) -> None:
        """Do nothing. The daemons stay, for the next controller."""

    def _take(self, count: int) -> list[str]:
        """Take that many hosts or none, so that two requests never hold half each."""
        now = time.monotonic()
        with self._lock:
            usable = [
                host for host, since in self._free.items() if since <= now and host not in self._retired
            ]
            if len(usable) < count:
                return []
            hosts = sorted(usable, key=self._free.__getitem__)[:count]
            for host in hosts:
                del self._free[host]
        return hosts

    def _put_back(self, hosts: list[str], failed: list[str]) -> None:
        with self._lock:
            self._free |= {
                host: time.monotonic() + _REST_SECONDS if host in failed else 0.0 for host in hosts
            }
