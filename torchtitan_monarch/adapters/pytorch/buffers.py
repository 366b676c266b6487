"""A model's buffers, such as batch norm's statistics, through passes that a job with no faults lacks."""

import contextlib
from collections.abc import Iterator

import torch

from torchtitan_monarch.adapters.pytorch.patches import private
from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.tallies import Tally


class ModelBuffers:
    """Undoes what a pass that is thrown away does to the buffers, and averages what several shares do.

    A share is the passes that one replica takes in a step of a whole job. There each replica moves the
    buffers from the last commit's values, and the commit averages them. So a replica that takes several
    shares begins each from those values too, and ends with their average.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        state = tensors.ModelTensors([model], private.canonical_name)
        everything = (state.averaged | state.copied).items()
        self._buffers = {name: each for name, each in everything if not isinstance(each, torch.nn.Parameter)}
        self._at_start: dict[str, torch.Tensor] = {}
        self._changes: dict[str, torch.Tensor] = {}
        """For each buffer of floats, the weighted sum of the changes that this step's shares have made."""

    @property
    def is_empty(self) -> bool:
        return not self._buffers

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Restore the buffers afterwards, and refuse a model that has replaced a buffer meanwhile."""
        saved = self._copy()
        yield
        tensors.reshard([self._model])
        self._restore(saved)

    def remember(self) -> None:
        """Note the values with which a step begins, for `rewind` and `end_share`."""
        self._at_start = self._copy()
        self._changes = {}

    def rewind(self) -> None:
        """Go back to the step's beginning."""
        self._restore(self._at_start)
        self._changes = {}

    def end_share(self, weight: float, *, is_last: bool) -> None:
        """Count a share's change, at weights that add up to 1. Counters keep what the last share gives."""
        for name, buffer in self._buffers.items():
            values = tensors.local(buffer)
            if values.is_floating_point():
                change = (values - self._at_start[name]) * weight
                self._changes[name] = change + self._changes.get(name, 0)
        if is_last:
            self._restore({name: self._at_start[name] + change for name, change in self._changes.items()})
        else:
            self._restore(self._at_start)

    def _copy(self) -> dict[str, torch.Tensor]:
        return {name: tensors.local(buffer).clone() for name, buffer in self._buffers.items()}

    def _restore(self, saved: dict[str, torch.Tensor]) -> None:
        if not saved:
            return
        present = set(map(id, self._model.buffers()))
        for name, values in saved.items():
            buffer = self._buffers[name]
            if id(buffer) not in present:
                raise ConfigError(
                    f"The model replaces its buffer {name} with a new tensor, which would not be synced. "
                    "Change it in place, as with copy_, or register it with persistent=False."
                )
            tensors.local(buffer).copy_(values)


class BatchCounts:
    """Keeps batch norm's counts of its batches equal to those of a job with no faults, in exact mode.

    A sync averages only buffers of floats. But a joiner takes steps with no batch, and with
    `momentum=None` the count weighs the statistics. So each step ends with the count of the replicas that
    had batches, which reaches the others as a tally.
    """

    def __init__(self, counters: list[torch.Tensor]) -> None:
        self._counters = [tensors.local(counter) for counter in counters]
        self.tally = Tally(torch.cat(self._counters), "max")

    @classmethod
    def of(cls, model: torch.nn.Module) -> "BatchCounts | None":
        """Return None if the model counts no batches."""
        counters = [each for name, each in model.named_buffers() if name.endswith("num_batches_tracked")]
        return cls(counters) if counters else None

    def offer(self, *, has_batches: bool) -> None:
        if has_batches:
            torch.cat(self._counters, out=self.tally.tensor)
        else:
            self.tally.clear()

    def adopt(self) -> None:
        """Take the job's counts, once the sync has admitted the step."""
        sizes = [len(counter) for counter in self._counters]
        torch.split_with_sizes_copy(self.tally.tensor, sizes, out=self._counters)
