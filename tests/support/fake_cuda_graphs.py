"""A fake of CUDA graphs for the CPU, under TorchTitan 0.4's own wrappers.

A capture records each of torch's operators with the very tensors that it was given, and a replay runs those
operators again. So, as on a GPU, a replay runs no Python, and does not see a tensor that has been replaced.
It has no streams and no memory pool, and cannot replay FSDP, which resizes its storage outside any operator.
"""

import contextlib
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torchtitan_monarch.adapters.titan.patches.tools import override_in, rebind


class FakeGraph:
    def __init__(self):
        self.calls = []
        self.has_just_run = False

    def replay(self):
        if self.has_just_run:  # A real capture runs nothing, and a replay follows it at once.
            self.has_just_run = False
            return
        with torch.no_grad():
            for operator, args, kwargs, captured in self.calls:
                results = operator(*args, **kwargs)
                for old, new in zip(pytree.tree_leaves(captured), pytree.tree_leaves(results), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class FakeCapture(TorchDispatchMode):
    def __init__(self, graph, **options):
        super().__init__()
        self._graph = graph
        graph.has_just_run = True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        if operator.namespace == "aten":
            # Other names for the same memory, since autograd copies a gradient that something else holds.
            call = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, results))
            self._graph.calls.append((operator, *call))
        return results


def install():
    from torchtitan.components.optim import optim
    from torchtitan.distributed import cuda_graph

    from torchtitan_monarch.adapters.titan import engine

    rebind("cuda_graphs_supported", cuda_graph.cuda_graphs_supported, lambda: True)
    engine.cuda_graphs_supported = lambda: True
    cuda = mock.Mock(CUDAGraph=FakeGraph, graph=FakeCapture, stream=lambda stream: contextlib.nullcontext())
    override_in(cuda_graph, "torch", cuda=cuda)
    cuda_graph.get_kernel_annotations = dict
    optim.all = lambda are_on_gpu: True  # The module's only use of it asks whether the weights are on a GPU.
