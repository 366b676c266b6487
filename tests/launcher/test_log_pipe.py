"""A process's output reaches its log, whatever becomes of the process, the relay and the storage."""

import os
import signal
import subprocess
import sys

import pytest
from lab_network import wait_until

from torchtitan_monarch.launcher import processes
from torchtitan_monarch.launcher.host.pid_folder import PidFolder
from torchtitan_monarch.launcher.log_relay import MAX_BYTES

RANK = """
import os, sys
from pathlib import Path
from torchtitan_monarch.launcher import log_pipe, processes
answers = os.dup(1)
log = log_pipe.redirect_output(Path(sys.argv[1]))
for line in sys.stdin:
    exec(line)
    sys.stdout.flush()
    os.write(answers, b"done\\n")
"""


class Rank:
    def __init__(self, log, host):
        self.process = subprocess.Popen(
            [sys.executable, "-c", RANK, log],
            env=os.environ | host.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        host.add("rank", self.process.pid)

    def run(self, line):
        self.process.stdin.write(f"{line}\n".encode())
        return self.process.stdout.readline() == b"done\n"


@pytest.fixture
def host(tmp_path):
    yield (folder := PidFolder(tmp_path / "pids"))
    folder.kill()


def test_the_last_lines_outlive_a_crash_and_a_kill_of_the_tree(tmp_path, host):
    rank = Rank(tmp_path / "logs" / "standby.log", host)
    assert rank.run(f"print('first'); log.rename(Path('{tmp_path}/logs/replica.log'))")
    last = "os.write(2, b'x' * 200_000 + b'last'); processes.kill_tree(processes.identify(os.getpid()))"
    assert not rank.run(last)
    wait_until(lambda: not host.alive("relay"))
    assert os.listdir(tmp_path / "logs") == ["replica.log"]
    assert (tmp_path / "logs" / "replica.log").read_text() == f"first\n{'x' * 200_000}last"


def test_output_waits_in_bounded_memory_for_a_folder_that_cannot_be_written(tmp_path, host):
    (tmp_path / "logs").touch()
    rank = Rank(tmp_path / "logs" / "rank.log", host)
    assert rank.run(f"print('x' * {2 * MAX_BYTES}); print('last')")
    rank.process.kill()
    (tmp_path / "logs").unlink()
    wait_until(lambda: not host.alive("relay"))
    text = (tmp_path / "logs" / "rank.log").read_text()
    assert text.endswith("x\nlast\n")
    assert "Output is missing here" in text
    assert len(text) < 1.1 * MAX_BYTES


def test_a_relay_that_cannot_write_ends_with_its_host(tmp_path, host):
    (tmp_path / "logs").touch()
    assert Rank(tmp_path / "logs" / "rank.log", host).run("print('never written')")
    (relay,) = host.alive("relay")
    host.kill()
    wait_until(lambda: not processes.is_alive(relay))


def test_a_relay_that_is_killed_is_replaced(tmp_path, host):
    rank = Rank(tmp_path / "rank.log", host)
    assert rank.run("pass")
    os.kill(host.alive("relay")[0].pid, signal.SIGKILL)
    assert rank.run("print('x' * 200_000, 'last')")
    rank.process.kill()
    wait_until(lambda: not host.alive("relay"))
    assert (tmp_path / "rank.log").read_text().endswith("x last\n")
