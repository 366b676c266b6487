"""Which of a rank's live tensors a memory copy holds, and what may change each of them next."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from torchtitan_monarch.ft.memory.layout import CopyLayout, lay_out
from torchtitan_monarch.ft.methods.fragment import Fragment
from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.state import tensors

_INNER = "inner"
_OWN = "own"

Role = Literal["buffer", "weight", "moment", "anchor"]
"""A forward pass may change a `buffer`, and a script's own code a `weight`. Only the optimizer's step
changes a `moment`, and only a commit changes an `anchor`, which stands for any outer state."""


@dataclass(frozen=True)
class LiveTensors:
    """These are flat views of all that a checkpoint of the commit would hold, each in its section."""

    flats: list[torch.Tensor]
    sections: list[str]

    @property
    def signature(self) -> object:
        """Equal signatures have the same `CopyPlan`."""
        return self.sections, [(flat.nbytes, flat.dtype, flat.is_cpu) for flat in self.flats]


def list_tensors(state: SharedState) -> LiveTensors:
    """List the tensors anew, since a load or an optimizer may have replaced some. This waits for nothing."""
    listed: list[tuple[torch.Tensor, str]] = []
    for part in (*state.parts, *state.unsynced):
        if isinstance(part, Fragment):
            listed += [(flat, part.name) for flat in part.shared_buffers()]
        else:
            # Each replica counts its own passes, so a counter is no part of the part's digest.
            flats = (flat for group in part.block().groups for flat in group)
            listed += [(flat, _OWN if flat.dtype == torch.int64 else part.name) for flat in flats]
    for private in state.method.private_state:
        listed += [(flat, _INNER) for group in private.block().groups for flat in group]
    listed += [(flat, _OWN) for flat in _own_work(state)]
    listed = [(flat, section) for flat, section in listed if flat.numel()]
    return LiveTensors([flat for flat, _ in listed], [section for _, section in listed])


def _own_work(state: SharedState) -> list[torch.Tensor]:
    """Return what no block has: weights beside their anchors, masks, and the newest weights' moments."""
    weights = state.model.averaged
    if state.method.private_state:  # An unfrozen weight is among the inner block's frozen weights.
        weights = state.model.trained | weights
    flats = [tensors.local(weight) for weight in (weights | state.model.unbounded).values()]
    for name in sorted(set(state.all_additions().optimized) - set(state.additions.optimized)):
        flats += state.inner.moments_of(state.trainable.weights[name])
    return flats


@dataclass(frozen=True)
class CopyPlan:
    """A plan holds all that is the same from one copy to the next. It keeps no live tensor."""

    signature: object
    layout: CopyLayout
    roles: list[Role]
    must_be_finite: list[bool]
    """A frozen weight or a buffer may be a mask, with infinities."""

    @classmethod
    def of(cls, state: SharedState, live: LiveTensors) -> "CopyPlan":
        model = state.model
        named = model.trained | model.averaged | model.copied | model.unbounded
        roles: dict[int, Role] = {}
        for tensor in named.values():
            is_weight = isinstance(tensor, torch.nn.Parameter)
            roles[tensors.local(tensor).data_ptr()] = "weight" if is_weight else "buffer"
        for fragment in state.anchored:
            roles.update((flat.data_ptr(), "anchor") for flat in fragment.shared_buffers())
        still_frozen = model.copied.keys() - state.trainable.changes.switches.keys()
        masks = {tensors.local(named[name]).data_ptr() for name in (*still_frozen, *model.unbounded)}
        sizes = [(section, flat.nbytes) for section, flat in zip(live.sections, live.flats, strict=True)]
        return cls(
            live.signature,
            lay_out(sizes, meaning=(list(named), [flat.dtype for flat in live.flats])),
            [roles.get(flat.data_ptr(), "moment") for flat in live.flats],
            [_has_norm(flat) and flat.data_ptr() not in masks for flat in live.flats],
        )


def _has_norm(flat: torch.Tensor) -> bool:
    return flat.is_floating_point() and flat.element_size() > 1


class AddressBook:
    """Finds the place in the buffer of a live tensor, or of a view into one, by its address."""

    def __init__(self, addresses: Sequence[int], layout: CopyLayout) -> None:
        """Host and device memory share one address space."""
        self._extents = sorted(zip(addresses, layout.extents, strict=True))

    def find(self, view: torch.Tensor) -> int | None:
        """Return the offset of the view's first element, if all of its elements are in the copy."""
        start = view.data_ptr()
        number = bisect.bisect(self._extents, start, key=lambda each: each[0]) - 1
        if number < 0 or not view.numel():
            return None
        address, extent = self._extents[number]
        if start + spanned_bytes(view) > address + extent.num_bytes:
            return None
        return extent.offset + start - address

    def offset_of(self, view: torch.Tensor) -> int:
        offset = self.find(view)
        assert offset is not None, "the tensor is not in the copy"
        return offset


def spanned_bytes(view: torch.Tensor) -> int:
    """Return the bytes from the start of a view's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return (last + 1) * view.element_size()
