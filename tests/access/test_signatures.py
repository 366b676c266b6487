"""The Lighthouse and torch's collectives serve anyone, so what travels through them is signed."""

import contextlib
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch.distributed import distributed_c10d
from torchft.coordination import LighthouseClient

from torchtitan_monarch import background, net
from torchtitan_monarch.ft.lighthouse import Lighthouse
from torchtitan_monarch.ft.patches import signed_pickles
from torchtitan_monarch.ft.protocol.ledger import Member
from torchtitan_monarch.ft.protocol.messages import Ballot
from torchtitan_monarch.ft.replica.driver import LighthouseSession

PATIENCE = timedelta(seconds=120)


@pytest.fixture
def lighthouse():
    server = Lighthouse(net.LOOPBACK)
    yield server
    server.close()


def meet(url, secret, slot, name, data):
    """A replica shares a quorum with a stranger of that name, and leaves.

    Returns the slots that the replica has counted, and the replica's entry as the stranger read it.
    """
    replica, stranger = (
        LighthouseSession(url, secret, lambda _: None),
        LighthouseClient(url.split("#")[0], PATIENCE),
    )
    counted, is_over = set(), threading.Event()

    def keep_asking():
        while not is_over.wait(0.01):
            counted.update(
                each.member.slot for each in replica.ask(Ballot(member=Member(slot, 0), job="job"))
            )

    def keep_beating():
        while not is_over.wait(0.05):
            stranger.heartbeat(name, PATIENCE)

    with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as stack:
        stack.callback(is_over.set)
        work = [pool.submit(keep_asking), pool.submit(keep_beating)]
        members = {}
        while not {name, replica._id} <= members.keys():
            members = {
                each.replica_id: each for each in stranger.quorum(name, PATIENCE, data=data).participants
            }
    replica.leave()
    assert not any(each.exception() for each in work)
    return counted, members[replica._id]


def test_a_ballot_counts_only_from_its_sender_at_its_own_url(lighthouse, monkeypatch):
    warnings = []
    monkeypatch.setattr(background, "on_warning", warnings.append)
    url = lighthouse.new_url()
    counted, read = meet(url, "secret", 0, "stranger", {"signature": 2, "ballot1": [1]})
    assert counted == {0}

    assert meet(url, "secret", 1, read.replica_id, read.data)[0] == {0, 1}, "this is only a late ballot"
    assert meet(url, "secret", 1, "stranger", read.data)[0] == {1}
    assert meet(url, "another job's", 1, read.replica_id, read.data)[0] == {1}
    assert meet(lighthouse.new_url(), "secret", 1, read.replica_id, read.data)[0] == {1}
    assert meet(url, "secret", 1, "stranger", dict.fromkeys(read.data, "é"))[0] == {1}
    assert "not signed with this job's secret" in warnings[0]


def test_a_ballot_that_is_no_json_only_fails_the_answers_that_hold_it(lighthouse, monkeypatch, caplog):
    dumps = json.dumps  # TorchFT's client calls it.
    monkeypatch.setattr(json, "dumps", lambda data: "no JSON" if "raw" in data else dumps(data))
    replica = LighthouseSession(lighthouse.url, "secret", lambda _: None)
    stranger, is_over = LighthouseClient(lighthouse.url, PATIENCE), threading.Event()
    own = Ballot(member=Member(0, 0), job="job")

    def keep_asking():
        while not is_over.is_set():
            with contextlib.suppress(RuntimeError, TimeoutError):
                stranger.quorum("stranger", timedelta(seconds=0.2), data={"raw": 1})

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        stack.callback(is_over.set)
        pool.submit(keep_asking)
        for _ in range(3):
            while replica.ask(own) is not None:
                pass
    while (answer := replica.ask(own)) is None:
        pass
    replica.leave()
    assert answer == (own,) and caplog.text.count("Lost the Lighthouse") == 1


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a stranger's pickle was loaded",)


def test_a_rank_loads_only_the_pickles_of_its_own_job(monkeypatch):
    for name in ("_pickler", "_unpickler"):
        monkeypatch.setattr(distributed_c10d, name, getattr(distributed_c10d, name))

    def send(value):
        return distributed_c10d._object_to_tensor(value, torch.device("cpu"), None)

    plain = send(Trap())
    assert bytes(plain[0]) == pickle.dumps(Trap())
    signed_pickles.install("another job's")
    foreign = send(Trap())
    signed_pickles.install("secret")
    assert distributed_c10d._tensor_to_object(*send({"step": 7}), None) == {"step": 7}
    for message in (plain, foreign):
        with pytest.raises(RuntimeError, match="not signed"):
            distributed_c10d._tensor_to_object(*message, None)
