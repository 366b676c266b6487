"""These patches shorten a compilation whose kernels are in the cache, which is most of a restart.

Neither changes the code that is compiled.
"""

import functools
import os

import torch
from torch.fx import Node

_OWN_OPERATORS = ("aten", "prims")


@functools.cache
def install() -> None:
    _cache_plain_autograd_functions()
    _skip_timing_of_guards()


def _cache_plain_autograd_functions() -> None:
    """Let AOTAutograd's cache keep a graph that has a custom autograd function of torch's own operators.

    Why: torch caches no graph with such a function, and TorchTitan's compiled RoPE has one. So each process
    would derive and partition its backward pass again. Dynamo has traced both passes into subgraphs, and the
    cache's key has their code, which says all there is to say unless they call something opaque.

    Remove when torch's `autograd_function_apply` is cacheable.
    """
    from torch._functorch._aot_autograd import autograd_cache
    from torch._functorch.autograd_function import autograd_function_apply

    check_node = getattr(autograd_cache, "check_node_safe", None)
    if check_node is None or getattr(autograd_function_apply, "_cacheable", True):
        return

    def check_node_and_passes(node: Node) -> None:
        if node.target is torch.autograd.function.FunctionCtx:  # This makes an empty object.
            return
        check_node(node)
        if node.target is not autograd_function_apply:
            return
        for one_pass in node.all_input_nodes[:2]:
            for inner in getattr(node.graph.owning_module, str(one_pass.target)).graph.nodes:
                if _is_opaque(inner):
                    raise autograd_cache.BypassAOTAutogradCache(f"An autograd function has {inner.target}.")
                check_node_and_passes(inner)

    autograd_cache.check_node_safe = check_node_and_passes
    autograd_function_apply._cacheable = True


def _is_opaque(node: Node) -> bool:
    """Say whether what the node does could change while the graph's code stays the same.

    Why: a custom operator's body is not in the graph, and torch has only private classes for operators.

    Remove when `_cache_plain_autograd_functions` goes.
    """
    target = node.target
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name.partition("::")[0] not in _OWN_OPERATORS
    if isinstance(target, torch._ops.OpOverload):
        return target.namespace not in _OWN_OPERATORS
    return node.op in ("get_attr", "call_module") or isinstance(target, torch._ops.HigherOrderOperator)


def _skip_timing_of_guards() -> None:
    """Leave out Dynamo's timing of each new graph's guards, unless torch's logs are asked for.

    Why: it flushes the processor's caches first, and the figure is only logged.

    Remove when Dynamo takes that figure only on request.
    """
    from torch._dynamo import guards

    if hasattr(guards, "profile_guard_manager") and not os.environ.keys() & {"TORCH_LOGS", "TORCH_TRACE"}:
        guards.profile_guard_manager = lambda *arguments: 0.0
