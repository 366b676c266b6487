"""The small values that a memory copy keeps, and that are in neither its tensors nor its record."""

import contextlib
import functools
import io
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import nn

T = TypeVar("T")

_Numbers = dict[str, dict[str, float]]
"""By a weight's name, the plain numbers in its optimizer's state."""


class Extras:
    """Extras let a replica that goes on from a memory copy do just what its predecessor would have done.

    Each is made of tensors and plain values. Nothing else is loaded, since the bytes may come from another
    host. The training thread makes all calls, in the same order on every rank.
    """

    def __init__(self) -> None:
        self._readers: dict[str, Callable[[], object]] = {}
        self._writers: dict[str, Callable[[bytes, torch.device], None]] = {}

    def keep(self, name: str, read: Callable[[], T], write: Callable[[T], object]) -> None:
        """Have each copy keep what `read` returns, for `write`. The name may be shown to the user."""

        def load(encoded: bytes, device: torch.device) -> None:
            def place(storage: torch.UntypedStorage, location: str) -> object:
                return storage if location == "cpu" else storage.to(device=device)

            write(torch.load(io.BytesIO(encoded), map_location=place, weights_only=True))  # type: ignore[arg-type]

        self._readers[name] = read
        self._writers[name] = load

    def keep_of_model(self, model_parts: Sequence[nn.Module]) -> None:
        """Keep what each module adds to its `state_dict()` through `get_extra_state`."""
        for number, part in enumerate(model_parts):
            for path, module in part.named_modules():
                if type(module).get_extra_state is not nn.Module.get_extra_state:
                    owner = f"the module {path}" if path else "the model"
                    stage = f" in stage {number}" if number else ""
                    self.keep(
                        f"extra state of {owner}{stage}", module.get_extra_state, module.set_extra_state
                    )

    def keep_of_optimizers(
        self, optimizers: Sequence[torch.optim.Optimizer], weights: Mapping[str, torch.Tensor]
    ) -> None:
        """Keep the state that is no tensor, such as the count of steps in a recipe's own optimizer."""

        def read(optimizer: torch.optim.Optimizer) -> _Numbers:
            numbers: _Numbers = {}
            for name, weight in weights.items():
                for key, value in optimizer.state.get(weight, {}).items():
                    if type(value) in (int, float, bool):
                        numbers.setdefault(name, {})[key] = value
            return numbers

        def write(optimizer: torch.optim.Optimizer, numbers: _Numbers) -> None:
            for name, values in numbers.items():
                optimizer.state[weights[name]].update(values)

        for number, each in enumerate(optimizers):
            self.keep(
                f"counters of optimizer {number}",
                functools.partial(read, each),
                functools.partial(write, each),
            )

    def encode(self) -> dict[str, bytes]:
        """Return the present values. One that cannot be read must not end the replica, so it is left out."""
        encoded = {}
        for name, read in self._readers.items():
            with contextlib.suppress(Exception):
                buffer = io.BytesIO()
                torch.save(read(), buffer)
                encoded[name] = buffer.getvalue()
        return encoded

    def load(self, encoded: Mapping[str, bytes], device: torch.device) -> list[str]:
        """Put the values back, and return the names of those that stay as they are."""
        missing = []
        for name, write in self._writers.items():
            try:
                write(encoded[name], device)
            except Exception:
                missing.append(name)
        return missing
