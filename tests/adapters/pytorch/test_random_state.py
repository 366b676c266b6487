"""A commit keeps a script's NumPy generator, of whichever kind the script has made it."""

import numpy
import pytest
import torch

from torchtitan_monarch.adapters.pytorch.random_state import RandomState


@pytest.fixture
def generators(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    original = numpy.random.get_bit_generator()
    yield lambda: RandomState(torch.device("cpu"), is_exact=False)
    numpy.random.set_bit_generator(original)


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "Philox", "SFC64"])
def test_the_draws_go_on_from_a_saved_state(generators, kind):
    numpy.random.set_bit_generator(getattr(numpy.random, kind)(7))
    state = generators()
    numpy.random.randn(3)  # An odd number, so that one more is cached.
    saved = state.state_dict()
    expected = numpy.random.randn(4).tolist()
    state.return_to(saved, slot=0, num_batches=3)
    assert numpy.random.randn(4).tolist() == expected


def test_a_generator_of_another_kind_than_the_saved_one_is_seeded(generators):
    state = generators()
    saved = state.state_dict()
    draws = []
    for seed in (1, 2):
        numpy.random.set_bit_generator(numpy.random.PCG64(seed))
        state.return_to(saved, slot=0, num_batches=3)
        draws.append(numpy.random.rand())
    assert draws[0] == draws[1]
