"""The state that a replica trains with besides its weights: the inner optimizer."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from torchtitan_monarch.errors import ConfigError
from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.averages import WeightAverages
from torchtitan_monarch.transport import Block

_IS_DRY = "is_dry"

ParamGroup = dict
"""One of an optimizer's `param_groups`. Its keys and values are the optimizer's own."""


def create_state(optimizer: torch.optim.Optimizer, weights: Iterable[torch.Tensor]) -> None:
    """Have the optimizer make its state for those of these weights that it holds and has none for.

    The optimizer takes a dry step on them alone, which moves no weight. The state is left at zero.
    """
    wanted = {id(weight) for weight in weights if not optimizer.state.get(weight)}
    groups = optimizer.param_groups
    dry_groups = [_dry_group(group, wanted) for group in groups]
    gradients = [(weight, weight.grad) for group in dry_groups for weight in group["params"]]
    if not gradients:
        return
    for weight, _ in gradients:
        weight.grad = torch.zeros_like(weight)
    optimizer.param_groups = [group for group in dry_groups if group["params"]]
    try:
        optimizer.step()
    finally:
        optimizer.param_groups = groups
        for weight, gradient in gradients:
            weight.grad = gradient
    for weight, _ in gradients:
        for moment in tensors_in(optimizer.state.get(weight)):
            tensors.local(moment).zero_()


def is_dry_step(optimizer: torch.optim.Optimizer) -> bool:
    """Return, in an optimizer's hook, whether the step is that of `create_state`."""
    return _IS_DRY in optimizer.param_groups[0]


def _dry_group(group: ParamGroup, wanted: set[int]) -> ParamGroup:
    """Return a copy of the group that has only the wanted weights, and settings that cannot move them."""
    places = [place for place, weight in enumerate(group["params"]) if id(weight) in wanted]
    dry = group | {_IS_DRY: True}
    for key in ("lr", "weight_decay"):
        if group.get(key) is not None:
            dry[key] = group[key] * 0  # A tensor stays a tensor.
    for key in ("params", "param_names"):
        if key in group:
            dry[key] = [group[key][place] for place in places]
    return dry


class InnerState:
    """A heal and a rescue reach the optimizers' state and the untrained tensors here, as blocks.

    They need the live tensors, and `state_dict()` may copy or be a collective. Hooks on the optimizers also
    count the steps, so that a reader can tell whether a step has torn its copy.

    Only the training thread changes anything. A donor's and a rescue's threads read the blocks.
    """

    def __init__(
        self, optimizers: Sequence[torch.optim.Optimizer], copied: list[torch.Tensor], device: torch.device
    ) -> None:
        self._optimizers = optimizers
        self._copied = copied
        for optimizer in optimizers:
            if optimizer.state:  # A weight may have been unfrozen since its state was made.
                create_state(optimizer, [weight for weight in _weights_in(optimizer) if weight.requires_grad])
        self._at_start = [
            weight
            for optimizer in optimizers
            for weight in _weights_in(optimizer)
            if weight.requires_grad or optimizer.state.get(weight)
        ]
        self._added: Sequence[torch.Tensor] = ()
        self.averages = WeightAverages()
        self._may_have_bad_averages = False
        self.rates: Callable[[], Sequence[float]] = self._rates_in_groups
        """Returns the rate that each group will use next."""

        self._is_in_framework_step = False
        self._is_watched = True
        self.lr_sum = 0.0
        """The sum of the learning rates of all steps so far."""

        self._before_step_hook: Callable[[], None] = lambda: None
        self._after_step_hook: Callable[[], None] = lambda: None
        # The count is odd during a step. It lives where the weights do, so that it moves when the optimizer's
        # kernels run, and not when they are queued.
        self._write_count = torch.zeros((), dtype=torch.int64, device=device)
        optimizers[0].register_step_pre_hook(self._before_step)
        optimizers[-1].register_step_post_hook(self._after_step)

    def watch_steps(self, *, before: Callable[[], None], after: Callable[[], None]) -> None:
        """In each step, call `before` ahead of the first optimizer, and `after` behind the last optimizer."""
        self._before_step_hook = before
        self._after_step_hook = after

    @contextlib.contextmanager
    def framework_step(self, *, is_replayed: bool) -> Iterator[None]:
        """Let the step last to the end of this block, so that it includes the averages' update.

        A CUDA graph that is replayed runs no hooks, so then the step also begins with the block.
        """
        if self._may_have_bad_averages:
            self._may_have_bad_averages = False
            self.averages.restart_unless_finite()
        if is_replayed:
            self.begin_step()
        self._is_in_framework_step = True
        try:
            yield
        finally:
            self._is_in_framework_step = False
        self._after_step(self._optimizers[-1])

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Inside a `framework_step`, take no note of the optimizers. The caller then calls `begin_step`."""
        self._is_watched = False
        try:
            yield
        finally:
            self._is_watched = True

    def begin_step(self) -> None:
        """Note that the optimizers are about to change the state. Their hooks usually do this."""
        self._before_step_hook()
        self.lr_sum += max(self.rates())
        self._write_count.add_(1)

    def include(self, weights: Sequence[torch.Tensor]) -> None:
        """Name all weights that began to be optimized later, and that a commit has told every replica of.

        Blocks hold the state of no other late weights, so that they have one layout on all replicas.
        """
        self._added = weights

    def refuse_later_optimizers(
        self, model_parts: Sequence[torch.nn.Module], current_step: Callable[[], int]
    ) -> RemovableHandle:
        """Until the handle is removed, raise if an optimizer that was made in mid-run steps the model.

        An optimizer that steps from the first step on is allowed, since a known optimizer may wrap it.
        """
        known = weakref.WeakSet(self._optimizers)
        first_step: int | None = None

        def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
            nonlocal first_step
            if first_step is None and not is_dry_step(optimizer):
                first_step = current_step()
            if optimizer in known:
                return
            held = set(map(id, _weights_in(optimizer)))
            steps_model = any(id(weight) in held for part in model_parts for weight in part.parameters())
            if steps_model and first_step not in (None, current_step()):
                raise ConfigError(
                    "The script has made a new optimizer in mid-run, whose state cannot be healed or saved. "
                    "Give the new weights to the first optimizer, with add_param_group."
                )
            known.add(optimizer)

        return register_optimizer_step_pre_hook(check)

    def block(self) -> Block:
        """Return the live tensors, with each weight's moments in one group, so that they travel together.

        Different chunks may come from different steps, which is harmless. But a first moment that
        is newer than its second can be divided by zero.
        """
        groups = [[flat] for flat in self.unoptimized()]
        for moments in self._moments_in_blocks().values():
            groups += _by_length(moments)
        return Block("inner", groups, self._write_count)

    def unoptimized(self) -> list[torch.Tensor]:
        """Return the tensors with which `block` begins. They are no moments, and are never cleared."""
        return [*map(tensors.local, self._copied), *self.averages.flats()]

    def groups_with(self, parameters: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        """Return the same tensors, and each weight in the group of its moments. Step counts come first."""
        moments = self._moments_in_blocks()
        small = []
        large = []
        averages = self.averages.by_weight()
        for weight in dict.fromkeys((*self._copied, *parameters, *averages)):
            own_averages = map(tensors.local, averages.get(weight, ()))
            first, *others = _by_length([tensors.local(weight), *moments.get(id(weight), ()), *own_averages])
            small += others
            large.append(first)
        return small + large

    def is_finite(self) -> bool:
        moments = [moment for moments in self._moments() for moment in moments if moment.numel()]
        return bool(torch.nn.utils.get_total_norm(moments, float("inf")).isfinite())

    def clear(self) -> None:
        """Make the optimizer as good as new, in place."""
        for moments in self._moments():
            for moment in moments:
                moment.zero_()
        self._may_have_bad_averages = True  # The weights may be bad too, until the next step.

    @property
    def lr(self) -> float:
        """The rate that the first optimizer will use next."""
        return self.rates()[0]

    def _rates_in_groups(self) -> list[float]:
        return [float(group["lr"]) for each in self._optimizers for group in each.param_groups]

    def _moments(self) -> list[list[torch.Tensor]]:
        return [self.moments_of(weight) for each in self._optimizers for weight in _weights_in(each)]

    def _moments_in_blocks(self) -> dict[int, list[torch.Tensor]]:
        """Return the moments by the `id` of their weight."""
        return {id(weight): self.moments_of(weight) for weight in (*self._at_start, *self._added)}

    def moments_of(self, weight: torch.Tensor) -> list[torch.Tensor]:
        states = (optimizer.state.get(weight) for optimizer in self._optimizers)
        return [tensors.local(leaf) for state in states for leaf in tensors_in(state)]

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._is_watched and not is_dry_step(optimizer):
            self.begin_step()

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if is_dry_step(optimizer) or self._is_in_framework_step:
            return
        self._write_count.add_(1)
        self._after_step_hook()


def _weights_in(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _by_length(flats: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Group the tensors by length, in the order in which the lengths first appear."""
    return [[flat for flat in flats if len(flat) == length] for length in dict.fromkeys(map(len, flats))]


def tensors_in(state: object) -> list[torch.Tensor]:
    """Return the tensors of one weight's state in an optimizer, in the order of their names."""
    if isinstance(state, dict):
        return [tensor for key in sorted(state) for tensor in tensors_in(state[key])]
    return [state] if isinstance(state, torch.Tensor) else []
