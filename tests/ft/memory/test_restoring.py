"""A rank takes and loads memory copies through real stores, in the test's own process. Its job is a fake."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from copy_stores import FakeRoster, StoreHost, wait_until
from msgspec.structs import replace
from saving_rank import Model, SavingRank

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.memory import client, restoring
from torchtitan_monarch.ft.memory.contents import list_tensors
from torchtitan_monarch.ft.memory.restoring import CopyLoader
from torchtitan_monarch.ft.memory.taken import TakenCopy
from torchtitan_monarch.ft.memory.taking import CopyTaker
from torchtitan_monarch.ft.protocol.ledger import CommitIndex
from torchtitan_monarch.ft.protocol.memory import MemorySource
from torchtitan_monarch.ft.protocol.messages import Start
from torchtitan_monarch.ft.protocol.replica.effects import OpenEpoch
from torchtitan_monarch.ft.ranks import Ranks
from torchtitan_monarch.store import rollback


@pytest.fixture
def new_host(monkeypatch):
    monkeypatch.setattr(client, "ANSWER_SECONDS", 60.0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        roster = stack.enter_context(contextlib.closing(FakeRoster()))

        def make(**keywords):
            host = StoreHost(roster, f"host{len(roster.reports)}", **keywords)
            stack.callback(host.server.close)
            return host

        yield make


def job_of(rank):
    return SimpleNamespace(
        link=SimpleNamespace(emit=rank.events.append), fault_point=lambda phase, step: None
    )


def loader_of(rank, slot=0):
    """The rank's `own_work` then says where the loader has put the replica."""

    def return_to(ledger, saved):
        rank.own_work = saved

    progress = SimpleNamespace(slot=slot, return_to=return_to)
    return CopyLoader(job_of(rank), rank._client, rank.state, progress, Ranks())


def source_of(*ranks):
    places = tuple(rank._host.place_of(rank.sealed_part().part) for rank in ranks)
    name = places[0].part.name
    return MemorySource(name.commit_index, name.step, (places,))


def values_of(rank):
    return [flat.tolist() for flat in list_tensors(rank.state).flats]


@pytest.mark.parametrize("method", ["none", "diloco"])
def test_a_bad_part_is_dropped_and_another_hosts_is_read(new_host, tmp_path, monkeypatch, method):
    monkeypatch.setattr(restoring, "_WINDOW_BYTES", 4096)
    ranks = []
    for _ in range(2):
        ranks.append(SavingRank(tmp_path, new_host(), method))
        ranks[-1].commit(1)
    rank, peer = ranks
    source = source_of(peer, rank)
    rank.train()

    sound = loader_of(rank).load(source)
    assert sound == ("", True, 0) and values_of(rank) == values_of(peer) and not rank.events

    rank.flip_a_bit_in_copy()
    load = loader_of(rank).load(source)
    assert not load.problem and load.remote_bytes == len(peer.sealed_part().memory) > 3 * 4096
    assert values_of(rank) == values_of(peer) and rank.state.ledger == peer.state.ledger
    assert "does not match its digest" in rank.events[0].detail
    assert not rank._host.server.store.buffers.sealed(is_own=True)

    peer.flip_a_bit_in_copy()
    load = loader_of(rank).load(source)
    assert "does not match its digest" in load.problem and load.has_written and rank.state.ledger is None
    assert not peer._host.server.store.buffers.sealed(is_own=True)


def test_only_the_slot_that_took_a_copy_goes_on_with_its_own_work(new_host, tmp_path):
    taker, rank = SavingRank(tmp_path, new_host()), SavingRank(tmp_path, new_host())
    taker.optimizer.add_param_group({"params": taker.model.frozen.requires_grad_(True).parameters()})
    taker.commit(1)

    assert not loader_of(rank, slot=0).load(source_of(taker)).problem
    assert rank.model.frozen.weight.requires_grad and rank.own_work.num_steps == 1
    assert values_of(rank) == values_of(taker)

    assert not loader_of(rank, slot=1).load(source_of(taker)).problem
    assert rank.own_work is None and values_of(rank) != values_of(taker)
    taker.state.restore_committed_weights()
    assert values_of(rank) == values_of(taker)


class Remembering(Model):
    def __init__(self, remembered):
        super().__init__()
        self.remembered = remembered

    def get_extra_state(self):
        return self.remembered

    def set_extra_state(self, remembered):
        self.remembered = remembered


def test_a_copy_has_what_a_checkpoint_has_besides_weights_and_moments(new_host, tmp_path):
    taker = SavingRank(tmp_path, new_host(), model=Remembering({"count": 7, "peak": torch.tensor(2.5)}))
    taker.model.mask[0] = 3.0
    taker.optimizer.state[taker.model.first.bias]["count"] = 5
    taker.commit(1)
    rank = SavingRank(tmp_path, new_host(), model=Remembering({}))
    assert not loader_of(rank).load(source_of(taker)).problem and not rank.events
    assert rank.model.remembered == {"count": 7, "peak": 2.5}
    assert rank.model.mask.tolist() == [3.0, -torch.inf, -torch.inf]
    assert rank.optimizer.state[rank.model.first.bias]["count"] == 5

    # No other object is loaded from another host's bytes, and none fails a replica.
    for step, unloadable in ((2, SimpleNamespace()), (3, lambda: None)):
        taker.model.remembered = unloadable
        taker.commit(step)
        assert not loader_of(rank).load(source_of(taker)).problem
        assert "extra state of the model" in rank.events.pop().detail


def test_an_urgent_copy_spares_a_held_copy_that_is_still_on_its_way(new_host, tmp_path, monkeypatch):
    rank = SavingRank(tmp_path, new_host())
    rank.commit(1)
    # A GPU's copy is sealed later, by another thread. Here it is sealed only when it is waited for.
    seal, seals = TakenCopy.seal, []
    with monkeypatch.context() as patch:
        patch.setattr(TakenCopy, "seal", lambda *arguments: seals.append(arguments))
        rank.commit(2)
    held = rank.taker.hold()
    held.wait = lambda: seal(*seals.pop())
    rank.train()
    rank.taker.take(replace(rank.state.ledger.commit, commit_index=CommitIndex(1, 3), step=3), is_urgent=True)
    assert held.verify()


def test_another_model_or_a_pending_rollback_refuses_the_copy_and_changes_nothing(new_host, tmp_path):
    taker = SavingRank(tmp_path, new_host())
    taker.commit(1)
    other = SavingRank(tmp_path, new_host(), model=Model().double())
    load = loader_of(other).load(source_of(taker))
    assert "other tensors" in load.problem and not load.has_written

    rank = SavingRank(tmp_path, new_host())
    before = values_of(rank)
    rollback.order(rank.config, 0, ())
    rank.checkpointer._ctx.rules.can_restart = False  # It then waits for the folder, however busy the host.
    order = OpenEpoch(1, Start(epoch=2, members=(), memory=source_of(taker)), "roster")
    opened = rank.checkpointer.open_epoch(order, loader_of(rank).load)
    assert opened.commit is None and "rolled back to step 0" in opened.problem and not opened.has_written
    assert opened.problem in rank.events[-1].detail and values_of(rank) == before


def test_a_rank_that_has_no_room_or_loses_its_store_says_so_once_and_trains_on(new_host, tmp_path):
    with pytest.raises(ConfigError, match="cgroup /fake"):
        SavingRank(tmp_path, new_host(limit_bytes=1000))

    rank = SavingRank(tmp_path, new_host())
    taker = CopyTaker(job_of(rank), new_host(limit_bytes=1000).attach().client, rank.state, None, Ranks())
    taker.start(rank.checkpointer.plan_spill, is_required=False)
    assert [taker.agree([taker.status(step)]) for step in (1, 2)] == ["unable", "unable"]
    assert ["cgroup /fake" in event.detail for event in rank.events] == [True]

    rank.events.clear()
    rank._host.server.close()
    wait_until(lambda: rank._client.problem)
    for step in (1, 2):
        rank.commit(step)
    assert ["store is gone" in event.detail for event in rank.events] == [True] and not rank.taker.hold()


def test_a_state_that_is_not_finite_or_is_corrupt_never_replaces_the_settled_copy(new_host, tmp_path):
    rank = SavingRank(tmp_path, new_host())
    rank.commit(1)
    wait_until(lambda: rank.taker.status(1).last == "settled")
    rank.taker.agree([rank.taker.status(1)])
    anchor = rank.state.anchored[0].shared_buffers()[0]
    anchor.view(torch.uint8)[0] ^= 1
    rank.taker.take(rank.state.ledger.commit, is_urgent=False)
    assert rank.taker.hold() is None

    rank.optimizer.state[rank.model.first.weight]["exp_avg"][0, 0] = torch.nan
    for step in (2, 3, 4):
        rank.commit(step)
    assert [held.part.name.step for held in rank._host.server.store.buffers.sealed(is_own=True)] == [1]
    assert ["not finite" in event.detail for event in rank.events] == [True]
