"""A checkpoint that is written from a memory copy is the one that is written without."""

import threading
import weakref

import pytest
from checkpoint_files import read_everything
from saving_rank import (
    VARIANTS,
    Model,
    check_same_with_and_without_copy,
    expected_tensors,
    save,
    saving_ranks,
)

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


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("method", ["none", "diloco", "local_sgd"])
def test_it_has_the_same_keys_and_bits_with_and_without_a_copy(new_rank, method, variant):
    check_same_with_and_without_copy(new_rank, method, variant)


@pytest.mark.titan04
@pytest.mark.parametrize("method", ["none", "diloco"])
def test_so_has_a_model_whose_weights_are_wrapped_for_quantization(new_rank, method):
    check_same_with_and_without_copy(new_rank, method, "quantized")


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
    assert not copied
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
