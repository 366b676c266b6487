"""A script's global random generators. They differ in each slot, and torch's go on after a resume."""

import random
from typing import TypedDict

import numpy
import torch
import xxhash


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    _seed_others(seed)


def derive_seed(*words: int) -> int:
    """Mix numbers into a seed that torch accepts."""
    return xxhash.xxh64_intdigest(repr(words).encode()) >> 1


def _seed_others(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


class SavedRandomState(TypedDict):
    """Holds torch's generators as a commit keeps them. Stored runs have these keys."""

    of: list[int | str]
    """The script's seed and the type of its device."""

    cpu: torch.Tensor
    device: torch.Tensor | None


class RandomState:
    """Saves and restores the generators, so that no two replicas draw the same numbers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seed = torch.initial_seed()
        self._initial = self.state_dict()
        self._initial_python = random.getstate()
        self._initial_numpy = numpy.random.get_state()

    def state_dict(self) -> SavedRandomState:
        """Return torch's state. It travels with each commit, so Python's and NumPy's states are left out."""
        on_device = None if self._device.type == "cpu" else torch.cuda.get_rng_state(self._device)
        return {"of": [self._seed, self._device.type], "cpu": torch.get_rng_state(), "device": on_device}

    def return_to(self, state: SavedRandomState | None, slot: int, num_batches: int) -> None:
        """Go on from a state, or with None start afresh. Slot 0 starts with the script's own streams."""
        seed = derive_seed(self._seed, slot, num_batches)
        _seed_others(seed)
        if state is None and slot == 0:
            state = self._initial
            random.setstate(self._initial_python)
            numpy.random.set_state(self._initial_numpy)
        # After a resume with other ranks, the state may be that of a rank that the script seeds otherwise.
        if state is None or state["of"] != self._initial["of"]:
            torch.manual_seed(seed)
            return
        torch.set_rng_state(state["cpu"])
        if state["device"] is not None:
            torch.cuda.set_rng_state(state["device"], self._device)
