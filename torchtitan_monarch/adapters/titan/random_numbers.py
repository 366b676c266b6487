"""Seeds torch's generators, so that a step draws the same numbers whenever and wherever it is computed."""

import torch
import xxhash


class Generators:
    """Stands for the CPU's generator and the device's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seed = torch.initial_seed()
        """TorchTitan gives some ranks of a replica seeds of their own."""

    def seed(self, *words: int | str) -> None:
        seed = xxhash.xxh64_intdigest(" ".join(map(str, (self._seed, *words))).encode()) >> 1
        # `torch.manual_seed` would also record a stack trace for each kind of device that is absent.
        torch.default_generator.manual_seed(seed)
        if self._device.type != "cpu":
            torch.cuda.manual_seed(seed)

    def state(self) -> list[list[int]]:
        """Return a value that changes whenever a number is drawn."""
        states = [torch.get_rng_state()]
        if self._device.type != "cpu":
            states.append(torch.cuda.get_rng_state(self._device))
        return [state.tolist() for state in states]
