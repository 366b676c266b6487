"""The registry of a torchrun job's processes, which a later launch reads."""

from torchtitan_monarch.ft.roster.link.wire import Peer
from torchtitan_monarch.launcher.torchrun.peers import ProcessRegistry

PEER = Peer(name="n", slot=1, beacon="h:1")


def test_an_entry_keeps_its_bytes_and_counts_only_in_its_own_run(tmp_path):
    registry = ProcessRegistry(str(tmp_path), "r")
    assert registry.register(PEER) == 0
    stored = (tmp_path / "replicas" / "replica-1.0.json").read_text()
    assert stored == '{"type":"Peer","name":"n","slot":1,"beacon":"h:1","run":"r"}'
    assert registry.peers() == (PEER,)
    assert ProcessRegistry(str(tmp_path), "a copy").peers() == ()


def test_an_attempt_has_ended_once_it_or_its_job_has_said_so(tmp_path):
    registry = ProcessRegistry(str(tmp_path), "r")
    assert [registry.register(PEER), registry.register(PEER)] == [0, 1]
    registry.record_end(slot=1, attempt=1, closed_epoch=2)
    assert sorted(peer.has_ended for peer in registry.peers(last_epoch=3)) == [False, True]
    assert [peer.has_ended for peer in registry.peers(last_epoch=2)] == [True, True]
