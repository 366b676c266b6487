"""A group is aborted once, whatever else is going on. The backend is a fake, as `fake_nccl` describes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import fake_nccl
import pytest
import torch

from torchtitan_monarch.ft.replica.group import ReplicaGroup
from torchtitan_monarch.ft.replica.rendezvous import open_store


@pytest.fixture
def script(monkeypatch):
    script = fake_nccl.Script()
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", fake_nccl.backend_class(script), raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return script


@pytest.fixture
def group(script):
    return ReplicaGroup("test", "nccl", 45)


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def connect(group):
    store = open_store("127.0.0.1")
    group.connect(f"127.0.0.1:{store.port}", 0, 0, 2)


def finish_aborts(script):
    script.may_leave["abort"].set()
    for thread in threading.enumerate():
        if thread.name == "abort":
            thread.join()


def test_the_connect_is_bounded_by_the_collective_timeout(script, group):
    connect(group)
    script.peers_have_reduced = True
    group.all_reduce(torch.ones(1))
    assert script.timeout == timedelta(seconds=45) and script.num_aborts == 0


@pytest.mark.parametrize("call", ["allreduce", "is_completed"])
def test_aborts_during_a_call_reach_the_backend_once_and_after_that_call(script, group, pool, call):
    connect(group)
    script.may_leave[call].clear()
    script.may_leave["abort"].clear()
    reducing = pool.submit(group.all_reduce, torch.ones(1))
    assert script.entered[call].wait(60)
    group.abort()
    group.abort()
    # This gives a wrong abort its chance. A right one cannot come yet.
    assert not script.entered["abort"].wait(0.2)
    script.may_leave[call].set()
    # The reduce ends although the abort hangs.
    with pytest.raises(RuntimeError, match="was aborted"):
        reducing.result(30)
    finish_aborts(script)
    assert (script.num_aborts, script.misuses) == (1, [])


def test_a_work_keeps_its_backend_and_is_not_waited_for_after_an_abort(script, group):
    connect(group)
    waited_for = [group.begin_all_reduce(torch.ones(1))]
    dropped = [group.begin_all_reduce(torch.ones(1))]
    script.may_leave["abort"].clear()
    group.abort()
    assert script.entered["abort"].wait(60)
    with pytest.raises(RuntimeError, match="was aborted"):
        group.finish(waited_for)
    finish_aborts(script)
    assert script.backend() is not None
    dropped.clear()
    assert script.backend() is None
    assert (script.num_aborts, script.misuses) == (1, [])


def test_an_abort_during_the_connect_follows_it(script, group, pool):
    script.may_leave["connect"].clear()
    connecting = pool.submit(connect, group)
    assert script.entered["connect"].wait(60)
    group.abort()
    script.may_leave["connect"].set()
    connecting.result(60)
    finish_aborts(script)
    with pytest.raises(RuntimeError, match="was aborted"):
        group.all_reduce(torch.ones(1))
    assert (script.num_aborts, script.misuses) == (1, [])
