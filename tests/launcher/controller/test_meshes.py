"""Monarch does not fail a call to an agent that has died, so the controller's handle must."""

import threading
from types import SimpleNamespace

import pytest

from torchtitan_monarch.background import in_background
from torchtitan_monarch.launcher.controller.meshes import HostAgent
from torchtitan_monarch.launcher.schedulers.base import LeasedHost


class FakeSpawners:
    """Stands for the pool and its one spawner. The first agent answers no call before `timeout` is set."""

    def __init__(self):
        self.is_called = threading.Event()
        self.timeout = threading.Event()

    def take(self, name):
        return self

    def stop(self, name, spawner):
        pass

    def ask(self, method, name, *arguments, seconds):
        if method == "call" and name.endswith("a0"):
            self.is_called.set()
            self.timeout.wait()
            raise TimeoutError
        return [name]


@pytest.fixture
def dead_agent():
    spawners = FakeSpawners()
    agent = HostAgent(LeasedHost("lease", "", "node"), spawners, SimpleNamespace(id="job", token=""), "")
    agent.on_newest_spawner()
    yield agent, spawners
    spawners.timeout.set()


def test_a_call_to_a_dead_agent_goes_to_its_successor(dead_agent):
    agent, spawners = dead_agent
    checked = in_background("check", agent.check)
    spawners.is_called.wait()
    agent.restart()
    assert checked.result() == "leasea1"


def test_with_no_successor_the_call_times_out(dead_agent):
    agent, spawners = dead_agent
    spawners.timeout.set()
    with pytest.raises(TimeoutError):
        agent.kill([], dumps_stacks=False)
