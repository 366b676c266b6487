"""A script's global random generators, which follow either the data or the slot."""

import array
import json
import random
from typing import NotRequired, TypedDict

import numpy
import torch
import torch.distributed as dist
import xxhash

# What a seed is for, so that no two uses share one.
_READING = -1
_PASS = -2
_UPDATE = -3
_STEP = -4


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    _seed_others(seed)


def seed_host(seed: int) -> None:
    """Seed the generators that a dataset draws from. It is quick enough for every batch."""
    torch.default_generator.manual_seed(seed)
    _seed_others(seed)


def derive_seed(*words: int) -> int:
    """Mix numbers into a seed that torch accepts."""
    return xxhash.xxh64_intdigest(repr(words).encode()) >> 1


def _seed_others(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


class SavedRandomState(TypedDict):
    """Holds the generators as a commit keeps them. Stored runs have these keys."""

    of: list[int | str]
    """The script's seed and the type of its device."""

    cpu: torch.Tensor
    device: torch.Tensor | None
    python: NotRequired[tuple[int, bytes, float | None]]
    numpy: NotRequired[str]
    """As JSON, since a script may give NumPy any bit generator, and each has a state of its own shape."""


class RandomState:
    """Sets the generators, so that no two replicas draw the same numbers, and a fault changes no draw.

    Where any replica may take any pass, the generators follow the data: they are seeded for each pass from
    the number of its first sample. Otherwise each slot has streams of its own, which a commit saves. Those
    of slot 0 are the script's, so one replica draws what the script would draw by itself. In exact
    mode that lasts until the run first has another replica, and `follow_data` is called.
    """

    def __init__(self, device: torch.device, *, is_exact: bool) -> None:
        self._device = device
        self._seed = torch.initial_seed()
        self._rank = dist.get_rank()
        self._is_exact = is_exact
        self.follows_data = False
        self._initial = self.state_dict()

    def follow_data(self) -> None:
        """Follow the data from now on, if the job is in exact mode."""
        self.follows_data = self._is_exact

    def reading_seed(self, numbers: range, is_in_worker: bool) -> int | None:
        """Return the seed under which a pass's batch is read, if there is one.

        No commit can save the generators of a loader's workers, so those always follow the data.
        """
        if self.follows_data or is_in_worker:
            return derive_seed(self._seed, _READING, numbers.start, self._rank)
        return None

    def seed_step(self, step: int) -> None:
        """Give every replica the same numbers as a step begins, when a callback may choose what to train."""
        self._follow(_STEP, step)

    def seed_pass(self, numbers: range, part: int) -> None:
        if part:
            self._follow(_PASS, numbers.start, self._rank, part)
        else:
            self._follow(_PASS, numbers.start, self._rank)

    def seed_update(self, step: int) -> None:
        """Give every replica the same numbers for the update, which may add noise or round at random."""
        self._follow(_UPDATE, step)

    def _follow(self, *place: int) -> None:
        if not self.follows_data:
            return
        seed = derive_seed(self._seed, *place)
        seed_host(seed)
        if self._device.type != "cpu":
            torch.cuda.default_generators[self._device.index or 0].manual_seed(seed)

    def state_dict(self) -> SavedRandomState:
        """Return the state. It travels with each commit, so Python's words are packed into bytes."""
        version, words, gauss = random.getstate()
        on_device = None if self._device.type == "cpu" else torch.cuda.get_rng_state(self._device)
        return {
            "of": [self._seed, self._device.type],
            "cpu": torch.get_rng_state(),
            "device": on_device,
            "python": (version, array.array("I", words).tobytes(), gauss),
            "numpy": json.dumps(numpy.random.get_state(legacy=False), default=lambda value: value.tolist()),
        }

    def return_to(self, state: SavedRandomState | None, slot: int, num_batches: int) -> None:
        """Go on from a state, or with None start afresh. Slot 0 starts with the script's own streams."""
        seed = derive_seed(self._seed, slot, num_batches)
        _seed_others(seed)
        if state is None and slot == 0:
            state = self._initial
        # After a resume with other ranks, the state may be that of a rank that the script seeds otherwise.
        if state is None or state["of"] != self._initial["of"]:
            torch.manual_seed(seed)
            return
        if "python" in state:
            version, words, gauss = state["python"]
            random.setstate((version, tuple(array.array("I", words)), gauss))
            of_numpy = json.loads(state["numpy"])
            if of_numpy["bit_generator"] == numpy.random.get_state(legacy=False)["bit_generator"]:
                numpy.random.set_state(of_numpy)
        torch.set_rng_state(state["cpu"])
        if state["device"] is not None:
            torch.cuda.set_rng_state(state["device"], self._device)
