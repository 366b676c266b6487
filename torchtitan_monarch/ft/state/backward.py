"""When, in a backward pass, each weight's gradient is complete."""

from collections import Counter
from collections.abc import Callable, Iterable

import torch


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
        self._seen = None
        self._on_complete = None

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if self._seen is not None:
            self._seen.append(id(parameter))
        elif self._on_complete is not None:
            self._left[id(parameter)] -= 1
            if self._left[id(parameter)] == 0:
                self._on_complete(parameter)
