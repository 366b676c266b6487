"""This rank's shards of the model, and the device's streams."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from torchtitan_monarch.errors import ConfigError


def shard_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that holds this rank's elements.

    A quantized layer may wrap its weight in a tensor that has no memory, and so no address, of its own.
    """
    with torch.no_grad():
        shard = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    # Other wrappers must stay, as does the one that makes a gradient's reader wait for its collective.
    if hasattr(shard, "fsdp_pre_all_gather") and hasattr(shard, "__tensor_flatten__"):
        for name in shard.__tensor_flatten__()[0]:
            inner = getattr(shard, name)
            if (inner.shape, inner.dtype) == (shard.shape, shard.dtype):
                return shard_of(inner)
    return shard


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view of this rank's shard. `state_dict()` would be a collective, and may copy."""
    return shard_of(tensor).detach().view(-1)  # Any operation on a DTensor takes several times as long.


def reshard(model_parts: Sequence[nn.Module]) -> None:
    """Drop FSDP's gathered weights, which outlive a forward pass with no backward."""
    for part in model_parts:
        for module in part.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def synchronize(device: torch.device) -> None:
    """Wait for the work that this thread's stream has queued."""
    if device.type != "cpu":
        torch.cuda.current_stream(device).synchronize()


class QueuedWork:
    """The training thread puts work on the device in this context, and another thread waits for it."""

    def __init__(self, device: torch.device) -> None:
        count = 0 if device.type == "cpu" else 2
        self._events = [torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(count)]

    def begin(self) -> None:
        if self._events:
            self._events[0].record()

    def end(self) -> None:
        if self._events:
            self._events[1].record()

    def __enter__(self) -> None:
        self.begin()

    def __exit__(self, *exception: object) -> None:
        self.end()

    def is_done(self) -> bool:
        return not self._events or self._events[1].query()

    def wait(self) -> float:
        """Wait for the work, and return the seconds that it took on a GPU."""
        if not self._events:
            return 0.0
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1]) / 1000


class HostCopy:
    """A copy of a tensor in host memory. Reading it waits for the copy, and not for work queued later."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True, copy=True)
        self._event = None if tensor.is_cpu else torch.cuda.current_stream(tensor.device).record_event()

    def tensor(self) -> torch.Tensor:
        if self._event is not None:
            self._event.synchronize()
        return self._copy

    def value(self) -> float:
        return float(self.tensor())


class SideStream:
    """A side stream runs device work beside training. On a CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None if device.type == "cpu" else torch.cuda.Stream(device)

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """Run the block on the stream, and wait at its end for the device to finish."""
        with contextlib.ExitStack() as stack:
            if self._stream is not None:
                torch.cuda.set_device(self._device)
                stack.enter_context(torch.cuda.stream(self._stream))
                stack.callback(self._stream.synchronize)
            yield


def _is_finite(tensor: torch.Tensor) -> bool:
    return bool(shard_of(tensor).float().isfinite().all())


class ModelTensors:
    """A sync treats a model's tensors as trained, averaged or copied. Tied weights appear once."""

    def __init__(self, model_parts: Sequence[nn.Module], canonical_name: Callable[[str], str]) -> None:
        reshard(model_parts)
        self.trained: dict[str, torch.Tensor] = {}
        self.averaged: dict[str, torch.Tensor] = {}
        """Buffers that training changes, such as an MoE router's bias."""
        self.copied: dict[str, torch.Tensor] = {}
        """Frozen weights and counters, which only a joiner needs."""
        self.unbounded: dict[str, torch.Tensor] = {}
        """Buffers that start with infinities, such as masks. No sync has them, for lack of a delta."""

        for part in model_parts:
            for name, parameter in part.named_parameters():
                kind = self.trained if parameter.requires_grad else self.copied
                kind[canonical_name(name)] = parameter
            persistent = set(map(canonical_name, part.state_dict()))
            for name, buffer in part.named_buffers():
                name = canonical_name(name)
                if name in persistent and _is_finite(buffer):
                    kind = self.averaged if buffer.is_floating_point() else self.copied
                    kind[name] = buffer
                elif name in persistent and buffer.is_contiguous():
                    self.unbounded[name] = buffer
        for name, tensor in (self.trained | self.averaged | self.copied).items():
            try:
                local(tensor)
            except RuntimeError as error:
                raise ConfigError(f"{name} is not contiguous, so it cannot be healed in place.") from error

    @property
    def device(self) -> torch.device:
        """The weights' device. With FSDP's CPU offload that is the CPU, although the passes run on a GPU."""
        return next(iter((self.trained | self.copied).values())).device

    @property
    def frozen(self) -> dict[str, torch.Tensor]:
        """The weights that were frozen at the start."""
        return {name: tensor for name, tensor in self.copied.items() if isinstance(tensor, nn.Parameter)}
