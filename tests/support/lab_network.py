"""Four hosts made of Linux namespaces, with no route to any other network.

Each host's name resolves to its `eth0`. Its `eth1` is on a second switch, as a training fabric is.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from lab_packages import install, run

CHECKOUT = Path(__file__).parents[2]
NODES = ("n1", "n2", "n3")
HOSTS = ("ctl", *NODES)
SUBNETS = {"eth0": "10.61.0", "eth1": "10.62.0"}


def address(host, interface="eth0"):
    return f"{SUBNETS[interface]}.{10 + HOSTS.index(host)}"


def wait_until(condition, seconds=60, interval=0.2):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(interval)
    return value


def python_paths():
    """The folders that another root file system needs in order to run this checkout."""
    layers = [path for path in sys.path if path.endswith("site-packages")]  # A venv may stand on another.
    paths = {Path(path).resolve() for path in (sys.prefix, sys.base_prefix, CHECKOUT, *layers)}
    paths = {path for path in paths if path != Path("/usr")}
    return sorted(path for path in paths if not paths & set(path.parents))


class Network:
    """Each host is held open by a process that ends with this one, so nothing is mounted outside them."""

    def __init__(self, folder):
        install("iproute2")
        self.folder = Path(folder)
        self._holders = {}
        self._daemons = []
        self._namespaces = set()

    def __enter__(self):
        names = "".join(f"{address(host)} {host}\n" for host in HOSTS)
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.__exit__)
            self._add_host("switch")
            for interface in SUBNETS:
                self.run("switch", "ip", "link", "add", interface, "up", "type", "bridge")
            for host in HOSTS:
                self._add_host(host)
                for interface in SUBNETS:
                    self._add_cable(host, interface)
            on_error.pop_all()
        return self

    def __exit__(self, *_):
        wait_until(lambda: not [self._kill(process) for process in self.processes()])
        for process in [*self._daemons, *self._holders.values()]:
            process.communicate()

    def on(self, host, cwd="/"):
        """The words that run a command on a host."""
        unwanted = ["GLOO_SOCKET_IFNAME", *(name for name in os.environ if name.lower().endswith("_proxy"))]
        enter = ["nsenter", f"--target={self._holders[host].pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={cwd}", *(f"--unset={name}" for name in unwanted)]

    def run(self, host, *command, **options):
        return run(*self.on(host), *command, **options)

    def start(self, name, command, **options):
        """Start a daemon, with its log in the lab's folder."""
        with (self.folder / f"{name}.log").open("ab") as log:
            words = [str(word) for word in command]
            self._daemons.append(
                subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
            )
        return self._daemons[-1]

    def set_link(self, host, state):
        """Pull out ("down") or put back ("up") a host's cables at the switch."""
        for interface in SUBNETS:
            self.run("switch", "ip", "link", "set", f"{host}-{interface}", state)

    def processes(self):
        """Whatever runs in this lab's network namespaces, with its descendants."""
        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") in self._namespaces:
                    found |= {process, *process.children(recursive=True)}
        return found

    def _kill(self, process):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()

    def _add_host(self, host):
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo ready; exec cat"]
        holder = self._holders[host] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert holder.stdout.readline() == b"ready\n", "cannot make namespaces; run the labs as root"
        self._namespaces.add(os.readlink(f"/proc/{holder.pid}/ns/net"))
        self.run(host, "hostname", host)
        self.run(host, "ip", "link", "set", "lo", "up")
        for name in ("hosts", "resolv.conf"):
            self.run(host, "mount", "--bind", self.folder / name, f"/etc/{name}")

    def _add_cable(self, host, interface):
        port, far_end = f"{host}-{interface}", ("name", interface, "netns", self._holders[host].pid)
        self.run("switch", "ip", "link", "add", port, "type", "veth", "peer", *far_end)
        self.run("switch", "ip", "link", "set", port, "master", interface, "up")
        self.run(host, "ip", "address", "add", f"{address(host, interface)}/24", "dev", interface)
        self.run(host, "ip", "link", "set", interface, "up")
