"""The two extras of TorchTitan's optimizer that a replica must know of: an EMA, and a CUDA graph.

Only TorchTitan 0.4 has them, and can import this module.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torchtitan.components.optim import EMA, Optim, OptimizersContainer
from torchtitan.distributed.cuda_graph import NUM_CUDA_GRAPH_WARMUP_STEPS

from torchtitan_monarch.ft.state import tensors
from torchtitan_monarch.ft.state.averages import WeightAverages
from torchtitan_monarch.ft.state.inner import tensors_in


class TitanAverages(WeightAverages):
    """Shows `optim.ema` to the replica. A checkpoint has it under TorchTitan's own keys."""

    def __init__(self, ema: EMA) -> None:
        self._ema = ema

    def by_weight(self) -> Mapping[torch.Tensor, Sequence[torch.Tensor]]:
        return {
            weight: tensors_in(holder.state[weight])
            for holder in self._ema
            for group in holder.param_groups
            for weight in group["params"]
        }

    def contents(self) -> dict[str, object]:
        return {self.name: self._ema}

    def contents_in_place(self) -> tuple[dict[str, object], dict[str, torch.Tensor]]:
        """The EMA's own `state_dict()` would bring every offloaded average to the device."""
        if not self._ema.offload_to_cpu:
            return super().contents_in_place()
        weight_of = {id(each): weight for weight, averages in self.by_weight().items() for each in averages}
        values = OptimizersContainer.state_dict(self._ema)
        stand_ins = {key: weight_of.get(id(value), value) for key, value in values.items()}
        offloaded = {f"{self.name}.{key}": value for key, value in values.items() if id(value) in weight_of}
        return {self.name: stand_ins}, offloaded

    def load(self, stored: Collection[str], fill: Callable[[dict[str, object]], None]) -> bool:
        present = self._ema.state_dict()
        found = {key: value for key, value in present.items() if f"{self.name}.{key}" in stored}
        fill({self.name: found})
        self._ema.load_state_dict(present | found)
        return len(found) == len(present)

    def restart(self) -> None:
        if self._ema.offload_to_cpu:
            torch.accelerator.synchronize()  # The last update may still be on its way to the host.
        super().restart()


class OptimizerGraph:
    """Keeps the tensors of `optim.enable_cuda_graph` at the addresses that the graph has captured.

    Plain TorchTitan loads its checkpoint before it captures the graph. A replica captures it in the warm-up,
    and loads and sets the rate later. A step with no data also has gradients that no backward pass has made.
    Each of those can put a new tensor in place of a captured one, which the graph would go on reading.
    """

    def __init__(self, optim: Optim) -> None:
        self._optim = optim
        self._num_steps = 0
        self._rates = [group["lr"] for group in self._groups()]
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._moments: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
        for optimizer in optim.optimizers:
            optimizer.register_load_state_dict_pre_hook(self._before_load)
            optimizer.register_load_state_dict_post_hook(self._after_load)

    @classmethod
    def of(cls, optim: Optim) -> "OptimizerGraph | None":
        """TorchTitan leaves the graph out on ROCm, on the CPU and with CPU offload."""
        groups = [group for optimizer in optim.optimizers for group in optimizer.param_groups]
        is_on = optim.config.enable_cuda_graph and all(group.get("capturable") for group in groups)
        return cls(optim) if is_on else None

    def host_rates(self) -> list[float]:
        """Return each group's rate. To read the graph's own tensors would wait for the GPU."""
        return list(itertools.chain.from_iterable(self._optim.lr_schedulers.get_host_lrs_per_scheduler()))

    def prepare_step(self) -> None:
        """Call this before each step, also in the warm-up, whose last step captures the graph."""
        for group, rate in zip(self._groups(), self._rates, strict=True):
            if group["lr"] is not rate:
                group["lr"] = rate.fill_(group["lr"])
        self._num_steps += 1
        # No sooner than this, because autograd copies a gradient that something else refers to.
        if self._num_steps == NUM_CUDA_GRAPH_WARMUP_STEPS + 1:
            weights = self._optim.parameters
            self._gradients = [(weight, weight.grad) for weight in weights if weight.grad is not None]
        for weight, captured in self._gradients:
            if weight.grad is None:
                tensors.local(captured).zero_()
            elif weight.grad is not captured:
                tensors.local(captured).copy_(tensors.local(weight.grad))
            weight.grad = captured

    def zero_gradients(self) -> None:
        """Give a step with no passes the captured gradients, so that the sync needs no second set."""
        for weight, captured in self._gradients:
            tensors.local(captured).zero_()
            weight.grad = captured

    def _groups(self) -> list[dict[str, torch.Tensor]]:
        return [group for optimizer in self._optim.optimizers for group in optimizer.param_groups]

    def _before_load(self, optimizer: torch.optim.Optimizer, state_dict: object) -> None:
        self._moments = {weight: dict(state) for weight, state in optimizer.state.items()}

    def _after_load(self, optimizer: torch.optim.Optimizer) -> None:
        """A load replaces each moment whose dtype is not its weight's."""
        for weight, captured in self._moments.items():
            loaded = optimizer.state[weight]
            for name in captured.keys() & loaded.keys():
                tensors.local(captured[name]).copy_(tensors.local(loaded[name]))
                loaded[name] = captured[name]
        self._moments = {}
