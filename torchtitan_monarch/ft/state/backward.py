"""When, in a backward pass, each weight's gradient is complete."""

from collections import Counter
from collections.abc import Callable, Iterable

import torch

from torchtitan_monarch.ft.state import tensors


class Backward:
    """Hooks on the weights report each gradient as soon as a backward pass has completed it.

    A tied weight or a chunked loss adds to a gradient several times. So the hooks first count the additions
    in one pass, and later passes report a gradient when it has had that many.

    A pass that a CUDA graph replays runs no hooks, and so reports nothing.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(self._on_gradient)
        self._seen: list[int] | None = None
        self._usual: Counter[int] = Counter()
        self._left: Counter[int] = Counter()
        self._on_complete: Callable[[torch.Tensor], None] | None = None
        self.order: list[int] = []
        """The `id` of each weight, in the order in which their gradients are completed."""

        self.are_gradients_final = True
        """Whether nothing changed a gradient between its last hook and `stop`, in the learned pass."""

        self._norms_at_hooks: dict[torch.Tensor, torch.Tensor] = {}

    def learn(self) -> None:
        """Learn the order and the counts from the pass between now and `stop`."""
        self._seen = []

    def watch(self, on_complete: Callable[[torch.Tensor], None]) -> None:
        """Until `stop`, call `on_complete` with each weight whose gradient is complete."""
        self._left = self._usual.copy()
        self._on_complete = on_complete

    def stop(self) -> None:
        if self._seen and not self.order:
            self._usual = Counter(self._seen)
            last_first = dict.fromkeys(reversed(self._seen))
            self.order = list(reversed(last_first))
            self.are_gradients_final = all(
                weight.grad is None or torch.allclose(_norm_of(weight.grad), norm, 0, 0, equal_nan=True)
                for weight, norm in self._norms_at_hooks.items()
            )
        self._norms_at_hooks = {}
        self._seen = None
        self._on_complete = None

    def completed_again(self) -> set[int]:
        """Return the `id` of each weight to which the watched pass has added more often than usual."""
        return {key for key, left in self._left.items() if left < 0}

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if self._seen is not None:
            self._seen.append(id(parameter))
            if not self.order and parameter.grad is not None:
                self._norms_at_hooks[parameter] = _norm_of(parameter.grad)
        elif self._on_complete is not None:
            self._left[id(parameter)] -= 1
            if self._left[id(parameter)] == 0:
                self._on_complete(parameter)


def _norm_of(gradient: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(tensors.local(gradient.to_dense() if gradient.is_sparse else gradient))
