"""AOTAutograd's cache may keep a custom autograd function only if its key has all that the function does."""

import pytest
import torch
from torch._dynamo import guards
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch.autograd_function import autograd_function_apply
from torch._inductor.codecache import FxGraphCache

from torchtitan_monarch.adapters.titan.patches import warm_compiles


@pytest.fixture(autouse=True)
def patched(monkeypatch):
    monkeypatch.setattr(autograd_cache, "check_node_safe", autograd_cache.check_node_safe)
    monkeypatch.setattr(autograd_function_apply, "_cacheable", autograd_function_apply._cacheable)
    monkeypatch.setattr(guards, "profile_guard_manager", guards.profile_guard_manager)
    warm_compiles.install.__wrapped__()
    yield
    torch._dynamo.reset()


def key_of(gradient):
    """Return the hash of the graph of a function with that backward pass. Raises if it may not be cached."""

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return gradient(grad)

    graphs = []
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda x: Doubled.apply(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    compiled(torch.ones(2, requires_grad=True))
    (graph,) = graphs
    autograd_cache.check_cacheable(graph)
    FxGraphCache._check_for_hop(graph)
    with autograd_cache.sanitize_gm_for_cache(graph):
        return autograd_cache.AOTAutogradCachePickler(graph).get_hash(graph)


def test_the_key_follows_the_backward_pass():
    assert key_of(lambda grad: 2 * grad) == key_of(lambda grad: 2 * grad) != key_of(lambda grad: 3 * grad)


@torch.compiler.allow_in_graph
def untraced(grad):
    return 2 * grad


@torch.library.custom_op("warm_compiles_test::doubled", mutates_args=())
def custom_operator(grad: torch.Tensor) -> torch.Tensor:
    return 2 * grad


custom_operator.register_fake(torch.empty_like)


@pytest.mark.parametrize("opaque", [untraced, custom_operator], ids=["untraced", "custom operator"])
def test_a_pass_that_calls_what_the_key_cannot_see_is_not_cached(opaque):
    with pytest.raises(autograd_cache.BypassAOTAutogradCache):
        key_of(lambda grad: opaque(grad))
