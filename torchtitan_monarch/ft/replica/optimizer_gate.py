"""Queues an optimizer's kernels before the replica knows whether they may run."""

import inspect
from collections.abc import Callable, Sequence

import torch

from torchtitan_monarch.ft.methods.shared_state import SharedState
from torchtitan_monarch.ft.patches import private_names
from torchtitan_monarch.ft.state import tensors

# A gate that the host is too late for only costs time. After this many misses in a row, it rests.
_MAX_MISSES = 3
_RESTING_STEPS = 100


class OptimizerGate:
    """Hides the milliseconds that the host takes to launch a fused Adam.

    A replica may step its optimizer only once the gradients' norm has proved sound, and by then the GPU has
    only the clipping left to do. But a fused Adam does nothing if its `found_inf` is set. So its kernels are
    queued early, behind a copy of that flag from a word in host memory. The host clears the word when the
    protocol has ordered the commit, while the GPU clips. If the GPU gets there first, it finds the gate
    closed, and the host steps the optimizer again. Either way only the protocol decides.

    The training thread makes all calls.
    """

    def __init__(self, state: SharedState, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._state = state
        self._optimizers = optimizers
        self._num_hooks = self._count_hooks()
        self._device = state.model.device
        self._is_closed = torch.ones((), pin_memory=self._device.type != "cpu")
        self._num_misses = 0
        self._steps_to_rest = 0
        self.is_queueing = False

    @staticmethod
    def fits(optimizers: Sequence[torch.optim.Optimizer]) -> bool:
        """Return whether a closed gate leaves these optimizers' step without any effect."""
        for optimizer in optimizers:
            steps_as_adam = inspect.unwrap(type(optimizer).step) is inspect.unwrap(torch.optim.Adam.step)
            is_fused = all(group.get("fused") for group in optimizer.param_groups)
            if not (steps_as_adam and is_fused) or private_names.num_step_hooks(optimizer):
                return False
        return True

    def is_ready(self) -> bool:
        """Return whether to use the gate in this step. A hook that was added later could not be gated."""
        self._steps_to_rest -= 1
        return self._steps_to_rest < 0 and self._count_hooks() == self._num_hooks

    def step(self, step_optimizers: Callable[[], object], may_update: Callable[[], bool]) -> bool:
        """Step the optimizers if `may_update`, which waits for the protocol, says so. Return what it said."""
        self._is_closed.fill_(1)
        found_inf = self._is_closed.to(self._device, non_blocking=True, copy=True)
        was_closed = tensors.HostCopy(found_inf)
        with self._state.gated_step():
            self._queue(step_optimizers, found_inf)
        if not may_update():
            return False
        self._state.inner.begin_step()
        self._is_closed.zero_()
        if not was_closed.value():
            self._num_misses = 0
            return True
        self._queue(step_optimizers, None)
        self._num_misses += 1
        if self._num_misses >= _MAX_MISSES:
            self._steps_to_rest = _RESTING_STEPS
        return True

    def _queue(self, step_optimizers: Callable[[], object], found_inf: torch.Tensor | None) -> None:
        self.is_queueing = True
        for optimizer in self._optimizers:
            vars(optimizer)["found_inf"] = found_inf  # `GradScaler` passes it in the same way.
        try:
            with self._state.inner.unwatched():
                step_optimizers()
        finally:
            self.is_queueing = False
            for optimizer in self._optimizers:
                del vars(optimizer)["found_inf"]

    def _count_hooks(self) -> int:
        return sum(map(private_names.num_step_hooks, self._optimizers))
