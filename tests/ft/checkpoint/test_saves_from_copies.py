"""A checkpoint that is written from a memory copy is the one that is written without."""

import shutil
import threading
import weakref

import pytest
import torch
from checkpoint_files import bits_of, read_everything
from saving_rank import Model, saving_ranks

from torchtitan_monarch.ft.checkpoint import contents, dcp_form
from torchtitan_monarch.ft.methods import fragment
from torchtitan_monarch.ft.protocol.replica import events as ev
from torchtitan_monarch.store import files

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def new_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(fragment, "SPAN_ELEMENTS", 512)  # A weight then lies in several spans.
    with saving_ranks(tmp_path) as make:
        yield make


@pytest.fixture
def frozen_disk(monkeypatch):
    """Yields an event that is set once a write has begun, and one that lets the write go on."""
    has_begun, may_go_on = threading.Event(), threading.Event()
    write = files.ChecksumWriter.write

    def write_later(stream, data):
        has_begun.set()
        while not may_go_on.wait(0.1):
            files.note_progress()
        return write(stream, data)

    monkeypatch.setattr(files.ChecksumWriter, "write", write_later)
    yield has_begun, may_go_on
    may_go_on.set()


def split_on_save(module, state_dict, prefix, metadata):
    """Puts a view and a new tensor in place of a weight, and derives a third from a weight that stays."""
    weight = state_dict.pop(f"{prefix}weight")
    state_dict[f"{prefix}top.weight"] = weight[8:]
    state_dict[f"{prefix}left.weight"] = weight[:, :5].contiguous()
    state_dict[f"{prefix}peak"] = state_dict[f"{prefix}bias"].abs().max()


def save(rank, *, from_copy):
    rank.begin_save(from_copy=from_copy)
    assert isinstance(rank.await_save(), ev.Published), rank.events
    assert rank.events[-1].is_from_memory == from_copy and rank.events[-1].blocked_seconds > 0
    stored = read_everything(rank.events[-1].path)
    shutil.rmtree(rank.events[-1].path)
    return stored


def expected_tensors(rank):
    """What a checkpoint is to hold, by putting the anchors into the model."""
    state = rank.state
    with state.global_weights():
        expected = {key: bits_of(value) for key, value in rank.model.state_dict().items()}
    for name, weight in rank.model.named_parameters():
        for kind, moment in rank.optimizer.state.get(weight, {}).items():
            expected[f"optimizer.state.{name}.{kind}"] = bits_of(moment)
    outer = {}
    for key, piece, live in state.method.stored_slices():
        piece.within(outer.setdefault(key, piece.empty_weight_on_host())).copy_(live)
    for piece, anchor, _ in (view for part in state.anchored for view in part.views()):
        if not torch.equal(piece.weights, anchor.to(piece.weights)):
            outer[f"outer.rank0.local.{piece.name}"] = piece.weights
    return expected | {key: bits_of(value) for key, value in outer.items()}


@pytest.mark.parametrize("variant", ["plain", "bfloat16", "unfrozen", "hooks"])
@pytest.mark.parametrize("method", ["none", "diloco", "local_sgd"])
def test_it_has_the_same_keys_and_bits_with_and_without_a_copy(new_rank, method, variant):
    model = Model().to(torch.bfloat16 if variant == "bfloat16" else torch.float32)
    if variant == "hooks":
        model.first.register_state_dict_post_hook(lambda *arguments: split_on_save(*arguments))
    rank = new_rank(method, model)
    if variant == "unfrozen":
        rank.optimizer.add_param_group({"params": model.frozen.requires_grad_(True).parameters()})
    rank.commit(1)
    own_weights = [bits_of(weight) for weight in model.parameters()]

    from_copy = save(rank, from_copy=True)
    assert from_copy == save(rank, from_copy=False)
    assert {key: value for key, value in from_copy.items() if isinstance(value, tuple)} == expected_tensors(
        rank
    )
    assert any(key.startswith("outer.rank0.local.") for key in from_copy) == (method != "none")
    assert [bits_of(weight) for weight in model.parameters()] == own_weights


def test_a_save_takes_memory_for_one_tensor_at_a_time(new_rank, monkeypatch):
    copied, assembled, most_alive = [], weakref.WeakValueDictionary(), []
    copy_to_host, assemble = contents._copy_to_host, dcp_form.HostValue.assemble

    def note_assembled(value, shape):
        tensor = assemble(value, shape)
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        if tensor.data_ptr() != value.slices[0].data_ptr():
            assembled[len(most_alive)] = tensor
            most_alive.append(len(assembled))
        return tensor

    monkeypatch.setattr(contents, "_copy_to_host", lambda live: copied.append(live) or copy_to_host(live))
    monkeypatch.setattr(dcp_form.HostValue, "assemble", note_assembled)
    rank = new_rank("diloco", Model().bfloat16())
    rank.commit(1)
    save(rank, from_copy=True)
    assert [live.data_ptr() for live in copied] == [rank.model.mask.data_ptr()]
    assert len(most_alive) > 5 and max(most_alive) == 1


def test_training_and_copies_go_on_beside_a_write_that_does_not(new_rank, frozen_disk):
    has_begun, may_go_on = frozen_disk
    rank = new_rank()
    rank.commit(1)
    expected = expected_tensors(rank)
    rank.begin_save()
    has_begun.wait()
    for step in (2, 3, 4):
        rank.commit(step)
        assert rank.sealed_part().part.name.step == step
    may_go_on.set()
    assert isinstance(rank.await_save(), ev.Published)
    assert expected.items() <= read_everything(rank.folder / "step-1").items()
    assert not rank.taker.status(5).is_held


def test_a_bit_that_flips_during_the_write_is_not_published(new_rank, frozen_disk, tmp_path):
    has_begun, may_go_on = frozen_disk
    rank = new_rank(fallback_folder=str(tmp_path / "fallback"))
    rank.commit(1)
    rank.begin_save()
    has_begun.wait()
    rank.flip_a_bit_in_copy()
    may_go_on.set()
    assert "does not match its digest" in rank.await_save().unsaved.detail
    assert not list(rank.folder.iterdir()) and not (tmp_path / "fallback").exists()
    assert not rank.taker.status(2).is_held

    # Whatever has flipped the bit may do so again, and the job must not be left without checkpoints.
    for step, is_from_memory in ((2, False), (3, True)):
        rank.commit(step)
        rank.begin_save()
        assert isinstance(rank.await_save(), ev.Published)
        assert rank.events[-1].is_from_memory == is_from_memory
