"""Host offload changes no bit, and keeps the merge off the training thread. On a CPU, each move is a copy."""

import threading

import pytest
import torch
from offload_check import check, new_part, share_among, sync, train, use_small_spans

from torchtitan_monarch.ft.methods import offload
from torchtitan_monarch.ft.methods.diloco import outer_step
from torchtitan_monarch.ft.methods.fragment import Fragment
from torchtitan_monarch.ft.methods.offload import OffloadedFragment
from torchtitan_monarch.ft.protocol.outer_rule import FIXED_DEFAULTS

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_spans(monkeypatch):
    use_small_spans(monkeypatch)


@pytest.mark.parametrize(
    ("dtype", "delta_dtype", "num_spilled_spans"),
    [(torch.float32, "bfloat16", 1), (torch.bfloat16, "float32", 0), (torch.float32, "int8", None)],
)
def test_every_kind_of_sync_gives_a_resident_fragments_bits(dtype, delta_dtype, num_spilled_spans):
    check(CPU, dtype, delta_dtype, num_spilled_spans)


def test_a_commit_does_not_wait_for_the_merge_and_a_reader_does():
    part, weights = new_part(OffloadedFragment, CPU)
    train(weights, 0)
    before = part.digest()
    part.take_update()
    average = part.reduce(share_among(2), has_update=True)
    assert part.digest() == before  # The rehearsal has changed no state.

    may_merge = threading.Event()

    def held_merge(update, sgd):
        assert threading.current_thread() is not threading.main_thread()
        may_merge.wait()
        outer_step(update, sgd)

    part._merge = held_merge
    average.apply(FIXED_DEFAULTS, keep_progress=True)
    assert part.merged_digest not in (None, before)
    threading.Timer(0.05, may_merge.set).start()
    assert part.digest() == part.merged_digest


def test_a_reduce_that_was_left_behind_spoils_no_later_one():
    results = []
    for kind in (Fragment, OffloadedFragment):
        part, weights = new_part(kind, CPU)
        train(weights, 0)
        part.take_update()
        average = part.reduce(share_among(2), has_update=True)
        part.reduce(share_among(3, factor=4, is_abandoned=lambda: True), has_update=True)
        average.apply(FIXED_DEFAULTS, keep_progress=True)
        results.append((part.digest(), torch.cat(weights).tolist()))
    assert results[0] == results[1]


def test_an_early_check_finds_a_flipped_bit_and_serves_only_its_offer():
    part, weights = new_part(OffloadedFragment, CPU)
    sync(part, weights, "usual", 0)
    sound = part.merged_digest
    byte = part.block().groups[1][0].view(torch.uint8)[:1]
    byte ^= 1
    part.begin_early_check()
    part.take_update()
    assert not part.has_digest(sound)
    byte ^= 1
    assert part.has_digest(sound)


def test_a_warm_up_on_the_stand_in_is_short_and_changes_no_later_sync(monkeypatch):
    monkeypatch.setattr(offload, "_STAND_IN_ELEMENTS", 16)
    results = []
    for kind in (Fragment, OffloadedFragment):
        part, weights = new_part(kind, CPU)
        if kind is OffloadedFragment:
            small = part.stand_in()
            assert max(view.piece.count for view in small.views()) < 32
            small.take_update()
            average = small.reduce(share_among(1), has_update=True)
            for keep_progress in (True, False):
                average.apply(FIXED_DEFAULTS, keep_progress=keep_progress)
        sync(part, weights, "usual", 0)
        results.append((part.digest(), torch.cat(weights).tolist()))
    assert results[0] == results[1]


def test_by_default_only_a_large_model_with_a_delay_and_room_on_the_host_is_offloaded(monkeypatch):
    monkeypatch.setattr(offload.host_memory, "bytes_for_each_gpu", lambda: 128 << 30)
    assert offload.is_worthwhile(1_236_000_000, round_steps=20, delay_steps=2)
    assert not offload.is_worthwhile(100_000_000, round_steps=20, delay_steps=2)
    assert not offload.is_worthwhile(1_236_000_000, round_steps=20, delay_steps=0)
    assert not offload.is_worthwhile(1_236_000_000, round_steps=4, delay_steps=1)
    assert not offload.is_worthwhile(4_000_000_000, round_steps=20, delay_steps=2)
