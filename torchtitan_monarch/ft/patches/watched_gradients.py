"""Makes a gradient count as changed once anything has taken its memory by a way that torch does not count.

Why: a gradient that changes after its all-reduce has begun spoils the sum. Torch counts changes in place, but
not those made through `.data` or a DTensor's `to_local()`, and comparing values would cost a pass over all.

Remove when such changes raise a tensor's version.
"""

import functools

import torch
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor


def watch(gradient: torch.Tensor) -> None:
    """Until `unwatch`, have the first use of `.data` or `to_local` raise the tensor's version."""
    gradient.__class__ = _watched_class(type(gradient))


def unwatch(gradient: torch.Tensor) -> None:
    gradient.__class__ = getattr(gradient, "unwatched_class", type(gradient))


@functools.cache
def _watched_class(base: type[torch.Tensor]) -> type[torch.Tensor]:
    def get_data(tensor: torch.Tensor) -> torch.Tensor:
        unwatch(tensor)
        increment_version(tensor)
        return tensor.data

    def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
        unwatch(tensor)
        increment_version(tensor)
        tensor.data = data

    def to_local(tensor: DTensor, **options: object) -> torch.Tensor:
        unwatch(tensor)
        increment_version(tensor)
        return tensor.to_local(**options)  # type: ignore[arg-type]

    members: dict[str, object] = {
        "__slots__": (),
        "unwatched_class": base,
        "data": property(get_data, set_data),
    }
    if issubclass(base, DTensor):
        members["to_local"] = to_local
    elif base is torch.Tensor:  # Or the results of its operations would be of the new class too.
        members["__torch_function__"] = torch._C._disabled_torch_function_impl
    return type(base.__name__, (base,), members)
