"""A model's buffers around a pass that must leave no trace."""

import contextlib
from collections.abc import Iterator

import torch

from torchtitan_monarch.adapters.pytorch.shims import canonical_name
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.state import tensors


class BufferGuard:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        state = tensors.ModelTensors([model], canonical_name)
        everything = (state.averaged | state.copied).items()
        self._buffers = {name: each for name, each in everything if not isinstance(each, torch.nn.Parameter)}

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        saved = [tensors.local(buffer).clone() for buffer in self._buffers.values()]
        yield
        tensors.reshard([self._model])
        present = set(map(id, self._model.buffers()))
        for (name, buffer), values in zip(self._buffers.items(), saved, strict=True):
            if id(buffer) not in present:
                raise ConfigError(
                    f"The model replaces its buffer {name} with a new tensor, which would not be synced. "
                    "Change it in place, as with copy_, or register it with persistent=False."
                )
            tensors.local(buffer).copy_(values)
